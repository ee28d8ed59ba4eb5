"""One epoch over a source: which pieces of which documents make up its k-th sequence.

The source's blocks are shuffled, and that order is cut into windows. A window's documents are shuffled and packed, and
its sequences are shuffled again. Only the windows around the current one are held in memory.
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
"""The fewest blocks in a full window."""
WINDOW_SEQUENCES = 64
"""The fewest sequences' worth of tokens in a full window."""


class DocumentSpan(NamedTuple):
    """A piece of one document in a sequence. All units are tokens."""

    document: int
    """The document's number in the build."""
    start: int
    """The piece's offset in its shard."""
    offset: int
    """The piece's offset in its document."""
    length: int
    position: int
    """The piece's offset among all of the build's training tokens."""


@dataclass(frozen=True)
class Window:
    """The shuffled and packed documents of some blocks. The first four fields are columns of `Documents`."""

    numbers: Ints
    starts: Ints
    positions: Ints
    offsets: Ints | None
    packing: packing.Packing
    order: Ints
    """The sequences of `packing` that start in this window, in the order in which they are read."""

    def pieces(self, sequence: int) -> list[DocumentSpan]:
        """Returns this window's pieces of a sequence of `packing`."""
        rows = self.packing.rows_of(sequence)
        documents = self.packing.document[rows]
        offsets = self.packing.offset[rows].astype(np.int64)
        columns = (
            self.numbers[documents],
            self.starts[documents] + offsets,
            offsets if self.offsets is None else self.offsets[documents] + offsets,
            self.packing.length[rows],
            self.positions[documents] + offsets,
        )
        return list(map(DocumentSpan, *(column.tolist() for column in columns)))


