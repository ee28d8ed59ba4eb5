"""A stage's way through one source, epoch after epoch, and what it leaves unread for later stages."""

import contextlib
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import xxhash

from data_prep.loader.epoch import DocumentSpan, Epoch
from data_prep.loader.released_order import BlockProgress
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.spans import ReadCounts, Spans
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json, write_json

EPOCHS_HELD = 2


@dataclass(frozen=True)
class SamplerState:
    """What a lineage has read of a source."""

    tokens: int = 0
    counts: ReadCounts = field(default_factory=ReadCounts)
    """By position in the source as it was before anything was taken out, so that they hold for every build of it."""
    blocks: BlockProgress | None = None
    """Only along stages that the first release started."""

    @staticmethod
    def merged(lineages: list["SamplerState"]) -> "SamplerState":
        """For a soup: it has seen what any ingredient saw, but no more often than one of them did."""
        counts = reduce(lambda a, b: a.combined(b, np.maximum), (one.counts for one in lineages))
        blocks = [one.blocks for one in lineages if one.blocks]
        return SamplerState(
            max(one.tokens for one in lineages), counts, BlockProgress.merged(blocks) if blocks else None
        )


class SourceSampler:
    """It first reads the tokens that its lineage has read least, and then whole epochs."""

    def __init__(
        self,
        corpus: TokenizedDataset,
        seq_len: int,
        packing: str,
        seed: int,
        before: SamplerState | None,
        released_order: bool = False,
    ) -> None:
        self.corpus, self.seq_len, self.best_fit = corpus, seq_len, packing == "best_fit"
        self.before = before or SamplerState()
        self.block_epochs: np.ndarray | None = None
        self.remainders: list[Spans] = []
        """The tokens of each of the first epochs, which finish those that the lineage began."""
        if released_order:
            blocks, originals = self.before.blocks, corpus.block_originals
            self.block_epochs = blocks.over(originals).epochs if blocks else np.zeros(len(originals) - 1)
        elif before:
            self.remainders = before.counts.levels(corpus.kept)[:-1]
        # Nothing names the stage or its mix, so that the arms of an experiment read a source in the same order.
        self.key = [corpus.manifest.content_hash, seed, self.before.tokens]
        self.cache = corpus.folder / "packed" / f"{digest([self.key, seq_len, self._history()])}.json"
        self.window_counts = self._recall_packing()
        self.held: dict[int, Epoch] = {}
        self.epoch_sizes: list[int] = []

    def _history(self) -> str:
        """A digest of all that the order takes from the lineage."""
        state = xxhash.xxh3_64(b"" if self.block_epochs is None else self.block_epochs.tobytes())
        for spans in self.remainders:
            state.update(spans.starts.tobytes() + spans.ends.tobytes())
        return state.hexdigest()

    def _epoch(self, number: int) -> Epoch:
        if number not in self.held:
            epoch = Epoch(
                self.corpus,
                self.seq_len,
                self.best_fit,
                [*self.key, number],
                self.remainders[number] if number < len(self.remainders) else None,
                self.block_epochs if number == 0 else None,
            )
            if number < len(self.window_counts):
                epoch.recall(self.window_counts[number])
            self.held = {**dict(list(self.held.items())[1 - EPOCHS_HELD :]), number: epoch}
        return self.held[number]

    def _locate(self, index: int) -> tuple[int, int]:
        """The epoch that holds sequence `index`, and its number there."""
        return self._locate_packed(index) if self.best_fit else self._locate_concatenated(index)

    def _locate_concatenated(self, index: int) -> tuple[int, int]:
        while len(self.epoch_sizes) < len(self.remainders):
            self.epoch_sizes.append(-(-self.remainders[len(self.epoch_sizes)].tokens // self.seq_len))
        for number, size in enumerate(self.epoch_sizes):
            if index < size:
                return number, index
            index -= size
        whole_epochs, index = divmod(index, -(-self.corpus.tokens // self.seq_len))
        return len(self.remainders) + whole_epochs, index

    def _locate_packed(self, index: int) -> tuple[int, int]:
        number = 0
        while True:
            if number == len(self.epoch_sizes):
                epoch = self._epoch(number)
                reached = epoch.reach(index + 1)
                self.window_counts[number : number + 1] = [np.diff(epoch.starts).tolist()]
                if reached > index:
                    return number, index
                self.epoch_sizes.append(reached)
            if index < self.epoch_sizes[number]:
                return number, index
            index, number = index - self.epoch_sizes[number], number + 1

    def sequence(self, index: int) -> list[DocumentSpan]:
        epoch, number = self._locate(index)
        return self._epoch(epoch).sequence(number)

    def _read(self, count: int) -> list[tuple[Spans, int]]:
        """The tokens in the first `count` sequences, as sets with how often each was read."""
        if not count:
            return []
        epoch, number = self._locate(count - 1)
        read = [(spans, 1) for spans in (*self.remainders[:epoch], self._epoch(epoch).spans_read(number + 1))]
        if (whole_epochs := epoch - len(self.remainders)) > 0:
            read.append((Spans.of([0], [self.corpus.tokens]), whole_epochs))
        self._remember_packing()
        return read

    def spans_read(self, count: int) -> Spans:
        """The tokens in this stage's first `count` sequences."""
        return reduce(Spans.__or__, (spans for spans, _ in self._read(count)), Spans.of())

    def progress(self, count: int) -> SamplerState:
        """The lineage's reading after this stage's first `count` sequences."""
        read, corpus = self._read(count), self.corpus
        counts = sum((ReadCounts.of(corpus.kept.select(spans), times) for spans, times in read), self.before.counts)
        tokens = self.before.tokens + sum(spans.tokens * times for spans, times in read)
        if self.block_epochs is None:
            return SamplerState(tokens, counts)
        by_block = sum(np.diff(spans.rank(corpus.block_edges)) * times for spans, times in read)
        epochs = (self.block_epochs + by_block / corpus.block_tokens).round(9)
        return SamplerState(tokens, counts, BlockProgress(epochs, corpus.block_originals))

    def _recall_packing(self) -> list[list[int]]:
        """By epoch, the sequences in each window. A wrong count would skip or repeat some, so damage is passed over."""
        with contextlib.suppress(MidtrainError, KeyError):
            if self.best_fit and (saved := read_json(self.cache))["checksum"] == digest(saved["windows"]):
                return saved["windows"]
        return []

    def _remember_packing(self) -> None:
        """So that ranks and later commands go straight to any sequence, without packing the windows before it."""
        if sum(map(len, self.window_counts)) > sum(map(len, self._recall_packing())):
            # Someone who may only read the run can still plan it.
            with contextlib.suppress(PermissionError):
                write_json(self.cache, {"windows": self.window_counts, "checksum": digest(self.window_counts)})
