"""Blending sources: how many sequences each has given at any point of a stage, found without a blend index.

Time is measured in sequences. Sequence k of a source falls due when that source's integrated weight reaches k + 1/2,
and the sources are merged by due time. The counts at a position come from a bisection on time.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from data_prep.shards.indexed_dataset import Ints
from recipes.schema.mix import MixPoint

TICKS = 1024
"""The number of ticks in the time of one sequence. The bisection is on whole ticks, which keeps it exact."""


def by_source(
    points: Sequence[MixPoint], buckets: Mapping[str, list[str]], tokens: Mapping[str, int]
) -> list[MixPoint]:
    """Returns the same mix, with each bucket's weight split among its sources in proportion to their `tokens`."""
    resolved = []
    for point in points:
        weights: dict[str, float] = {}
        for name, weight in point.weights.items():
            if not weight:
                continue
            members = buckets.get(name, [name])
            for member in members:
                fraction = tokens[member] / sum(tokens[other] for other in members) if len(members) > 1 else 1
                weights[member] = weights.get(member, 0) + weight * fraction
        resolved.append(MixPoint(point.at, dict(sorted(weights.items())), point.hold))
    return resolved


@dataclass(frozen=True)
class Ramp:
    """Weights [sources] that change linearly from `first` at time `start` to `last` at time `end`."""

    start: float
    end: float
    first: np.ndarray
    last: np.ndarray

    def integral(self, time: float) -> np.ndarray:
        """Returns each source's weight [sources], integrated from `start` to `time`.

        Outside the ramp its mean weights go on, so that every position has enough sequences due.
        """
        length = self.end - self.start
        inside = min(max(time - self.start, 0), length)
        floor = np.minimum(self.first, self.last)
        x = inside / length
        # Each term only grows with time, so rounding cannot make a sequence fall due twice.
        curve = (self.first - floor) * (1 - (1 - x) * (1 - x)) + (self.last - floor) * (x * x)
        return floor * inside + curve * (length / 2) + (self.first + self.last) / 2 * (time - self.start - inside)

    def after(self, time: float) -> "Ramp":
        """Returns what is left of the ramp from `time` on."""
        x = (time - self.start) / (self.end - self.start)
        if x <= 0:
            return self
        return Ramp(time, self.end, self.first + (self.last - self.first) * x, self.last)


def ramps(points: Sequence[MixPoint], sources: Sequence[str], total: int) -> list[Ramp]:
    """Returns a mix as consecutive ramps that cover the time from 0 to `total`."""

    def weights(point: MixPoint) -> np.ndarray:
        return np.array([point.weights.get(source, 0.0) for source in sources])

    padded = [MixPoint(0, points[0].weights), *points, MixPoint(1, points[-1].weights)]
    return [
        Ramp(left.at * total, right.at * total, weights(left), weights(left if left.hold else right))
        for left, right in pairwise(padded)
        if right.at > left.at
    ]


@dataclass(frozen=True)
class RampSchedule:
    """The order of the sequences under one ramp.

    Each ramp is merged on its own, so that no source spills into a ramp in which it has no weight.
    """

    position: int
    """The number of sequences before the ramp."""
    ramp: Ramp
    counts: Ints
    """How many of those each source gave, [sources]."""
    deficit: np.ndarray
    """How many sequences each source is behind its integrated weight when the ramp starts, [sources]."""

    def _due(self, tick: int) -> Ints:
        """Returns how many of this ramp's sequences have fallen due by `tick`, [sources]."""
        due = np.floor(self.deficit + self.ramp.integral(tick / TICKS) + 0.5).clip(min=0).astype(np.int64)
        return np.where(self.ramp.first + self.ramp.last > 0, due, 0)

    def counts_at(self, position: int) -> Ints:
        """Returns how many of the stage's first `position` sequences each source gave, [sources]."""
        wanted = position - self.position
        if not wanted:
            return self.counts
        low = high = position * TICKS
        widening = TICKS
        while self._due(low).sum() >= wanted or self._due(high).sum() < wanted:
            low -= widening
            high += widening
            widening *= 2
        while high - low > 1:
            middle = (low + high) // 2
            if self._due(middle).sum() < wanted:
                low = middle
            else:
                high = middle
        # Sequences that fall due in the same tick are taken in the order of the sources.
        before = self._due(low)
        tied = self._due(high) - before
        return self.counts + before + np.clip(wanted - before.sum() - (np.cumsum(tied) - tied), 0, tied)


class Mixture:
    """The blend of a stage of `total` sequences. `mixes` maps a position to the mix that is in force from there on.

    It has the recipe's first mix at position 0, and one more for each `--amend` that changed it. If the stage had
    another length when a mix was stated, `stated_totals` has that length under the mix's position.
    """

    def __init__(
        self, mixes: Mapping[int, Sequence[MixPoint]], total: int, stated_totals: Mapping[int, int] | None = None
    ) -> None:
        self.sources = sorted({name for points in mixes.values() for point in points for name in point.weights})
        self._schedules: list[RampSchedule] = []
        for start, end in pairwise([*sorted(mixes), total]):
            stated_total = (stated_totals or {}).get(start, total)
            self._add_schedules(ramps(mixes[start], self.sources, stated_total), start, end)

    @staticmethod
    def of_steps(
        mixes: Mapping[int, Sequence[MixPoint]], steps: int, stated_steps: Mapping[int, int], batch_size: int
    ) -> "Mixture":
        """Returns the blend whose positions and lengths are given in steps of `batch_size` sequences."""
        stated_totals = {start * batch_size: length * batch_size for start, length in stated_steps.items()}
        return Mixture({start * batch_size: mix for start, mix in mixes.items()}, steps * batch_size, stated_totals)

    def _add_schedules(self, curve: list[Ramp], start: int, end: int) -> None:
        target = self._counts(start).astype(float)
        for ramp in (ramp.after(start) for ramp in curve if ramp.end > start):
            position = round(ramp.start)
            if position < min(round(ramp.end), end):
                counts = self._counts(position)
                self._schedules.append(RampSchedule(position, ramp, counts, target - counts))
            target = target + ramp.integral(ramp.end)

    def _counts(self, position: int) -> Ints:
        if not position:
            return np.zeros(len(self.sources), np.int64)
        index = bisect_right(self._schedules, position, key=lambda schedule: schedule.position) - 1
        return self._schedules[index].counts_at(position)

    def counts(self, position: int) -> dict[str, int]:
        """Returns how many of the stage's first `position` sequences each source gave."""
        return dict(zip(self.sources, self._counts(position).tolist(), strict=True))
