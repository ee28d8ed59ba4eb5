"""Sets of token positions, and how often each position has been read. Both are run-length encoded.

A position is a token's offset when documents are laid end to end. A *source position* counts all that a source would
train on by itself, also what benchmarks and other sources remove, so it is the same in every build. A *build position*
counts only one build's training tokens. With `kept`, a build's source positions, `kept.rank` maps the first to the
second, and `kept.select` maps back. So a run can go on from what its parent read of another build.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from data_prep.shards.indexed_dataset import Ints


@dataclass(frozen=True)
class Spans:
    """A set of token positions, as sorted half-open ranges. No two ranges overlap or touch.

    The rank of a position in the set is the number of the set's positions before it, as in a bit vector's rank and
    select. It has nothing to do with a training rank.
    """

    starts: Ints
    ends: Ints

    @staticmethod
    def of(starts: ArrayLike = (), ends: ArrayLike = ()) -> "Spans":
        """Returns the union of ranges that may be empty, unsorted or overlapping."""
        starts = np.asarray(starts, np.int64)
        ends = np.asarray(ends, np.int64)
        is_nonempty = starts < ends
        # A union does not depend on which end belongs to which start.
        starts = np.sort(starts[is_nonempty])
        ends = np.sort(ends[is_nonempty])
        after_gap = np.flatnonzero(starts[1:] > ends[:-1]) + 1
        return Spans(np.append(starts[:1], starts[after_gap]), np.append(ends[after_gap - 1], ends[-1:]))

    @staticmethod
    def union(sets: Sequence["Spans"]) -> "Spans":
        if not sets:
            return Spans.of()
        return Spans.of(
            np.concatenate([spans.starts for spans in sets]), np.concatenate([spans.ends for spans in sets])
        )

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.union([self, other])

    @property
    def tokens(self) -> int:
        """The number of positions in the set."""
        return int((self.ends - self.starts).sum())

    def ranges(self) -> list[tuple[int, int]]:
        """Returns the start and the end of each range."""
        return list(zip(self.starts.tolist(), self.ends.tolist(), strict=True))

    def holds(self, positions: Ints) -> np.ndarray:
        """Returns whether each position is in the set."""
        ranges_begun = np.searchsorted(self.starts, positions, side="right")
        ranges_ended = np.searchsorted(self.ends, positions, side="right")
        return ranges_begun > ranges_ended

    def rank(self, positions: ArrayLike) -> Ints:
        """Returns how many of the set's positions lie before each given position."""
        positions = np.asarray(positions, np.int64)
        ranges_begun = np.searchsorted(self.starts, positions)
        cumulative_tokens = np.append(0, np.cumsum(self.ends - self.starts))
        last_end = np.append(0, self.ends)[ranges_begun]
        return cumulative_tokens[ranges_begun] - (last_end - positions).clip(min=0)

    def overlap(self, starts: ArrayLike, ends: ArrayLike) -> Ints:
        """Returns how many of the set's positions lie in each given range."""
        return self.rank(ends) - self.rank(starts)

    def intersect(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the pieces of the given ranges that lie in the set: each one's index in `starts`, start and end."""
        first_span = np.searchsorted(self.ends, starts, side="right")
        counts = np.searchsorted(self.starts, ends) - first_span
        range_index = np.repeat(np.arange(len(starts)), counts)
        span_index = np.arange(len(range_index)) + np.repeat(first_span - np.cumsum(counts) + counts, counts)
        piece_starts = np.maximum(starts[range_index], self.starts[span_index])
        piece_ends = np.minimum(ends[range_index], self.ends[span_index])
        return range_index, piece_starts, piece_ends

    def select(self, ranks: "Spans") -> "Spans":
        """Returns the set's positions that have the given ranks."""
        rank_ends = np.cumsum(self.ends - self.starts)
        rank_starts = rank_ends - (self.ends - self.starts)
        span_index, starts, ends = ranks.intersect(rank_starts, rank_ends)
        shift = (self.starts - rank_starts)[span_index]
        return Spans.of(starts + shift, ends + shift)


@dataclass(frozen=True)
class ReadCounts:
    """How often a lineage has read each position: `counts[n]` times from `edges[n]` up to the next edge."""

    edges: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    counts: Ints = field(default_factory=lambda: np.zeros(1, np.int64))

    @staticmethod
    def of(spans: Spans, count: int = 1) -> "ReadCounts":
        """Returns `count` for the positions in `spans`, and zero elsewhere."""
        edges = np.append(0, np.column_stack([spans.starts, spans.ends]).ravel())
        is_inside = np.arange(len(edges)) % 2 == 1
        return ReadCounts(edges, np.where(is_inside, count, 0))

    def at(self, positions: Ints) -> Ints:
        return self.counts[np.searchsorted(self.edges, positions, side="right") - 1]

    def combined(self, other: "ReadCounts", operation: Callable[[Ints, Ints], Ints]) -> "ReadCounts":
        """Returns the element-wise `operation` of both counts."""
        edges = np.union1d(self.edges, other.edges)
        counts = operation(self.at(edges), other.at(edges))
        is_change = np.diff(counts, prepend=-1) != 0
        return ReadCounts(edges[is_change], counts[is_change])

    def __add__(self, other: "ReadCounts") -> "ReadCounts":
        return self.combined(other, np.add)

    def selected(self, kept: Spans) -> "ReadCounts":
        """Returns counts by a build's positions as counts by source position. `kept` is the build's."""
        ends = np.append(self.edges[1:], kept.tokens)
        by_count = {count: self.counts == count for count in np.unique(self.counts).tolist() if count}
        spans = {count: kept.select(Spans.of(self.edges[rows], ends[rows])) for count, rows in by_count.items()}
        return sum((ReadCounts.of(each, count) for count, each in spans.items()), ReadCounts())

    def levels(self, within: Spans) -> list[Spans]:
        """Returns a build's tokens grouped by how often they were read, from the least read to the most.

        `within` is the build's source positions, and the groups are of build positions. The sampler reads each group
        but the last as a partial epoch.
        """
        edges = np.append(within.rank(self.edges), within.tokens)
        starts = edges[:-1]
        ends = edges[1:]
        distinct_counts = np.unique(self.counts[starts < ends])
        return [Spans.of(starts[self.counts == count], ends[self.counts == count]) for count in distinct_counts]
