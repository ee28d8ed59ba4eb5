"""Finding the candidates among pairs that share a key, and bringing each one's two texts together.

The group of the later document sends its signature to the group of the earlier one. If the two agree, that replies with
the earlier text, unless the later part's *memo* already has what an earlier search found by aligning them.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_prep.dedup import minhash
from data_prep.dedup.groups import Group, numbers_in_part, part_indexes, records_of
from data_prep.dedup.pairs import PAIRS, PART_DIGESTS, Flag, group_starts, has_flag
from data_prep.dedup.signatures import MINHASHES, SignatureTask
from data_prep.exchange.outbox import Channel, Outbox, received
from data_prep.exchange.sorting import Chunks, Cursor, gathered, joined, sort, starts_group, with_whole_groups
from data_prep.parts.part import Part, columns_of, texts_of
from data_prep.shards.dataset import load_arrays
from data_prep.text.hashing import mix_bits
from midtrain_common.errors import Damaged

MEMO = np.dtype([("pair_key", "<u8"), ("flags", "u1"), ("own_keys", "<u8", 2)])
"""What aligning a pair has shown. `pair_key` stands for its two texts, wherever their parts are in a search."""
PAIR_FIELDS = [("later", "<u8"), ("earlier", "<u8"), *MEMO.descr]
QUERIES = Channel(0, np.dtype([*PAIR_FIELDS, *MINHASHES.dtype.descr[1:]]))
"""A pair with the signature of `later`, sent to the group of `earlier`."""
CANDIDATES = Channel(0, np.dtype([*PAIR_FIELDS, ("dedup_id", "<u8"), ("address", "<u8"), ("size", "<u8")]))
"""A similar pair with the dedup id of `earlier` and, if `needs_texts`, its text. It is sent to the group of `later`."""
OWN_COPIES = Channel(2, np.dtype([("later", "<u8"), ("earlier", "<u8"), ("dedup_id", "<u8")]))
"""The same as `COPIES`, but kept by the group of the copy."""
BATCH_BYTES = 4 << 20
"""A part is opened once for about so many bytes of records about its documents."""
ROUNDS = ("bands", "crowds")
"""Pairs are found and judged twice: by the bands of signatures, and then by the keys that crowded documents get."""


def memo_path(group: Group, signed: SignatureTask, round_name: str) -> Path:
    return signed.beside_part(f"{group.memo_name}-{round_name}")


def load_memo(group: Group, signed: SignatureTask) -> np.ndarray:
    """A part's `MEMO` of both rounds, sorted. It only saves work, so one that is missing or damaged counts as empty."""
    memos = [np.empty(0, MEMO)]
    for round_name in ROUNDS:
        try:
            memos.append(load_arrays(memo_path(group, signed, round_name))["memo"])
        except (FileNotFoundError, Damaged):
            continue
    return sort(joined(memos), ["pair_key", "flags"])


def pair_keys(pairs: np.ndarray, part_digests: np.ndarray) -> np.ndarray:
    later, earlier = (
        mix_bits(part_digests[part_indexes(documents)] + numbers_in_part(documents).view(np.uint64))
        for documents in (pairs["later"], pairs["earlier"])
    )
    return mix_bits(mix_bits(later) + earlier)


def distinct_pairs(chunks: Chunks) -> Iterator[np.ndarray]:
    """Yields each of the sorted `PAIRS` once, with the flags of all its occurrences. No chunk parts a `later`."""
    for pairs in with_whole_groups(chunks, "later"):
        starts = np.flatnonzero(starts_group(pairs, ["later", "earlier"]))
        distinct = pairs.take(starts)
        distinct["flags"] = np.bitwise_or.reduceat(pairs["flags"], starts)
        # Both of a crowded document's own keys may be the same.
        yield distinct[distinct["later"] != distinct["earlier"]]


def withdraw_after(queries: np.ndarray, question: Flag, answer: Flag) -> None:
    """Takes a question off the pairs of a `later` that follow one where it has that answer. Only the first counts."""
    is_answered = has_flag(queries, question) & has_flag(queries, answer)
    answers_before = np.cumsum(is_answered) - is_answered
    follows_answer = answers_before > answers_before[group_starts(starts_group(queries, ["later"]))]
    queries["flags"][follows_answer] &= 0xFF ^ int(question)


def queries_of(pairs: np.ndarray, memo: np.ndarray, part_digests: np.ndarray) -> np.ndarray:
    """The `QUERIES` of sorted pairs, with what the memo knows but no signatures. Needless ones are left out."""
    queries = records_of(QUERIES, later=pairs["later"], earlier=pairs["earlier"], flags=pairs["flags"])
    queries["pair_key"] = pair_keys(pairs, part_digests)
    if len(memo):
        known = memo.take(memo["pair_key"].searchsorted(queries["pair_key"]), mode="clip")
        is_known = known["pair_key"] == queries["pair_key"]
        queries["flags"] |= known["flags"] * is_known
        queries["own_keys"][is_known] = known["own_keys"][is_known]
        withdraw_after(queries, Flag.ASKS_VERDICT, Flag.IS_COPY)
        withdraw_after(queries, Flag.ASKS_KEYS, Flag.HAS_KEYS)
    return queries[has_flag(queries, Flag.ASKS_VERDICT | Flag.ASKS_KEYS)]


