"""How a training run is doing, from the files in its folder. `status` shows it, and prints it as JSON."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from megatron_ext.checkpoint.stage_folder import METRICS, MetricsRow, recent_metrics
from megatron_ext.curves.eval_rows import Curve, eval_curves, read_eval_rows
from megatron_ext.curves.spikes import Spike, find_spikes, read_spikes
from recipes.expand.runs import TrainRun

HELD_OUT = "held-out "
"""What the name of a source's held-out loss begins with."""
RECENT_STEPS = 20
"""The speed is the median of this many steps."""
TREND_STEPS = 100
"""The trend compares the median loss of this many steps with that of as many before them."""
STEPS_SEARCHED = 1000
"""How far back the spikes of a run without a `spikes.jsonl` are looked for. Its metrics may have gigabytes."""
QUIET_SECONDS = 600
QUIET_STEPS = 20
"""A running job has gone quiet once both this time and the time of this many steps have passed without a step."""


class Trend(TypedDict):
    """How much the median loss of the last `steps` differs from that of as many before them."""

    change: float
    steps: int


class Progress(TypedDict):
    """Where a run stands that has logged a step."""

    step: int
    loss: float
    trend: Trend | None
    tokens_per_second: float
    mfu: float | None
    seconds_left: int
    logged_at: float
    """When the newest step was logged, in seconds since the epoch."""


class OddSteps(TypedDict):
    """A run's spikes, and the steps whose update was skipped."""

    spikes: list[Spike]
    skipped_steps: list[int]
    searched_from: int
    """The first step that was looked at. It is 1, unless the run has no `spikes.jsonl`."""


class NewestScore(TypedDict):
    """The newest value of a score along the way, and its changes. Those are None while there is only one value."""

    name: str
    step: int
    value: float
    since_previous: float | None
    first_step: int
    since_first: float | None


def loss_trend(rows: Sequence[MetricsRow]) -> Trend | None:
    if (steps := len(rows) // 2) < 2:
        return None
    losses = [row["loss"] for row in rows]
    return Trend(
        change=statistics.median(losses[-steps:]) - statistics.median(losses[-2 * steps : -steps]), steps=steps
    )


def read_progress(folder: Path, last_step: int, with_trend: bool) -> Progress | None:
    if not (rows := recent_metrics(folder, 2 * TREND_STEPS if with_trend else RECENT_STEPS)):
        return None
    step = rows[-1]["step"]
    recent = rows[-RECENT_STEPS:]
    speed = statistics.median(row["tokens_per_second"] for row in recent)
    utilizations = [row["mfu"] for row in recent if "mfu" in row]
    return Progress(
        step=step,
        loss=rows[-1]["loss"],
        trend=loss_trend(rows) if with_trend else None,
        tokens_per_second=speed,
        mfu=statistics.median(utilizations) if utilizations else None,
        seconds_left=round(max(last_step - step, 0) * rows[-1]["tokens"] / step / speed),
        logged_at=(folder / METRICS).stat().st_mtime,
    )


def has_gone_quiet(run: TrainRun, progress: Progress | None, running_since: float) -> bool:
    """Whether a run that a process has been training since that time should have logged another step by now."""
    if not progress:
        is_searching = run.settings.rope is not None and run.settings.rope.needs_search
        return not is_searching and time.time() - running_since > QUIET_SECONDS
    step_seconds = run.settings.batch_tokens / progress["tokens_per_second"]
    silence = time.time() - max(progress["logged_at"], running_since)
    return progress["step"] < run.last_step and silence > max(QUIET_SECONDS, QUIET_STEPS * step_seconds)


def read_odd_steps(folder: Path) -> OddSteps:
    if log := read_spikes(folder):
        return OddSteps(spikes=log.spikes, skipped_steps=log.skipped_steps, searched_from=1)
    rows = recent_metrics(folder, STEPS_SEARCHED)
    skipped_steps = [row["step"] for row in rows if row["skipped"]]
    return OddSteps(spikes=find_spikes(rows), skipped_steps=skipped_steps, searched_from=rows[0]["step"] if rows else 1)


def shown_curves(folder: Path) -> list[Curve]:
    """The scores along the way, the capabilities first, but for those that only restate a capability's loss."""
    curves = eval_curves(read_eval_rows(folder))
    paths = {curve.path for curve in curves}

    def restates_loss(path: str) -> bool:
        capability, by_set, _ = path.partition("/loss_by_set/")
        is_only_set = bool(by_set) and sum(other.startswith(capability + by_set) for other in paths) == 1
        return is_only_set or (path.startswith("capabilities/") and path.split("/")[2:] == ["bits_per_byte"])

    shown = [curve for curve in curves if not restates_loss(curve.path)]
    return sorted(shown, key=lambda curve: curve.path.startswith("heldout_loss/"))


def score_name(path: str) -> str:
    """A score's path in words, such as `math loss`, `math gsm8k` or `held-out web`."""
    section, _, rest = path.partition("/")
    if section == "heldout_loss":
        return HELD_OUT + rest
    capability, kind, *label = rest.split("/", 2)
    if kind == "loss_by_set":
        return f"{capability} loss on {label[0]}"
    return f"{capability} {label[0] if label else kind}"


def newest_scores(folder: Path) -> list[NewestScore]:
    scores = []
    for curve in shown_curves(folder):
        if curve.is_current:
            *earlier, (step, _, value) = curve.points
            score = NewestScore(
                name=score_name(curve.path),
                step=step,
                value=value,
                since_previous=value - earlier[-1][2] if earlier else None,
                first_step=curve.points[0][0],
                since_first=value - earlier[0][2] if earlier else None,
            )
            scores.append(score)
    return scores
