"""Spikes of the training loss, and `spikes.jsonl`, which lists their steps and the skipped ones.

Each source's loss is compared with that source's own trend, so a mix that moves or is amended makes no spike.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypedDict

from megatron_ext.checkpoint.stage_folder import SPIKES, MetricsRow, last_metrics, rows_from_end

TREND_STEPS = 16
"""A trend is a moving average over about this many of the steps that read the source."""
NOISE_STEPS = 64
LEAST_STEPS = 8
"""A source has no trend until so many steps have read it."""
NOISE_MULTIPLE = 5.0
"""A spike is this many times the mean change from step to step. Under Gaussian noise that is 5.6 deviations."""
LEAST_EXCESS = 0.1
"""In nats. With large batches the noise is so low that harmless bumps would count."""
LONGEST_SPIKE = 200
"""After this many steps, the higher loss counts as the new trend."""
MEMORY_STEPS = 1000
"""So many steps bring a new `SpikeFinder` to the state of one that has seen them all."""


class OddStep(TypedDict):
    """One line of `spikes.jsonl`: a step that is part of a spike, or whose update was skipped."""

    step: int
    loss: float
    excess: float | None
    """How far the loss is above its trend, in nats. None if the step is no part of a spike."""
    skipped: bool


@dataclass(frozen=True)
class Spike:
    """Consecutive steps whose loss is above its trend. `loss` and `excess` are those of the peak."""

    first_step: int
    last_step: int
    peak_step: int
    loss: float
    excess: float
    has_ended: bool = True

    @property
    def trend(self) -> float:
        return self.loss - self.excess


class SpikeLog(NamedTuple):
    spikes: list[Spike]
    skipped_steps: list[int]


def sequences_in_step(row: MetricsRow, before: Mapping[str, int]) -> dict[str, int]:
    """Returns how many sequences each source with a loss gave in a step. `before` is the last step's `sequences`."""
    return {source: max(row["sequences"].get(source, 0) - before.get(source, 0), 1) for source in row["loss_by_source"]}


@dataclass
class Trend:
    """One source's recent loss, over the steps that were no part of a spike."""

    level: float
    last_loss: float
    noise: float = 0.0
    """The mean change from one step to the next. Unlike a variance, it does not grow with a steady rise."""
    steps: int = 1

    def add(self, loss: float) -> None:
        self.noise += (abs(loss - self.last_loss) - self.noise) / min(self.steps, NOISE_STEPS)
        self.steps += 1
        self.level += (loss - self.level) / min(self.steps, TREND_STEPS)
        self.last_loss = loss


class SpikeFinder:
    """Follows a stage's metrics, one step after another."""

    def __init__(self) -> None:
        self.trends: dict[str, Trend] = {}
        self.sequences: dict[str, int] = {}
        self.steps_in_spike = 0

    def add(self, row: MetricsRow) -> OddStep | None:
        """Takes the next step's row, and returns its line for `spikes.jsonl`, if it has one."""
        excess, noise = self._excess_and_noise(row)
        self.sequences = row["sequences"]
        # A spike lasts until the loss is half way back to where it would have begun one.
        threshold = max(NOISE_MULTIPLE * noise, LEAST_EXCESS) / (2 if self.steps_in_spike else 1)
        is_spike = excess > threshold
        self.steps_in_spike = self.steps_in_spike + 1 if is_spike else 0
        if self.steps_in_spike == LONGEST_SPIKE:
            self.trends = {}
        if not is_spike:
            for source, loss in row["loss_by_source"].items():
                if trend := self.trends.get(source):
                    trend.add(loss)
                else:
                    self.trends[source] = Trend(loss, loss)
        if not (is_spike or row["skipped"]):
            return None
        return OddStep(step=row["step"], loss=row["loss"], excess=excess if is_spike else None, skipped=row["skipped"])

    def _excess_and_noise(self, row: MetricsRow) -> tuple[float, float]:
        """Returns both as means over the step's sequences. A source without a trend adds nothing to either."""
        sequences = sequences_in_step(row, self.sequences)
        total = sum(sequences.values())
        excess = noise = 0.0
        for source, loss in row["loss_by_source"].items():
            if (trend := self.trends.get(source)) and trend.steps >= LEAST_STEPS:
                share = sequences[source] / total
                excess += share * (loss - trend.level)
                noise += share * trend.noise
        return excess, noise


def joined(odd_steps: Iterable[OddStep], newest_step: int) -> list[Spike]:
    """Returns the spikes that these steps make up, in a stage that has come as far as `newest_step`."""
    spikes: list[Spike] = []
    for odd_step in odd_steps:
        step, excess = odd_step["step"], odd_step["excess"]
        if excess is None:
            continue
        spike = Spike(step, step, step, odd_step["loss"], excess)
        if spikes and spikes[-1].last_step == step - 1:
            before = spikes.pop()
            spike = replace(spike if excess > before.excess else before, first_step=before.first_step, last_step=step)
        spikes.append(replace(spike, has_ended=step < newest_step))
    return spikes


def find_spikes(rows: Iterable[MetricsRow]) -> list[Spike]:
    """Returns the spikes in consecutive rows of `metrics.jsonl`."""
    finder = SpikeFinder()
    odd_steps = []
    newest_step = 0
    for row in rows:
        newest_step = row["step"]
        if odd_step := finder.add(row):
            odd_steps.append(odd_step)
    return joined(odd_steps, newest_step)


def read_spikes(stage: Path) -> SpikeLog | None:
    """Returns a whole stage's spikes and skipped steps. None without a `spikes.jsonl`, as in the first release."""
    if not (stage / SPIKES).is_file():
        return None
    newest_step = newest["step"] if (newest := last_metrics(stage)) else 0
    logged: list[OddStep] = [row for _, row in rows_from_end(stage / SPIKES)][::-1]
    # After a rewind, later lines stay until the stage goes on.
    odd_steps = [odd_step for odd_step in logged if odd_step["step"] <= newest_step]
    return SpikeLog(joined(odd_steps, newest_step), [odd_step["step"] for odd_step in odd_steps if odd_step["skipped"]])
