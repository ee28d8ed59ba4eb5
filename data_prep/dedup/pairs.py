"""Pairing documents that share a key. Each key goes to one group, which sorts all that it gets."""

from collections.abc import Iterator, Sequence
from enum import IntFlag

import numpy as np
import xxhash

from data_prep.dedup import minhash
from data_prep.dedup.groups import Group, numbers_in_part, records_of
from data_prep.dedup.signatures import HASHES, MINHASHES
from data_prep.exchange.outbox import Channel, Outbox
from data_prep.exchange.sorting import Chunks, joined, starts_group

MAX_UNCROWDED = 3
"""More documents with one key are a crowd, in which some pairs are never compared."""
MAX_AWAITED = 10_000
"""A crowd of earlier sources' documents is of no interest, but only up to this size is its end waited for to see so."""

KEYS = Channel(1, np.dtype([("key", "<u8"), ("document", "<u8")]))
PART_DIGESTS = Channel(2, np.dtype("<u8"))
"""A hash of each part's `MINHASHES`, in order. They are sent to group 0, and every group reads them there."""
PAIRS = Channel(1, np.dtype([("later", "<u8"), ("earlier", "<u8"), ("flags", "u1")]))
"""Sent to the group of `later`."""
COPIES = Channel(0, np.dtype([("later", "<u8"), ("earlier", "<u8"), ("dedup_id", "<u8")]))
"""A copy and its original, sent to the group of the original. `dedup_id` is the original's, or 0 for equal hashes."""


class Flag(IntFlag):
    """What is asked about a pair, and what is known of it."""

    ASKS_VERDICT = 1
    """`later` may be a copy of `earlier`."""
    ASKS_KEYS = 2
    """`earlier` is the first of a crowd that `later` is in."""
    HAS_VERDICT = 4
    HAS_KEYS = 8
    IS_COPY = 16
    IS_SAME_TEXT = 32


def has_flag(records: np.ndarray, flag: Flag) -> np.ndarray:
    return records["flags"] & int(flag) != 0


def send_keys(group: Group, outbox: Outbox) -> None:
    """Sends the hash of each document that must be equal to its original, and the band keys of each other one."""
    for hashes in group.signatures(HASHES):
        outbox.send(HASHES, hashes, group.group_for_key(hashes["high"]))
    for index in (index for index, signed in group.parts.items() if signed.method == "near"):
        part_digest = xxhash.xxh3_64()
        for minhashes in group.signatures(MINHASHES, [index]):
            part_digest.update(identities(minhashes))
            keys = minhash.band_keys(minhashes["signature"]).ravel()
            records = records_of(KEYS, key=keys, document=np.repeat(minhashes["document"], minhash.NUM_BANDS))
            outbox.send(KEYS, records, group.group_for_key(keys))
        outbox.send(PART_DIGESTS, np.array([part_digest.intdigest()], PART_DIGESTS.dtype), 0)


def identities(minhashes: np.ndarray) -> bytes:
    """Which text each document has, whatever the place of its part in the search."""
    return np.column_stack([numbers_in_part(minhashes["document"]).view(np.uint64), minhashes["text_hash"]]).tobytes()


def group_starts(is_start: np.ndarray) -> np.ndarray:
    """[records]: the index of the first record of each one's group, from `starts_group`."""
    return np.flatnonzero(is_start)[np.cumsum(is_start) - 1]


def with_firsts(chunks: Chunks, fields: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each chunk of records that are sorted by `fields`, and for each record the first that has its values."""
    last_first: list[np.ndarray] = []
    for chunk in chunks:
        records = joined([*last_first, chunk])
        firsts = records.take(group_starts(starts_group(records, fields)))
        yield chunk, firsts[len(last_first) :]
        last_first = [firsts[-1:]]


def equal_pairs(group: Group, hashes: Chunks) -> Iterator[np.ndarray]:
    """Yields `COPIES` from sorted `HASHES`: each document with the first that has its hash."""
    for records, firsts in with_firsts(hashes, ["high", "low"]):
        later, earlier = records["document"], firsts["document"]
        is_copy = (later != earlier) & group.may_be_dropped(later) & group.may_be_original(earlier)
        yield records_of(COPIES, later=later[is_copy], earlier=earlier[is_copy])


def pairs_among(group: Group, records: np.ndarray, num_done: int) -> np.ndarray:
    """The `PAIRS` of sorted `KEYS`, of which the first `num_done` only give context.

    A document is paired with only two of those that have its key, the first and the nearest possible original before
    it, so that a million copies do not make a million squared pairs.
    """
    # Most keys are one document's alone. After that, all arrays are [records].
    is_start = starts_group(records, ["key"])
    shared = np.flatnonzero(~(is_start & np.append(is_start[1:], True)))
    documents = records["document"][shared]
    is_start = is_start[shared]
    positions = np.arange(len(shared))
    first = group_starts(is_start)
    size = np.bincount(first)[first]
    may_be_dropped = group.may_be_dropped(documents)
    may_be_original = group.may_be_original(documents)
    nearest = np.append(0, np.maximum.accumulate(np.where(may_be_original, positions, 0)))[:-1]
    follows_original = ~is_start & may_be_original[first] & (shared >= num_done)

    is_paired = follows_original & may_be_dropped
    is_crowded = follows_original & (size > MAX_UNCROWDED) & (may_be_dropped[first + size - 1] | (size > MAX_AWAITED))
    flags = is_paired * int(Flag.ASKS_VERDICT) | is_crowded * int(Flag.ASKS_KEYS)
    with_first = records_of(PAIRS, later=documents, earlier=documents[first], flags=flags)
    with_nearest = records_of(PAIRS, later=documents, earlier=documents[nearest])
    with_nearest["flags"] = Flag.ASKS_VERDICT
    return joined([with_first[flags != 0], with_nearest[is_paired & (nearest != first)]])


def shared_key_pairs(group: Group, keys: Chunks) -> Iterator[np.ndarray]:
    """Yields `PAIRS` from sorted `KEYS`. They do not depend on where the chunks end, but some may come twice."""
    waiting = np.empty(0, KEYS.dtype)
    num_done = 0
    for chunk in keys:
        records = joined([waiting, chunk])
        start = int(records["key"].searchsorted(records["key"][-1]))
        waiting = records[start:]
        if len(waiting) > MAX_AWAITED:
            yield pairs_among(group, records, num_done)
            # So many still make it a large crowd, and the last possible original is the next one's nearest.
            context = waiting[: MAX_AWAITED + 1].copy()
            last_original = int(np.flatnonzero(group.may_be_original(waiting["document"])).max(initial=0))
            context[-1] = waiting[max(last_original, MAX_AWAITED)]
            waiting = context
            num_done = len(context)
        elif start:
            yield pairs_among(group, records[:start], num_done)
            num_done = 0
    yield pairs_among(group, waiting, num_done)


def pair_up(keys_step: str, group: Group, outbox: Outbox) -> None:
    """Sends the pairs of documents that share a key."""
    for pairs in shared_key_pairs(group, group.sorted(group.received(KEYS, keys_step), "key", "document")):
        outbox.send(PAIRS, pairs, group.group_of(pairs["later"]))


def pair_up_signatures(keys_step: str, group: Group, outbox: Outbox) -> None:
    """Sends the copies among documents with equal hashes, and then does as `pair_up`."""
    for copies in equal_pairs(group, group.sorted(group.received(HASHES, keys_step), "high", "low", "document")):
        outbox.send(COPIES, copies, group.group_of(copies["earlier"]))
    pair_up(keys_step, group, outbox)
