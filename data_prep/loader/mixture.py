"""How many sequences each source has given at any position of a stage, found without an index.

Sequence k of a source falls due when that source's integrated weight reaches k + 1/2, and sources are merged by due
time. The counts at a position come from a bisection on time.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from data_prep.shards.indexed_dataset import Ints
from recipes.schema.mix import MixPoint

TICKS = 1024
"""Instants to a sequence. Whole ticks keep the bisection exact."""


def by_source(
    points: Sequence[MixPoint], buckets: Mapping[str, list[str]], tokens: Mapping[str, int]
) -> list[MixPoint]:
    """The same mix, with each bucket's share split by its sources' tokens."""
    resolved = []
    for point in points:
        shares: dict[str, float] = {}
        for name, weight in point.weights.items():
            members = buckets.get(name, [name])
            for member in members if weight else ():
                part = tokens[member] / sum(tokens[other] for other in members) if len(members) > 1 else 1
                shares[member] = shares.get(member, 0) + weight * part
        resolved.append(MixPoint(point.at, dict(sorted(shares.items())), point.hold))
    return resolved


@dataclass(frozen=True)
class Ramp:
    """Weights that run straight from `first` at time `start` to `last` at `end`. Time is in sequences."""

    start: float
    end: float
    first: np.ndarray
    last: np.ndarray

    def integral(self, time: float) -> np.ndarray:
        """Outside the ramp, its mean weights go on, so that every position has enough sequences due."""
        length = self.end - self.start
        inside = min(max(time - self.start, 0), length)
        floor, x = np.minimum(self.first, self.last), inside / length
        # As a sum of terms that each only grow, rounding cannot make a sequence fall due twice.
        curve = (self.first - floor) * (1 - (1 - x) * (1 - x)) + (self.last - floor) * (x * x)
        return floor * inside + curve * (length / 2) + (self.first + self.last) / 2 * (time - self.start - inside)

    def after(self, time: float) -> "Ramp":
        x = (time - self.start) / (self.end - self.start)
        return Ramp(time, self.end, self.first + (self.last - self.first) * x, self.last) if x > 0 else self


def ramps(points: Sequence[MixPoint], sources: Sequence[str], total: int) -> list[Ramp]:
    def shares(point: MixPoint) -> np.ndarray:
        return np.array([point.weights.get(name, 0.0) for name in sources])

    padded = [MixPoint(0, points[0].weights), *points, MixPoint(1, points[-1].weights)]
    return [
        Ramp(a.at * total, b.at * total, shares(a), shares(a if a.hold else b))
        for a, b in pairwise(padded)
        if b.at > a.at
    ]


@dataclass(frozen=True)
class Stretch:
    """The positions of one ramp. Each merges on its own, so that no source spills into one where it has no weight."""

    position: int
    ramp: Ramp
    counts: Ints
    owed: np.ndarray
    """How far each source is behind its curve at the start."""

    def _due(self, tick: int) -> Ints:
        due = np.floor(self.owed + self.ramp.integral(tick / TICKS) + 0.5).clip(min=0).astype(np.int64)
        return np.where(self.ramp.first + self.ramp.last > 0, due, 0)

    def counts_at(self, position: int) -> Ints:
        wanted, reach = position - self.position, TICKS
        if not wanted:
            return self.counts
        low = high = position * TICKS
        while self._due(low).sum() >= wanted or self._due(high).sum() < wanted:
            low, high, reach = low - reach, high + reach, 2 * reach
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._due(middle).sum() < wanted else (low, middle)
        before = self._due(low)
        tied = self._due(high) - before
        return self.counts + before + np.clip(wanted - before.sum() - (np.cumsum(tied) - tied), 0, tied)


class Mixture:
    def __init__(self, mixes: Mapping[int, Sequence[MixPoint]], total: int) -> None:
        """`mixes` holds the mix in force from each position on: one from 0, and one for each amendment."""
        self.sources = sorted({name for points in mixes.values() for point in points for name in point.weights})
        self.stretches: list[Stretch] = []
        for start, end in pairwise([*sorted(mixes), total]):
            self._add(ramps(mixes[start], self.sources, total), start, end)

    def _add(self, curve: list[Ramp], start: int, end: int) -> None:
        counts = self._counts(start) if start else np.zeros(len(self.sources), np.int64)
        target = counts.astype(float)
        for ramp in (ramp.after(start) for ramp in curve if ramp.end > start):
            position = round(ramp.start)
            if position < min(round(ramp.end), end):
                counts = self._counts(position) if position else counts
                self.stretches.append(Stretch(position, ramp, counts, target - counts))
            target = target + ramp.integral(ramp.end)

    def _counts(self, position: int) -> Ints:
        index = bisect_right(self.stretches, position, key=lambda stretch: stretch.position) - 1
        return self.stretches[index].counts_at(position)

    def counts(self, position: int) -> dict[str, int]:
        """By source, how many of the stage's first `position` sequences it gave."""
        return dict(zip(self.sources, self._counts(position).tolist(), strict=True))
