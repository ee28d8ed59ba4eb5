"""Packing documents into sequences of `seq_len` tokens. It works on lengths alone, and reads no token."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from data_prep.shards.indexed_dataset import Ints, narrowed


@dataclass(frozen=True)
class Packing:
    """Pieces of documents as columns of shape [pieces], sorted by the sequence that holds them."""

    sequence: Ints
    document: Ints
    """The document's index in the lengths that were packed."""
    offset: Ints
    """The piece's offset in its document, in tokens."""
    length: Ints

    @property
    def sequences(self) -> int:
        return int(self.sequence[-1]) + 1 if len(self.sequence) else 0

    def rows_of(self, sequence: int) -> slice:
        """Returns the rows that hold a sequence's pieces."""
        return slice(*self.sequence.searchsorted(np.array([sequence, sequence + 1], self.sequence.dtype)))

    @staticmethod
    def of(*columns: np.ndarray) -> "Packing":
        return Packing(*map(narrowed, columns))


def concat(lengths: Ints, seq_len: int, carried_tokens: int = 0) -> Packing:
    """Joins documents end to end, and cuts every `seq_len` tokens. The first sequence starts with `carried_tokens`."""
    document_ends = carried_tokens + np.cumsum(lengths)
    cuts = np.arange(seq_len, document_ends[-1], seq_len)
    cut_documents = np.searchsorted(document_ends, cuts)
    is_inside_document = document_ends[cut_documents] != cuts
    cuts = cuts[is_inside_document]
    cut_documents = cut_documents[is_inside_document]
    edges = np.append(carried_tokens, np.insert(document_ends, cut_documents, cuts))
    starts = edges[:-1]
    document = np.insert(np.arange(len(lengths)), cut_documents, cut_documents)
    return Packing.of(starts // seq_len, document, starts - (document_ends - lengths)[document], np.diff(edges))


def whole(lengths: Ints) -> Packing:
    """Gives each document a sequence of its own, and cuts none."""
    documents = np.arange(len(lengths))
    return Packing.of(documents, documents, np.zeros_like(documents), lengths)


def best_fit(lengths: Ints, seq_len: int) -> Packing:
    """Packs by best-fit decreasing. A long document fills whole sequences, and its rest is packed like a short one."""
    num_pieces = -(-lengths.astype(np.int64) // seq_len)
    document = np.repeat(np.arange(len(lengths)), num_pieces)
    offset = (np.arange(len(document)) - np.repeat(np.cumsum(num_pieces) - num_pieces, num_pieces)) * seq_len
    length = np.minimum(lengths[document] - offset, seq_len)
    longest_first = np.argsort(-length, kind="stable")
    sequence = np.empty(len(document), np.int64)
    sequence[longest_first] = choose_sequences(length[longest_first].tolist(), seq_len)
    order = np.argsort(sequence, kind="stable")
    return Packing.of(sequence[order], document[order], offset[order], length[order])


def choose_sequences(lengths: list[int], seq_len: int) -> list[int]:
    """Returns, for each length in turn, the index of the fullest sequence that has room for it."""
    # An entry holds a sequence's free room in its high bits and its index in the low 32, so a sorted list of plain
    # integers finds the tightest fit.
    open_sequences: list[int] = []
    chosen = []
    num_sequences = 0
    for length in lengths:
        tightest = bisect_left(open_sequences, length << 32)
        if tightest < len(open_sequences):
            entry = open_sequences.pop(tightest) - (length << 32)
        else:
            entry = (seq_len - length) << 32 | num_sequences
            num_sequences += 1
        chosen.append(entry & 0xFFFFFFFF)
        if entry >> 32:
            insort(open_sequences, entry)
    return chosen
