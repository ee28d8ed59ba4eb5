"""Naming each copy's original, and writing the drop lists.

A kept document's *dedup id* is its `document_hash`, and a copy has that of its original. The original may itself be a
copy, as among the versions of a page. Such *links* are followed to the document that is kept.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from data_prep.dedup.candidates import BATCH_BYTES, OWN_COPIES, attach_for_each
from data_prep.dedup.groups import Group, drop_list_path, numbers_in_part, records_of
from data_prep.dedup.pairs import COPIES
from data_prep.exchange.outbox import Attachments, Channel, Outbox, received
from data_prep.exchange.sorting import Chunks, Cursor, gathered
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import columns_of, each_name
from midtrain_common.files import Json

ERRORS = "surrogatepass"
"""An id may hold half a surrogate pair, from its JSON or from the name of its file."""
NAMED = Channel(0, np.dtype([("later", "<u8"), ("dedup_id", "<u8"), ("address", "<u8"), ("size", "<u8")]))
"""A copy with its original's own hash, and its evidence attached. It is sent to the group of the copy."""
LINKS = Channel(1, COPIES.dtype)
"""A copy of a copy, with the hash of that one's original. It is sent to group 0."""
ROOTS = Channel(0, np.dtype([("later", "<u8"), ("dedup_id", "<u8")]))
"""A copy of a copy, with the hash of the kept document that its links lead to."""


def name_originals(pairs_step: str, verdict_steps: Sequence[str], group: Group, outbox: Outbox) -> None:
    """Sends the ids of the group's originals to the groups of their copies."""
    all_copies = group.sorted(group.received(COPIES, pairs_step, *verdict_steps), "earlier", "later")
    own_copies = Cursor(group.sorted(group.received_from_itself(OWN_COPIES, *verdict_steps), "later"), "later")
    for _, signed, chunks in group.by_part(all_copies, "earlier"):
        hashes = None
        for copies in gathered(chunks, BATCH_BYTES):
            if hashes is None:
                hashes = columns_of(signed.part).hashes
            numbers = numbers_in_part(copies["earlier"])
            names = each_name(signed.part, np.unique(numbers).tolist())
            evidence = ((number, f"{name['id']} of {signed.source}".encode(errors=ERRORS)) for number, name in names)
            receivers = group.group_of(copies["later"])
            addresses, sizes = attach_for_each(evidence, copies["earlier"], receivers, outbox)
            named = records_of(NAMED, later=copies["later"], dedup_id=hashes[numbers], address=addresses, size=sizes)
            outbox.send(NAMED, named, receivers)

            next_links, is_link = own_copies.find(copies["earlier"], OWN_COPIES.dtype)
            copies["dedup_id"] = next_links["dedup_id"]
            outbox.send(LINKS, copies[is_link], 0)


def mapped(file: IO[bytes]) -> np.ndarray:
    """The uint64 values that were written to a file so far."""
    file.flush()
    return np.memmap(file, "<u8", "r") if file.tell() else np.empty(0, "<u8")


def positions_in(values: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `wanted` are among the sorted `values`, as indexes of the one and of the other."""
    positions = values.searchsorted(wanted)
    inside = np.flatnonzero(positions < len(values))
    found = inside[values[positions[inside]] == wanted[inside]]
    return found, positions[found]


def roots_of(links: Chunks, scratch: Path) -> Iterator[np.ndarray]:
    """Yields the `ROOTS` of `LINKS` that are sorted by `later`. Links lead backwards, so one sweep settles them all."""
    with tempfile.TemporaryFile(dir=scratch) as documents, tempfile.TemporaryFile(dir=scratch) as roots:
        for chunk in links:
            later = np.ascontiguousarray(chunk["later"])
            dedup_ids = chunk["dedup_id"].copy()
            found, positions = positions_in(mapped(documents), chunk["earlier"])
            dedup_ids[found] = mapped(roots)[positions]
            # Within the chunk, each turn doubles the length of the links that are followed.
            ancestors = np.arange(len(chunk))
            found, positions = positions_in(later, chunk["earlier"])
            ancestors[found] = positions
            while (ancestors != ancestors[ancestors]).any():
                ancestors = ancestors[ancestors]
            documents.write(later.tobytes())
            roots.write(dedup_ids[ancestors].tobytes())
            yield records_of(ROOTS, later=later, dedup_id=dedup_ids[ancestors])


def follow_links(names_step: str, group: Group, outbox: Outbox) -> None:
    """Sends the dedup id of each copy of a copy. Group 0 does this for the whole search."""
    for roots in roots_of(group.sorted(group.received(LINKS, names_step), "later"), group.scratch):
        outbox.send(ROOTS, roots, group.group_of(roots["later"]))


def drop_rows(chunks: Chunks, reason: str, evidence: Attachments, roots: Cursor) -> Iterator[Json]:
    for named in chunks:
        root, is_link = roots.find(named["later"], ROOTS.dtype)
        dedup_ids = np.where(is_link, root["dedup_id"], named["dedup_id"])
        columns = (numbers_in_part(named["later"]), dedup_ids, named["address"], named["size"])
        for number, dedup_id, address, size in zip(*(column.tolist() for column in columns), strict=True):
            original = evidence.read(address, size).decode(errors=ERRORS)
            yield {"number": number, "reason": reason, "evidence": original, "dedup_id": f"{dedup_id:016x}"}


def write_drop_lists(names_step: str, links_step: str | None, group: Group) -> None:
    """Writes the drop list of each of the group's parts that is of the searched source, in order."""
    named = group.sorted(group.received(NAMED, names_step), "later")
    roots = Cursor(received([group.outbox_path(links_step, 0)] if links_step else [], ROOTS, group.index), "later")
    with group.attachments(names_step) as evidence:
        for index, signed, chunks in group.by_part(named, "later"):
            if index >= group.num_earlier_parts:
                reason = "duplicate" if signed.method == "exact" else "near_duplicate"
                path = drop_list_path(group.folder, index - group.num_earlier_parts)
                write_drop_list(path, drop_rows(chunks, reason, evidence, roots))