class Epoch:
    """The sequences of one epoch, by index."""

    def __init__(
        self,
        dataset: TokenizedDataset,
        seq_len: int,
        best_fit: bool,
        key: list,
        only: Spans | None = None,
        epochs_read: np.ndarray | None = None,
        whole: bool = False,
    ) -> None:
        """`key` seeds every shuffle. The epoch covers the positions in `only`, or else all tokens.

        `epochs_read` [blocks] says how much of each block the lineage has read. The least read blocks come first.
        With `best_fit` and `whole`, each document is one sequence, whatever its length.
        """
        self.dataset = dataset
        self.seq_len = seq_len
        self.best_fit = best_fit
        self.whole = whole
        self.key = key
        self.only = only
        block_tokens = np.diff(only.rank(dataset.block_edges)) if only else dataset.block_tokens
        if epochs_read is None:
            # Untouched blocks come before partly read ones, since their documents are whole.
            epochs_read = np.where(block_tokens < dataset.block_tokens, 0.5, 0)
        order = permutation(len(epochs_read), key, "blocks")
        order = order[block_tokens[order] > 0]
        if epochs_read.any():
            order = order[np.argsort(epochs_read[order], kind="stable")]
        self.blocks = narrowed(order)
        block_ends = np.cumsum(block_tokens[self.blocks])
        self.window_edges = cut_into_windows(block_ends, epochs_read[self.blocks], WINDOW_SEQUENCES * seq_len)
        """The index in `blocks` at which each window starts, and where the last ends."""
        self.token_edges: list[int] = np.append(0, block_ends)[self.window_edges].tolist()
        """The same edges, in tokens."""
        self.sequence_edges = [0] if best_fit else [-(-edge // seq_len) for edge in self.token_edges]
        """The same edges, in sequences. Best fit learns them by packing, only as far as it is asked to."""
        self._windows: dict[int, Window] = {}

    def restore_window_sizes(self, sequences_by_window: list[int]) -> None:
        """Takes the first windows' numbers of sequences from an earlier best-fit packing."""
        self.sequence_edges = [0, *accumulate(sequences_by_window)]

    def available(self, count: int) -> int:
        """Returns `count`, or the epoch's number of sequences if that is less. It packs windows as needed."""
        edges = self.sequence_edges
        while edges[-1] < count and len(edges) < len(self.window_edges):
            edges.append(edges[-1] + len(self._window(len(edges) - 1).order))
        return min(count, edges[-1])

    def _window(self, index: int) -> Window:
        if index not in self._windows:
            self._windows = {other: window for other, window in self._windows.items() if abs(other - index) == 1}
            self._windows[index] = self._build_window(index)
        return self._windows[index]

    def _carried_tokens(self, window_index: int) -> int:
        """Returns how many tokens of a window's first sequence come from earlier windows."""
        return 0 if self.best_fit else self.token_edges[window_index] % self.seq_len

    def _build_window(self, index: int) -> Window:
        documents = self.dataset.documents_in(self.blocks[self.window_edges[index] : self.window_edges[index + 1]])
        if self.only:
            documents = documents.within(self.only)
        documents = documents.take(permutation(len(documents.number), self.key, "documents", index))
        if self.best_fit:
            packed = packing.whole(documents.length) if self.whole else packing.best_fit(documents.length, self.seq_len)
            order = permutation(packed.sequences, self.key, "sequences", index)
        else:
            carried_tokens = self._carried_tokens(index)
            packed = packing.concat(documents.length, self.seq_len, carried_tokens)
            order = np.arange(1 if carried_tokens else 0, packed.sequences)
            # The last sequence stays last: it runs on into the next window, whose documents must not be read earlier.
            order[:-1] = order[permutation(max(len(order) - 1, 0), self.key, "sequences", index)]
        return Window(documents.number, documents.start, documents.position, documents.offset, packed, order)

    def sequence(self, index: int) -> list[DocumentSpan]:
        """Returns the pieces of documents in a sequence of this epoch."""
        self.available(index + 1)
        window_index = bisect_right(self.sequence_edges, index) - 1
        window = self._window(window_index)
        pieces = window.pieces(int(window.order[index - self.sequence_edges[window_index]]))
        if not self.best_fit:
            for later_window in range(window_index + 1, len(self.window_edges) - 1):
                if sum(piece.length for piece in pieces) >= self.seq_len:
                    break
                pieces += self._window(later_window).pieces(0)
        return pieces

    def spans_read(self, count: int) -> Spans:
        """Returns the positions of the tokens in the first `count` sequences. `count` is at least 1."""
        self.available(count)
        window_index = bisect_right(self.sequence_edges, count - 1) - 1

        earlier_blocks = self.blocks[: self.window_edges[window_index]]
        block_edges = self.dataset.block_edges
        in_earlier_windows = Spans.of(block_edges[earlier_blocks], block_edges[earlier_blocks + 1])
        if self.only:
            _, starts, ends = self.only.intersect(in_earlier_windows.starts, in_earlier_windows.ends)
            in_earlier_windows = Spans.of(starts, ends)

        window = self._window(window_index)
        sequences = window.order[: count - self.sequence_edges[window_index]]
        if self._carried_tokens(window_index):
            sequences = np.append(0, sequences)
        rows = np.isin(window.packing.sequence, sequences)
        starts = window.positions[window.packing.document[rows]].astype(np.int64) + window.packing.offset[rows]
        in_this_window = Spans.of(starts, starts + window.packing.length[rows])

        # The last sequence may run on into later windows.
        pieces = self.sequence(count - 1)
        in_last_sequence = Spans.of(
            [piece.position for piece in pieces], [piece.position + piece.length for piece in pieces]
        )
        return Spans.union([in_earlier_windows, in_this_window, in_last_sequence])


def cut_into_windows(block_ends: Ints, epochs_read: np.ndarray, min_tokens: int) -> list[int]:
    """Returns the index of each window's first block, and then the number of blocks.

    `block_ends` and `epochs_read` have shape [blocks], in the epoch's order. No window mixes unread blocks with partly
    or wholly read ones.
    """
    tiers = np.floor(epochs_read) + np.ceil(epochs_read)
    edges = [0]
    for tier_end in [*(np.flatnonzero(np.diff(tiers)) + 1).tolist(), len(block_ends)]:
        while (start := edges[-1]) < tier_end:
            end = min(start + WINDOW_BLOCKS, tier_end)
            min_end = (block_ends[start - 1] if start else 0) + min_tokens
            if block_ends[end - 1] < min_end:
                end = min(int(block_ends.searchsorted(min_end)) + 1, tier_end)
            edges.append(end)
    return edges
