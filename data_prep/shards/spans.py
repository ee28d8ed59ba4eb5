"""Sets of token positions, and how often each position has been read. Both take room by the run, not by the token."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from data_prep.shards.indexed_dataset import Ints


@dataclass(frozen=True)
class Spans:
    """Half-open ranges of token positions, in order. No two overlap or touch."""

    starts: Ints
    ends: Ints

    @staticmethod
    def of(starts: ArrayLike = (), ends: ArrayLike = ()) -> "Spans":
        """The union of any ranges."""
        low, high = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        # A union does not depend on which end belongs to which start.
        low, high = np.sort(low[low < high]), np.sort(high[low < high])
        after_gap = np.flatnonzero(low[1:] > high[:-1]) + 1
        return Spans(np.append(low[:1], low[after_gap]), np.append(high[after_gap - 1], high[-1:]))

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.of(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    @property
    def tokens(self) -> int:
        return int((self.ends - self.starts).sum())

    def holds(self, positions: Ints) -> np.ndarray:
        return np.searchsorted(self.starts, positions, side="right") > np.searchsorted(
            self.ends, positions, side="right"
        )

    def rank(self, positions: ArrayLike) -> Ints:
        """How many of its tokens lie before each position."""
        positions = np.asarray(positions, np.int64)
        begun = np.searchsorted(self.starts, positions)
        totals, ends = np.append(0, np.cumsum(self.ends - self.starts)), np.append(0, self.ends)
        return totals[begun] - (ends[begun] - positions).clip(min=0)

    def overlap(self, starts: ArrayLike, ends: ArrayLike) -> Ints:
        """How many of its tokens lie in each range."""
        return self.rank(ends) - self.rank(starts)

    def cut(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """The parts of those ranges that lie in it: for each, the number of its range, its start and its end."""
        first = np.searchsorted(self.ends, starts, side="right")
        counts = np.searchsorted(self.starts, ends) - first
        ranges = np.repeat(np.arange(len(starts)), counts)
        spans = np.arange(len(ranges)) + np.repeat(first - np.cumsum(counts) + counts, counts)
        return ranges, np.maximum(starts[ranges], self.starts[spans]), np.minimum(ends[ranges], self.ends[spans])

    def select(self, ranks: "Spans") -> "Spans":
        """Its tokens with those ranks."""
        rank_ends = np.cumsum(self.ends - self.starts)
        rank_starts = rank_ends - (self.ends - self.starts)
        spans, starts, ends = ranks.cut(rank_starts, rank_ends)
        shift = (self.starts - rank_starts)[spans]
        return Spans.of(starts + shift, ends + shift)


@dataclass(frozen=True)
class ReadCounts:
    """A count for every token position: `counts[n]` holds from `edges[n]` up to the next edge."""

    edges: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    counts: Ints = field(default_factory=lambda: np.zeros(1, np.int64))

    @staticmethod
    def of(spans: Spans, count: int = 1) -> "ReadCounts":
        edges = np.append(0, np.column_stack([spans.starts, spans.ends]).ravel())
        return ReadCounts(edges, np.arange(len(edges)) % 2 * count)

    def at(self, positions: Ints) -> Ints:
        return self.counts[np.searchsorted(self.edges, positions, side="right") - 1]

    def combined(self, other: "ReadCounts", operation: Callable[[Ints, Ints], Ints]) -> "ReadCounts":
        edges = np.union1d(self.edges, other.edges)
        counts = operation(self.at(edges), other.at(edges))
        changes = np.diff(counts, prepend=-1) != 0
        return ReadCounts(edges[changes], counts[changes])

    def __add__(self, other: "ReadCounts") -> "ReadCounts":
        return self.combined(other, np.add)

    def levels(self, within: Spans) -> list[Spans]:
        """The ranks of the tokens of `within`, grouped by their count, from the least read to the most."""
        edges = np.append(within.rank(self.edges), within.tokens)
        starts, ends = edges[:-1], edges[1:]
        found = np.unique(self.counts[starts < ends])
        return [Spans.of(starts[self.counts == count], ends[self.counts == count]) for count in found]
