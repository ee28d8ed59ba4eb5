"""One pass over a source: which pieces of which documents make up its k-th sequence.

Blocks are put in a keyed order, and the order is cut into windows. Only one window's documents are held at a time.
They are shuffled, packed, and the window's sequences are shuffled again.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from data_prep.loader import packing
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.indexed_dataset import Ints, narrowed
from data_prep.shards.shuffle import permutation
from data_prep.shards.spans import Spans

WINDOW_BLOCKS = 128
WINDOW_SEQUENCES = 64


class DocumentSpan(NamedTuple):
    document: int
    start: int
    """Within the shard."""
    offset: int
    """Within the document."""
    length: int
    position: int
    """Among all of the build's training tokens."""


@dataclass(frozen=True)
class Window:
    numbers: Ints
    starts: Ints
    positions: Ints
    offsets: Ints | None
    """Those four columns of its documents, in their shuffled order."""
    packing: packing.Packing
    order: Ints
    """The sequences that start in this window, as they are read."""

    def pieces(self, sequence: int) -> list[DocumentSpan]:
        rows = self.packing.rows_of(sequence)
        at, offsets, lengths = (
            column[rows.start : rows.stop]
            for column in (self.packing.document, self.packing.offset, self.packing.length)
        )
        wide_offsets = offsets.astype(np.int64)
        columns = (
            self.numbers[at],
            self.starts[at] + wide_offsets,
            offsets if self.offsets is None else self.offsets[at] + wide_offsets,
            lengths,
            self.positions[at] + wide_offsets,
        )
        return list(map(DocumentSpan, *(column.tolist() for column in columns)))


class Epoch:
    def __init__(
        self,
        corpus: TokenizedDataset,
        seq_len: int,
        best_fit: bool,
        key: list,
        only: Spans | None = None,
        read_before: np.ndarray | None = None,
    ) -> None:
        """It reads `only` those tokens, or else all. Blocks with the least `read_before`, in epochs, come first."""
        self.corpus, self.seq_len, self.best_fit, self.key, self.only = corpus, seq_len, best_fit, key, only
        block_tokens = np.diff(only.rank(corpus.block_edges)) if only else corpus.block_tokens
        if read_before is None:
            # Untouched blocks come first, since their documents are whole.
            read_before = (block_tokens < corpus.block_tokens) / 2
        order = permutation(len(read_before), key, "blocks")
        order = order[block_tokens[order] > 0]
        self.blocks = narrowed(order[np.argsort(read_before[order], kind="stable")] if read_before.any() else order)
        ends = np.cumsum(block_tokens[self.blocks])
        self.edges = window_edges(ends, read_before[self.blocks], WINDOW_SEQUENCES * seq_len)
        self.token_edges: list[int] = np.append(0, ends)[self.edges].tolist()
        # Where each window's sequences start. Best fit learns that by packing, as far as it is asked.
        self.starts = [0] if best_fit else [-(-edge // seq_len) for edge in self.token_edges]
        self.held: dict[int, Window] = {}

    def recall(self, counts: list[int]) -> None:
        """Take the windows' sequence counts from an earlier packing."""
        self.starts = [0, *accumulate(counts)]

    def reach(self, count: int) -> int:
        """How many of `count` sequences this epoch can give."""
        while self.starts[-1] < count and len(self.starts) < len(self.edges):
            self.starts.append(self.starts[-1] + len(self.window(len(self.starts) - 1).order))
        return min(count, self.starts[-1])

    def window(self, index: int) -> Window:
        if index not in self.held:
            self.held = {near: window for near, window in self.held.items() if abs(near - index) == 1}
            self.held[index] = self._build(index)
        return self.held[index]

    def _build(self, index: int) -> Window:
        documents = self.corpus.documents_in(self.blocks[self.edges[index] : self.edges[index + 1]])
        documents = documents.within(self.only) if self.only else documents
        documents = documents.take(permutation(len(documents.number), self.key, "documents", index))
        columns = documents.number, documents.start, documents.position, documents.offset
        if self.best_fit:
            packed = packing.best_fit(documents.length, self.seq_len)
            return Window(*columns, packed, permutation(packed.sequences, self.key, "sequences", index))
        taken = self.token_edges[index] % self.seq_len
        packed = packing.concat(documents.length, self.seq_len, taken)
        own = np.arange(1 if taken else 0, packed.sequences)
        # The last sequence runs on into the next window, whose documents must not come before this one's.
        order = np.append(permutation(max(len(own) - 1, 0), self.key, "sequences", index), len(own) - 1)
        return Window(*columns, packed, own[order] if len(own) else own)

    def sequence(self, number: int) -> list[DocumentSpan]:
        self.reach(number + 1)
        index = bisect_right(self.starts, number) - 1
        window = self.window(index)
        pieces = window.pieces(int(window.order[number - self.starts[index]]))
        while not self.best_fit and sum(piece.length for piece in pieces) < self.seq_len:
            index += 1
            if index == len(self.edges) - 1:
                break
            pieces += self.window(index).pieces(0)
        return pieces

    def spans_read(self, count: int) -> Spans:
        """The tokens in the first `count` sequences, of which there is at least one."""
        self.reach(count)
        index = bisect_right(self.starts, count - 1) - 1
        earlier_blocks, block_edges = self.blocks[: self.edges[index]], self.corpus.block_edges
        read = Spans.of(block_edges[earlier_blocks], block_edges[earlier_blocks + 1])
        if self.only:
            read = Spans.of(*self.only.cut(read.starts, read.ends)[1:])
        window = self.window(index)
        started_earlier = [0] if not self.best_fit and self.token_edges[index] % self.seq_len else []
        rows = np.isin(window.packing.sequence, [*started_earlier, *window.order[: count - self.starts[index]]])
        starts = window.positions[window.packing.document[rows]].astype(np.int64) + window.packing.offset[rows]
        read |= Spans.of(starts, starts + window.packing.length[rows])
        # The last sequence may run on into later windows.
        last = self.sequence(count - 1)
        return read | Spans.of([one.position for one in last], [one.position + one.length for one in last])


def window_edges(ends: Ints, read_before: np.ndarray, least_tokens: int) -> list[int]:
    """Cut blocks into windows. No window mixes unread blocks with partly or wholly read ones."""
    tiers = np.floor(read_before) + np.ceil(read_before)
    edges = [0]
    for tier_end in [*(np.flatnonzero(np.diff(tiers)) + 1).tolist(), len(ends)]:
        while (start := edges[-1]) < tier_end:
            end, wanted = min(start + WINDOW_BLOCKS, tier_end), (ends[start - 1] if start else 0) + least_tokens
            edges.append(end if ends[end - 1] >= wanted else min(int(ends.searchsorted(wanted)) + 1, tier_end))
    return edges
