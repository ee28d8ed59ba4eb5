"""A loss that stays far above its trend: how it is found, and `diverged.json`, the record of the stop that it caused.

The trend is where each source's loss stood in an earlier stretch of the stage, its **reference**. Several stretches
are tried, so that a slow rise is found too. The verdict is a function of `metrics.jsonl`, so a resume changes nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from megatron_ext.checkpoint.stage_folder import MetricsRow, saved_steps
from megatron_ext.curves.spikes import sequences_in_step
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import read_json, write_json
from recipes.schema.training import Divergence

DIVERGED = "diverged.json"
REFERENCE_STEPS = 50
LOOK_BACK_STEPS = 1000
"""How far before the steps in question a reference may lie."""
LEAST_SEQUENCES = 32
"""A source's loss over fewer sequences is too noisy to be a reference."""
SHARE_OF_STEPS = 0.9
"""The loss stays high if it is so in this share of the steps. With small batches a few dip by chance."""
WARMUP_ALLOWANCE = 4
"""A higher learning rate raises the loss by itself. The limit is this many times as high above a lower rate's loss."""
HIGHER_LR = 1.5
"""From this ratio on, one learning rate counts as higher than another."""


@dataclass(frozen=True)
class Rise:
    """A rise of the loss that lasts up to the newest step."""

    first_step: int
    excess: float
    """How far the last steps' median loss is above the reference, in nats."""


class LossTable:
    """Consecutive rows of `metrics.jsonl` as arrays, with a row for each step and a column for each source."""

    def __init__(self, rows: Sequence[MetricsRow]) -> None:
        before = [{}, *(row["sequences"] for row in rows[:-1])]
        pairs = list(zip(rows, before, strict=True))
        if rows and rows[0]["step"] > 1:
            # A row counts the sequences read so far, so it takes the row before it to tell its own.
            del pairs[0]
        sources = sorted({source for row in rows for source in row["loss_by_source"]})
        shape = (len(pairs), len(sources))
        counts = [sequences_in_step(*pair) for pair in pairs]
        losses = [row["loss_by_source"] for row, _ in pairs]
        self.steps = [row["step"] for row, _ in pairs]
        self.lr = np.array([row["lr"] for row, _ in pairs])
        self.sequences = np.reshape([[step.get(source, 0) for source in sources] for step in counts], shape)
        self.losses = np.reshape([[step.get(source, np.nan) for source in sources] for step in losses], shape)
        self.shares = self.sequences / self.sequences.sum(1, keepdims=True).clip(min=1)

    def references(self, end: int) -> Iterator[slice]:
        """Yields stretches of the rows before `end`. Short ones at the stage's start find a rise in its first steps."""
        for stop, start in pairwise([*range(end, 0, -REFERENCE_STEPS), 0]):
            yield slice(start, stop)
        if self.steps[0] == 1:
            yield from (slice(0, stop) for stop in (1, 2, 4, 8, 16, 32) if stop < end)

    def excess_over(self, reference: slice) -> np.ndarray:
        """Returns each step's loss above the reference, as a mean over its sequences, from the reference's start on.

        A source that cannot be compared adds nothing. That is one which the reference hardly read, or whose share has
        halved since: the model forgets it, and its loss rises with no fault.
        """
        later_starts = range(reference.stop, len(self.steps), REFERENCE_STEPS)
        last_start = max(len(self.steps) - REFERENCE_STEPS, reference.stop)
        later_shares = [self.shares[min(start, last_start) :][:REFERENCE_STEPS].mean(0) for start in later_starts]
        is_comparable = self.sequences[reference].sum(0) >= LEAST_SEQUENCES
        is_comparable &= np.min(later_shares, axis=0) >= self.shares[reference].mean(0) / 2
        levels = np.ma.median(np.ma.masked_invalid(self.losses[reference, is_comparable]), axis=0)
        since = slice(reference.start, None)
        return np.nansum(self.shares[since, is_comparable] * (self.losses[since, is_comparable] - levels.data), axis=1)

    def limit_over(self, reference: slice, rise: float) -> float:
        """Returns how far above the reference the loss is far above it."""
        has_warmed_up = self.lr[reference.start :].max() > HIGHER_LR * np.median(self.lr[reference])
        return rise * WARMUP_ALLOWANCE if has_warmed_up else rise

    def start_of_rise(self, excess: np.ndarray, limit: float) -> int | None:
        """Returns the step since which most steps are above half the limit, by the widest margin, if there is one."""
        margins = np.cumsum(np.where(excess > limit / 2, 1, -1)[::-1])
        return self.steps[-1 - int(margins.argmax())] if margins.max() > 0 else None


