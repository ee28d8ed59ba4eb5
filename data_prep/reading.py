"""A stage's way through one source, epoch after epoch, and what it leaves unread for later stages."""

import contextlib
from dataclasses import dataclass

import numpy as np
import xxhash

from data_prep.corpus import Corpus
from data_prep.epoch import Epoch, Piece
from recipes.storage import digest, read_json, write_json

EPOCHS_HELD = 2


@dataclass(frozen=True)
class Progress:
    """What a lineage has read of a source."""

    tokens: int
    epochs: np.ndarray
    """By block, how often it has been read."""
    originals: np.ndarray
    """Where each of those blocks starts in the source, and where the last ends."""

    def over(self, originals: np.ndarray) -> "Progress":
        """For another build of the source, with other documents taken out. A block counts as its most read part."""
        if np.array_equal(originals, self.originals):
            return self
        edges = np.union1d(self.originals, originals)[:-1]
        old, new = (np.searchsorted(own[1:-1], edges, side="right") for own in (self.originals, originals))
        epochs = np.zeros(len(originals) - 1)
        np.maximum.at(epochs, new, self.epochs[old])
        return Progress(self.tokens, epochs, originals)

    @staticmethod
    def merged(lineages: list["Progress"]) -> "Progress":
        """For a soup: it has seen what any ingredient saw, but no more often than one of them did."""
        originals = lineages[0].originals
        epochs = np.max([one.over(originals).epochs for one in lineages], axis=0)
        return Progress(max(one.tokens for one in lineages), epochs, originals)


class Reading:
    def __init__(self, corpus: Corpus, seq_len: int, packing: str, seed: int, before: Progress | None) -> None:
        self.corpus, self.seq_len, self.best_fit = corpus, seq_len, packing == "best_fit"
        originals = corpus.block_originals
        self.before = before.over(originals) if before else Progress(0, np.zeros(len(originals) - 1), originals)
        # Nothing names the stage or its mix, so that the arms of an experiment read a source in the same order.
        self.key = [corpus.manifest["content_hash"], seed, self.before.tokens]
        history = xxhash.xxh3_64_hexdigest(self.before.epochs.tobytes())
        self.cache = corpus.folder / "packed" / f"{digest([self.key, seq_len, history])}.json"
        self.window_counts: list[list[int]] = []
        if self.best_fit and self.cache.is_file():
            self.window_counts = read_json(self.cache)["windows"]
        self.held: dict[int, Epoch] = {}
        self.epoch_sizes: list[int] = []

    def _epoch(self, number: int) -> Epoch:
        if number not in self.held:
            epoch = Epoch(
                self.corpus, self.seq_len, self.best_fit, self.before.epochs * (number == 0), [*self.key, number]
            )
            if number < len(self.window_counts):
                epoch.recall(self.window_counts[number])
            self.held = {**dict(list(self.held.items())[1 - EPOCHS_HELD :]), number: epoch}
        return self.held[number]

    def _locate(self, index: int) -> tuple[int, int]:
        """The epoch that holds sequence `index`, and its number there."""
        if not self.best_fit:
            return divmod(index, -(-self.corpus.tokens // self.seq_len))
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

    def sequence(self, index: int) -> list[Piece]:
        epoch, number = self._locate(index)
        return self._epoch(epoch).sequence(number)

    def progress(self, count: int) -> Progress:
        """The lineage's reading after this stage's first `count` sequences."""
        if not count:
            return self.before
        epoch, number = self._locate(count - 1)
        read = epoch * self.corpus.block_tokens + self._epoch(epoch).tokens_read(number + 1)
        self._remember_packing()
        epochs = self.before.epochs + read / self.corpus.block_tokens
        return Progress(self.before.tokens + int(read.sum()), epochs.round(9), self.before.originals)

    def _remember_packing(self) -> None:
        """So that ranks and later commands go straight to any sequence, without packing the windows before it."""
        known = read_json(self.cache)["windows"] if self.best_fit and self.cache.is_file() else []
        if sum(map(len, self.window_counts)) > sum(map(len, known)):
            # Someone who may only read the run can still plan it.
            with contextlib.suppress(PermissionError):
                write_json(self.cache, {"windows": self.window_counts})
