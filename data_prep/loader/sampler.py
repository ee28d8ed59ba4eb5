"""The order in which a stage reads one source, epoch after epoch, and what it leaves unread for later stages."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

import numpy as np
import xxhash

from data_prep.loader.epoch import DocumentSpan, Epoch
from data_prep.loader.released_order import BlockProgress
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.manifest import PACKED
from data_prep.shards.spans import ReadCounts, Spans
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json, write_json

MAX_CACHED_EPOCHS = 2

LeftOut = Sequence[tuple[int, int]]
"""Sequences that a stage passes over, as sorted and disjoint half-open ranges of places in a source's order."""


def place_in_order(index: int, left_out: LeftOut) -> int:
    """Returns the place in a source's order of the stage's `index`-th sequence of it."""
    for start, end in left_out:
        if index >= start:
            index += end - start
    return index


def places_of(start: int, end: int, left_out: LeftOut) -> Spans:
    """Returns the stretch of a source's order that holds the stage's sequences from `start` up to `end`."""
    if start == end:
        return Spans.of()
    return Spans.of([place_in_order(start, left_out)], [place_in_order(end - 1, left_out) + 1])


@dataclass(frozen=True)
class SamplerState:
    """What a lineage, which is a stage and all stages before it, has read of a source."""

    tokens: int = 0
    """The number of tokens read, repeats included."""
    counts: ReadCounts = field(default_factory=ReadCounts)
    """How often each token was read: by position in `build`, or without one by source position."""
    blocks: BlockProgress | None = None
    """The same by block. Only stages that the first release started have it."""
    build: tuple[Path, str] | None = None
    """The folder and `content_hash` of the build that was read, while the whole lineage has read the same documents.

    Source positions hold for every build, but they have an edge at each dropped document, which may be millions.
    """

    def is_of(self, content_hash: str) -> bool:
        """Returns whether `counts` are by position in the builds that have this hash."""
        return self.build[1] == content_hash if self.build else not self.counts.counts.any()

    @property
    def source_counts(self) -> ReadCounts:
        """How often each source position was read."""
        return self.counts.selected(TokenizedDataset(self.build[0]).kept) if self.build else self.counts

    @staticmethod
    def merged(ingredients: list["SamplerState"]) -> "SamplerState":
        """Returns a soup's state: it has seen what any ingredient saw, but no more often than one of them did."""
        build = ingredients[0].build
        if not (build and all(state.is_of(build[1]) for state in ingredients)):
            build = None
        all_counts = (state.counts if build else state.source_counts for state in ingredients)
        counts = reduce(lambda a, b: a.combined(b, np.maximum), all_counts)
        blocks = [state.blocks for state in ingredients if state.blocks]
        tokens = max(state.tokens for state in ingredients)
        return SamplerState(tokens, counts, BlockProgress.merged(blocks) if blocks else None, build)


def read_counts(reads: list[tuple[Spans, int]]) -> ReadCounts:
    return sum((ReadCounts.of(spans, times) for spans, times in reads), ReadCounts())