def send_queries(keys_step: str, pairs_step: str, verdicts_step: str | None, group: Group, outbox: Outbox) -> None:
    """Sends each pair on with the later document's signature.

    In the second round, `verdicts_step` is that of the first. Its copies are settled, and no more keys are made.
    """
    part_digests = np.concatenate(list(received(group.outboxes(keys_step), PART_DIGESTS)))
    settled = Cursor(group.received_from_itself(OWN_COPIES, verdicts_step) if verdicts_step else (), "later")
    all_pairs = distinct_pairs(group.sorted(group.received(PAIRS, pairs_step), "later", "earlier"))
    for index, signed, chunks in group.by_part(all_pairs, "later"):
        signatures = Cursor(group.signatures(MINHASHES, [index]), "document")
        memo = None
        for pairs in chunks:
            if verdicts_step:
                pairs = pairs[~settled.find(pairs["later"], OWN_COPIES.dtype)[1]]
                pairs["flags"] &= int(Flag.ASKS_VERDICT)
            if memo is None:
                memo = load_memo(group, signed)
            queries = queries_of(pairs, memo, part_digests)
            own, _ = signatures.find(queries["later"], MINHASHES.dtype)
            queries["text_hash"] = own["text_hash"]
            queries["signature"] = own["signature"]
            outbox.send(QUERIES, queries, group.group_of(queries["earlier"]))


def needs_texts(candidates: np.ndarray) -> np.ndarray:
    """[candidates] bool: whether something is asked that only aligning the pair can answer."""
    lacks_verdict = has_flag(candidates, Flag.ASKS_VERDICT) & ~has_flag(candidates, Flag.HAS_VERDICT)
    lacks_keys = has_flag(candidates, Flag.ASKS_KEYS) & ~has_flag(candidates, Flag.HAS_KEYS)
    return (lacks_verdict | lacks_keys) & ~has_flag(candidates, Flag.IS_SAME_TEXT)


def candidates_among(queries: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """The `CANDIDATES` among queries, given the `MINHASHES` [queries] of their earlier documents."""
    num_equal = np.count_nonzero(queries["signature"] == earlier["signature"], axis=1)
    candidates = records_of(CANDIDATES, **{field[0]: queries[field[0]] for field in PAIR_FIELDS})
    is_same_text = (num_equal == minhash.NUM_HASHES) & (queries["text_hash"] == earlier["text_hash"])
    candidates["flags"][is_same_text] |= int(Flag.IS_SAME_TEXT | Flag.HAS_VERDICT | Flag.IS_COPY)
    return candidates[num_equal >= minhash.MIN_AGREEMENT * minhash.NUM_HASHES]


def attach_for_each(
    contents: Iterator[tuple[int, bytes]], earlier: np.ndarray, receivers: np.ndarray, outbox: Outbox
) -> tuple[np.ndarray, np.ndarray]:
    """Attaches what pairs need of their earlier documents, once for each receiver. Returns addresses and sizes [pairs].

    `contents` gives each of `earlier` once, with its number in its part. The pairs are sorted by `earlier` and `later`.
    """
    is_first = np.ones(len(earlier), bool)
    is_first[1:] = (earlier[1:] != earlier[:-1]) | (receivers[1:] != receivers[:-1])
    attached = []
    number, content = -1, b""
    for wanted, receiver in zip(numbers_in_part(earlier[is_first]).tolist(), receivers[is_first].tolist(), strict=True):
        if wanted != number:
            number, content = next(contents)
        attached.append((outbox.attach(content, receiver), len(content)))
    addresses, sizes = np.array(attached, np.uint64).reshape(-1, 2)[np.cumsum(is_first) - 1].T
    return addresses, sizes


def encoded_texts(part: Part, documents: np.ndarray) -> Iterator[tuple[int, bytes]]:
    return ((number, text.encode()) for number, text in texts_of(part, numbers_in_part(documents).tolist()))


def send_candidates(queries_step: str, group: Group, outbox: Outbox) -> None:
    """Replies to the queries whose signatures agree with those of the group's documents."""
    all_queries = group.sorted(group.received(QUERIES, queries_step), "earlier", "later")
    for index, signed, chunks in group.by_part(all_queries, "earlier"):
        signatures = Cursor(group.signatures(MINHASHES, [index]), "document")
        similar = (candidates_among(chunk, signatures.find(chunk["earlier"], MINHASHES.dtype)[0]) for chunk in chunks)
        dedup_ids = None
        for candidates in gathered(similar, BATCH_BYTES):
            if dedup_ids is None:
                dedup_ids = columns_of(signed.part).hashes
            candidates["dedup_id"] = dedup_ids[numbers_in_part(candidates["earlier"])]
            receivers = group.group_of(candidates["later"])
            is_needed = needs_texts(candidates)
            earlier = candidates["earlier"][is_needed]
            candidates["address"][is_needed], candidates["size"][is_needed] = attach_for_each(
                encoded_texts(signed.part, earlier), earlier, receivers[is_needed], outbox
            )
            outbox.send(CANDIDATES, candidates, receivers)
