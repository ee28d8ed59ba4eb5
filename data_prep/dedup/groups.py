"""Groups of consecutive parts. A task of dedup works on one group, and sends records to the other groups' tasks.

Each task reads a file of every group, so a pass opens the square of the number of groups. That number is therefore
about the square root of the number of parts, which makes the files opened linear in the parts.

A *document* is a 64-bit number: its part's index in the search, and below that its own number in the part. Of two
copies, the lower is kept.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.dedup.signatures import SignatureTask
from data_prep.exchange.outbox import Attachments, Channel, received
from data_prep.exchange.sorting import Chunks, Cursor, sorted_chunks

NUMBER_BITS = 40


def count_groups(num_parts: int) -> int:
    """Twice the square root: 347 tasks for 30,000 parts, in which a pass opens four files for each part."""
    return min(num_parts, math.ceil(2 * math.sqrt(num_parts)))


def first_document(part_index: int) -> int:
    return part_index << NUMBER_BITS


def part_indexes(documents: np.ndarray) -> np.ndarray:
    return (documents >> NUMBER_BITS).astype(np.int64)


def numbers_in_part(documents: np.ndarray) -> np.ndarray:
    return (documents & ((1 << NUMBER_BITS) - 1)).astype(np.int64)


def records_of(channel: Channel, **columns: np.ndarray) -> np.ndarray:
    """The records of a channel with these columns, of which the first gives the length. Other fields are 0."""
    records = np.zeros(len(next(iter(columns.values()))), channel.dtype)
    for field, column in columns.items():
        records[field] = column
    return records


@dataclass(frozen=True)
class Group:
    """One group of a search's parts, with what its tasks need to know of the others."""

    index: int
    parts: dict[int, SignatureTask]
    """By their index in the search."""
    num_parts: int
    """In the whole search."""
    num_earlier_parts: int
    """How many of the search's first parts are of earlier sources. If any are, only their documents are originals."""
    folder: Path
    """Where the drop lists go."""
    memo_name: str
    """What the search's files of verdicts beside the parts are called."""

    @property
    def num_groups(self) -> int:
        return count_groups(self.num_parts)

    def group_of(self, documents: np.ndarray) -> np.ndarray:
        """The group of each document, as `divide` has it."""
        return ((part_indexes(documents) + 1) * self.num_groups - 1) // self.num_parts

    def group_for_key(self, keys: np.ndarray) -> np.ndarray:
        """The group that compares each of some uniformly random 64-bit keys."""
        return (keys >> 32) * self.num_groups >> 32

    def may_be_dropped(self, documents: np.ndarray) -> np.ndarray:
        return documents >= first_document(self.num_earlier_parts)

    def may_be_original(self, documents: np.ndarray) -> np.ndarray:
        return ~self.may_be_dropped(documents) | (self.num_earlier_parts == 0)

    @property
    def scratch(self) -> Path:
        return scratch_of(self.folder)

    def outbox_path(self, step: str, group: int) -> Path:
        return self.scratch / step / f"{group:05d}"

    def outboxes(self, *steps: str) -> Iterator[Path]:
        return (self.outbox_path(step, group) for step in steps for group in range(self.num_groups))

    def received(self, channel: Channel, *steps: str) -> Chunks:
        """What all groups sent to this one in these steps."""
        return received(self.outboxes(*steps), channel, self.index)

    def received_from_itself(self, channel: Channel, *steps: str) -> Chunks:
        return received([self.outbox_path(step, self.index) for step in steps], channel, self.index)

    def attachments(self, step: str) -> closing[Attachments]:
        return closing(Attachments(self.outboxes(step), self.index, self.scratch))

    def sorted(self, chunks: Chunks, *fields: str) -> Iterator[np.ndarray]:
        return sorted_chunks(chunks, fields, self.scratch)

    def signatures(self, channel: Channel, indexes: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """Yields the `HASHES` or `MINHASHES` of all its parts or of some, in order, as documents of the search."""
        for index in self.parts if indexes is None else indexes:
            for chunk in self.parts[index].records(channel):
                records = chunk.copy()
                records["document"] += first_document(index)
                yield records

    def by_part(self, chunks: Chunks, field: str) -> Iterator[tuple[int, SignatureTask, Iterator[np.ndarray]]]:
        """Yields each part's index and task, and its records. `field` is one of the group's documents, and sorted."""
        cursor = Cursor(chunks, field)
        for index, signed in self.parts.items():
            yield index, signed, cursor.before(first_document(index + 1))


def scratch_of(folder: Path) -> Path:
    return folder / "exchange"


def drop_list_path(folder: Path, index_in_source: int) -> Path:
    return folder / f"pass-{index_in_source:05d}"


def divide(parts: Sequence[SignatureTask], num_earlier_parts: int, folder: Path, memo_name: str) -> list[Group]:
    count = count_groups(len(parts))
    groups = []
    for group in range(count):
        indexes = range(group * len(parts) // count, (group + 1) * len(parts) // count)
        own_parts = {index: parts[index] for index in indexes}
        groups.append(Group(group, own_parts, len(parts), num_earlier_parts, folder, memo_name))
    return groups
