"""Laying documents out in sequences. Works on lengths alone."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from data_prep.shards.indexed_dataset import Ints, narrowed


@dataclass(frozen=True)
class Packing:
    """Pieces of documents, sorted by the sequence that holds them."""

    sequence: Ints
    document: Ints
    offset: Ints
    length: Ints

    @property
    def sequences(self) -> int:
        return int(self.sequence[-1]) + 1 if len(self.sequence) else 0

    def rows_of(self, sequence: int) -> range:
        return range(*self.sequence.searchsorted(np.array([sequence, sequence + 1], self.sequence.dtype)))

    @staticmethod
    def of(*columns: np.ndarray) -> "Packing":
        return Packing(*map(narrowed, columns))


def concat(lengths: Ints, seq_len: int, taken: int = 0) -> Packing:
    """Join end to end and cut every `seq_len` tokens, with `taken` places of the first sequence already full."""
    ends = taken + np.cumsum(lengths)
    cuts = np.arange(seq_len, ends[-1], seq_len)
    within = np.searchsorted(ends, cuts)
    cuts, within = (column[ends[within] != cuts] for column in (cuts, within))
    edges = np.append(taken, np.insert(ends, within, cuts))
    starts, document = edges[:-1], np.insert(np.arange(len(ends)), within, within)
    return Packing.of(starts // seq_len, document, starts - (ends - lengths)[document], np.diff(edges))


def best_fit(lengths: Ints, seq_len: int) -> Packing:
    """Best-fit decreasing. A long document gives whole sequences, and its rest is packed like a short one."""
    counts = -(-lengths.astype(np.int64) // seq_len)
    document = np.repeat(np.arange(len(lengths)), counts)
    offset = (np.arange(len(document)) - np.repeat(np.cumsum(counts) - counts, counts)) * seq_len
    length = np.minimum(lengths[document] - offset, seq_len)
    longest_first = np.argsort(-length, kind="stable")
    sequence = np.empty(len(document), np.int64)
    sequence[longest_first] = choose_sequences(length[longest_first].tolist(), seq_len)
    order = np.argsort(sequence, kind="stable")
    return Packing.of(sequence[order], document[order], offset[order], length[order])


def choose_sequences(lengths: list[int], seq_len: int) -> list[int]:
    """For each length in turn, the fullest sequence that has room for it."""
    # One integer holds a sequence's room above its number, so that a plain sorted list finds the tightest.
    rooms: list[int] = []
    chosen, opened = [], 0
    for length in lengths:
        at = bisect_left(rooms, length << 32)
        if at < len(rooms):
            entry = rooms.pop(at) - (length << 32)
        else:
            entry = (seq_len - length) << 32 | opened
            opened += 1
        chosen.append(entry & 0xFFFFFFFF)
        if entry >> 32:
            insort(rooms, entry)
    return chosen