class SourceSampler:
    """Maps the index of a sequence to pieces of one source's documents.

    It first reads the tokens that the lineage has read least, in partial epochs, and then whole epochs. It passes
    over the sequences in `left_out`. They count as read, so that no later stage gets them in the same epoch.
    """

    def __init__(
        self,
        dataset: TokenizedDataset,
        seq_len: int,
        packing: str,
        seed: int,
        before: SamplerState | None,
        released_order: bool = False,
        left_out: LeftOut = (),
    ) -> None:
        self.left_out = left_out
        self.dataset = dataset
        self.seq_len = seq_len
        self.whole = packing == "whole"
        """Whether each document is one sequence, for a probe whose batch is a number of examples."""
        self.best_fit = packing != "concat"
        self.before = before or SamplerState()
        self._block_epochs: np.ndarray | None = None
        """Under the first release's order, how much of each block the lineage has read, [blocks]."""
        self._partial_epochs: list[Spans] = []
        """The positions that each of the first epochs covers. They finish the epochs that the lineage began."""
        if released_order and self.before.blocks:
            self._block_epochs = self.before.blocks.for_blocks(dataset.block_originals).epochs
        elif released_order:
            self._block_epochs = np.zeros(len(dataset.block_originals) - 1)
        elif self.before.is_of(dataset.manifest.content_hash):
            self._partial_epochs = self.before.counts.levels(Spans.of([0], [dataset.tokens]))[:-1]
        else:
            self._partial_epochs = self.before.source_counts.levels(dataset.kept)[:-1]
        # The key names neither the stage nor its mix, so that the arms of an experiment read a source in one order.
        self._key = [dataset.manifest.content_hash, seed, self.before.tokens]
        order = digest([self._key, seq_len, self._lineage_hash(), *(["whole"] if self.whole else [])])
        self._window_sizes_path = dataset.folder / PACKED / f"{order}.json"
        self._window_sizes = self._load_window_sizes()
        """Under best fit, the number of sequences in each window of each epoch, as far as they have been packed."""
        self._epochs: dict[int, Epoch] = {}
        self._epoch_sizes = [] if self.best_fit else [-(-spans.tokens // seq_len) for spans in self._partial_epochs]
        """The number of sequences in each of the first epochs, as far as it is known."""

    def _lineage_hash(self) -> str:
        """Returns a hash of all that the order takes from the lineage."""
        state = xxhash.xxh3_64(b"" if self._block_epochs is None else self._block_epochs.tobytes())
        for spans in self._partial_epochs:
            state.update(spans.starts.tobytes() + spans.ends.tobytes())
        return state.hexdigest()

    def _epoch(self, number: int) -> Epoch:
        if number not in self._epochs:
            epoch = Epoch(
                self.dataset,
                self.seq_len,
                self.best_fit,
                key=[*self._key, number],
                only=self._partial_epochs[number] if number < len(self._partial_epochs) else None,
                epochs_read=self._block_epochs if number == 0 else None,
                whole=self.whole,
            )
            if number < len(self._window_sizes):
                epoch.restore_window_sizes(self._window_sizes[number])
            if len(self._epochs) == MAX_CACHED_EPOCHS:
                del self._epochs[next(iter(self._epochs))]
            self._epochs[number] = epoch
        return self._epochs[number]

    def _locate(self, index: int) -> tuple[int, int]:
        """Returns the number of the epoch that holds sequence `index`, and the sequence's index in that epoch."""
        return self._locate_best_fit(index) if self.best_fit else self._locate_concat(index)

    def _locate_concat(self, index: int) -> tuple[int, int]:
        for number, size in enumerate(self._epoch_sizes):
            if index < size:
                return number, index
            index -= size
        whole_epochs, index = divmod(index, -(-self.dataset.tokens // self.seq_len))
        return len(self._partial_epochs) + whole_epochs, index

    def _locate_best_fit(self, index: int) -> tuple[int, int]:
        number = 0
        while True:
            if number == len(self._epoch_sizes):
                epoch = self._epoch(number)
                available = epoch.available(index + 1)
                self._window_sizes[number : number + 1] = [np.diff(epoch.sequence_edges).tolist()]
                if available > index:
                    return number, index
                self._epoch_sizes.append(available)
            if index < self._epoch_sizes[number]:
                return number, index
            index -= self._epoch_sizes[number]
            number += 1

    def sequence(self, index: int) -> list[DocumentSpan]:
        """Returns the pieces of documents in the stage's `index`-th sequence of this source."""
        number, index_in_epoch = self._locate(place_in_order(index, self.left_out))
        return self._epoch(number).sequence(index_in_epoch)

    def _reads(self, places: Sequence[tuple[int, int]]) -> list[tuple[Spans, int]]:
        """Returns the tokens of the sequences in those ranges of places, as sets of positions with a count for each.

        A range that starts past place 0 is the difference of two that start there, so some counts are negative.
        """
        reads = []
        for start, end in places:
            reads += self._reads_before(end)
            reads += [(spans, -times) for spans, times in self._reads_before(start)]
        return reads

    def _reads_before(self, count: int) -> list[tuple[Spans, int]]:
        """Returns the tokens of the order's first `count` sequences, as sets of positions with a count for each."""
        if not count:
            return []
        number, index_in_epoch = self._locate(count - 1)
        reads = [(spans, 1) for spans in self._partial_epochs[:number]]
        reads.append((self._epoch(number).spans_read(index_in_epoch + 1), 1))
        if (whole_epochs := number - len(self._partial_epochs)) > 0:
            reads.append((Spans.of([0], [self.dataset.tokens]), whole_epochs))
        self._save_window_sizes()
        return reads

    def _own_reads(self, count: int) -> list[tuple[Spans, int]]:
        """Returns the tokens of the stage's first `count` sequences, as `_reads` does. Left-out ones do not count."""
        end = self._end_of(count)
        edges = [0, *(edge for passed in self.left_out if passed[0] < end for edge in passed), end]
        return self._reads(list(zip(edges[::2], edges[1::2], strict=True)))

    def tokens_read(self, count: int) -> int:
        """Returns the number of tokens in the stage's first `count` sequences of this source, without padding."""
        return sum(spans.tokens * times for spans, times in self._own_reads(count))

    def spans_read(self, count: int) -> Spans:
        """Returns the positions of the tokens in the stage's first `count` sequences of this source."""
        counts = read_counts(self._own_reads(count))
        is_read = counts.counts[:-1] > 0
        return Spans.of(counts.edges[:-1][is_read], counts.edges[1:][is_read])

    def _end_of(self, count: int) -> int:
        """Returns the place in the order that follows the stage's first `count` sequences."""
        return place_in_order(count - 1, self.left_out) + 1 if count else 0

    def progress(self, count: int) -> SamplerState:
        """Returns what the lineage has read after the stage's first `count` sequences of this source."""
        end = self._end_of(count)
        reads = self._reads([(0, end), *(ahead for ahead in self.left_out if ahead[0] >= end)])
        dataset = self.dataset
        counts = read_counts(reads)
        build = None
        if self.before.is_of(dataset.manifest.content_hash):
            counts += self.before.counts
            build = (dataset.folder, dataset.manifest.content_hash)
        else:
            counts = counts.selected(dataset.kept) + self.before.source_counts
        tokens = self.before.tokens + sum(spans.tokens * times for spans, times in reads)
        if self._block_epochs is None:
            return SamplerState(tokens, counts, build=build)
        tokens_by_block = sum(np.diff(spans.rank(dataset.block_edges)) * times for spans, times in reads)
        epochs = (self._block_epochs + tokens_by_block / dataset.block_tokens).round(9)
        return SamplerState(tokens, counts, BlockProgress(epochs, dataset.block_originals), build)

    def epochs_read(self, count: int) -> float:
        """Returns how many epochs of this build the lineage has read after the stage's first `count` sequences.

        What an ancestor read of documents that have been dropped since, as for a new benchmark, does not count.
        """
        dropped_reads = 0.0
        if not self.before.is_of(self.dataset.manifest.content_hash) and self._block_epochs is None:
            counts = self.before.source_counts
            all_reads = np.diff(counts.edges) @ counts.counts[:-1]
            kept_reads = np.diff(self.dataset.kept.rank(counts.edges)) @ counts.counts[:-1]
            # A share, since a soup's counts are of all its ingredients, and its `tokens` of only one.
            dropped_reads = float(self.before.tokens * (1 - kept_reads / all_reads)) if all_reads else 0.0
        return (self.progress(count).tokens - dropped_reads) / self.dataset.tokens

    def _load_window_sizes(self) -> list[list[int]]:
        """Returns the cached window sizes. A damaged cache is ignored: a wrong size would skip or repeat sequences."""
        if self.best_fit:
            with contextlib.suppress(MidtrainError, KeyError):
                saved = read_json(self._window_sizes_path)
                if saved["checksum"] == digest(saved["windows"]):
                    return saved["windows"]
        return []

    def _save_window_sizes(self) -> None:
        """Caches the window sizes, so that ranks reach any sequence without packing the windows before it."""
        if sum(map(len, self._window_sizes)) > sum(map(len, self._load_window_sizes())):
            content = {"windows": self._window_sizes, "checksum": digest(self._window_sizes)}
            # Someone who may only read the workdir can still run `plan`.
            with contextlib.suppress(PermissionError):
                write_json(self._window_sizes_path, content)