def find_divergence(rows: Sequence[MetricsRow], config: Divergence) -> Rise | None:
    """Returns the rise if the last `config.steps` of these consecutive rows are far above the trend."""
    table = LossTable(rows)
    if len(table.steps) <= config.steps:
        return None
    rises = []
    for reference in table.references(len(table.steps) - config.steps):
        excess = table.excess_over(reference)
        limit = table.limit_over(reference, config.rise)
        recent = excess[-config.steps :]
        if np.mean(recent > limit) >= SHARE_OF_STEPS and (first_step := table.start_of_rise(excess, limit)):
            rises.append(Rise(first_step, float(np.median(recent))))
    return min(rises, key=lambda rise: (rise.first_step, -rise.excess), default=None)


def possible_rises(rows: Sequence[MetricsRow], config: Divergence) -> set[int]:
    """Returns the steps since which the loss has been raised, however briefly. A divergence may begin at any."""
    table = LossTable(rows)
    if len(table.steps) < 2:
        return set()
    starts = (
        table.start_of_rise(table.excess_over(reference), table.limit_over(reference, config.rise))
        for reference in table.references(len(table.steps) - 1)
    )
    return set(filter(None, starts))


def last_good_step(first_step: int, saved: Sequence[int]) -> int | None:
    """Returns the newest checkpoint from before a spike. A step's loss may show the harm of the update before it."""
    return max((step for step in saved if step < first_step - 1), default=None)


def rewind_command(name: str, first_step: int, last_step: int, saved: Sequence[int]) -> str:
    """Returns the command that goes back to before a spike at these steps, and leaves out its batches."""
    step = last_good_step(first_step, saved) or 0
    return f"midtrain rewind RECIPE {name} --step {step} --skip-steps {max(first_step - 1, 1)}-{last_step}"


@dataclass(frozen=True)
class DivergenceRecord:
    """The content of `diverged.json`. The field names are the file's keys."""

    step: int
    """The step that was saved last, before the stop."""
    first_step: int
    excess: float
    last_good_step: int | None
    """The newest checkpoint from before the rise, if there is one. It is never pruned."""
    settings: str
    """A digest of the settings under which the stage diverged. It goes on only under others."""
    message: str


def describe_divergence(name: str, step: int, rise: Rise, saved: Sequence[int], settings: str) -> DivergenceRecord:
    """Returns the record of a stage that stops at `step`. `saved` are the steps of its earlier checkpoints."""
    good_step = last_good_step(rise.first_step, saved)
    kept = f"step {good_step}, from before the rise, is kept" if good_step else "none is from before the rise"
    message = (
        f"'{name}' has diverged: its loss has been above its trend since step {rise.first_step}, lately by "
        f"{rise.excess:.2f} nats. It stopped with a checkpoint of step {step}, and {kept}.\n"
        f"  To see the batch:  midtrain explain RECIPE {name} --step {rise.first_step}\n"
        f"  To go back:        {rewind_command(name, rise.first_step, rise.first_step, saved)}\n"
        "After going back, `--amend` can also lower the learning rate. To go on regardless, run or submit with "
        "`--set train.divergence=false`."
    )
    return DivergenceRecord(step, rise.first_step, rise.excess, good_step, settings, message)


def write_divergence(stage: Path, record: DivergenceRecord) -> None:
    write_json(stage / DIVERGED, asdict(record))


def last_divergence(stage: Path) -> DivergenceRecord | None:
    """Returns the record of the stage's last divergence, even if the stage has gone on since."""
    with suppress_unless_passing(MidtrainError):
        return DivergenceRecord(**read_json(stage / DIVERGED))
    return None


def read_divergence(stage: Path) -> DivergenceRecord | None:
    """Returns the record if the stage stands where it diverged, and was neither rewound nor made to go on."""
    record = last_divergence(stage)
    return record if record and record.step == max(saved_steps(stage), default=0) else None
