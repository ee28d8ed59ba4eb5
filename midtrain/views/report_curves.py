"""A training run's curves and events for the report, from the files in its folder."""

import math
from collections.abc import Iterator
from pathlib import Path

from evals.measures.display import Points
from evals.report.data import Event, LoggedCurves, TrainingCurves
from megatron_ext.checkpoint.stage_folder import MetricsRow, last_metrics, recent_metrics
from midtrain.views.progress import read_odd_steps, score_name, shown_curves
from midtrain.workdir.stage_record import StageRecord, read_stage_record
from midtrain.workdir.steering.history import Change, history, planned_shares, steps_in_words
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.examples import ExampleTraining

MAX_CURVE_POINTS = 300
MOST_MIX_POINTS = 30
MIN_SEQUENCES_PER_POINT = 64
"""A point of the actual mix covers at least this many sequences, or it would show little but rounding."""

PointsBySource = dict[str, list[tuple[float, float]]]


def sampled_rows(folder: Path, first_step: int) -> list[MetricsRow]:
    """Evenly spaced rows of `metrics.jsonl`, from about `first_step` to the last."""
    if not (last_row := last_metrics(folder)):
        return []
    count = max(last_row["step"] - first_step + 1, 1)
    return recent_metrics(folder, count, stride=math.ceil(count / MAX_CURVE_POINTS))


def planned_mix(record: StageRecord) -> PointsBySource:
    shares: PointsBySource = {}
    for step, by_source in planned_shares(record):
        for name, share in by_source.items():
            shares.setdefault(name, []).append((step, share))
    return shares


def actual_mix(rows: list[MetricsRow]) -> PointsBySource:
    """Each source's share of the sequences that were read, in windows along the run."""
    shares: PointsBySource = {}
    all_sequences = sum(rows[-1]["sequences"].values())
    min_sequences = min(max(MIN_SEQUENCES_PER_POINT, all_sequences // MOST_MIX_POINTS), all_sequences)
    step_before = 0
    sequences_before: dict[str, int] = {}
    for row in rows:
        counts = {name: count - sequences_before.get(name, 0) for name, count in row["sequences"].items()}
        total = sum(counts.values())
        if total >= min_sequences:
            for name, count in counts.items():
                shares.setdefault(name, []).append(((step_before + row["step"]) / 2, count / total))
            step_before = row["step"]
            sequences_before = row["sequences"]
    return shares


def logged_curves(folder: Path, rows: list[MetricsRow], after_step: int = 0) -> LoggedCurves:
    """The curves of `rows`, with the folder's spikes and scores from `after_step` on."""
    losses: PointsBySource = {}
    for row in rows:
        for name, loss in row["loss_by_source"].items():
            losses.setdefault(name, []).append((row["step"], loss))
    held_out: dict[str, dict[str, Points]] = {}
    capabilities: dict[str, dict[str, Points]] = {}
    for curve in shown_curves(folder):
        # An abandoned curve begins at the last score that it shares with the kept one.
        first_step = max((step for step, _, _ in curve.points if step <= after_step), default=0)
        points = [(step, value) for step, _, value in curve.points if step >= first_step]
        points = points[:: -math.ceil(len(points) / MAX_CURVE_POINTS)][::-1]
        label = curve.name.removeprefix(curve.path).strip()
        if curve.path.startswith("heldout_loss/"):
            held_out.setdefault(curve.path.removeprefix("heldout_loss/"), {})[label] = points
        else:
            capabilities.setdefault(score_name(curve.path), {})[label] = points
    peaks = {spike.peak_step: spike.loss for spike in read_odd_steps(folder)["spikes"] if spike.peak_step > after_step}
    return LoggedCurves(
        loss=sorted((peaks | {row["step"]: row["loss"] for row in rows}).items()),
        lr=[(row["step"], row["lr"]) for row in rows],
        loss_by_source=losses,
        spike_peaks=list(peaks.items()),
        held_out=held_out,
        capabilities=capabilities,
    )


def spike_events(folder: Path, rewind: Change | None = None) -> Iterator[Event]:
    """The spikes of a run, or those that a rewind left behind."""
    for spike in read_odd_steps(folder)["spikes"]:
        if not rewind or spike.peak_step > rewind.step:
            steps = steps_in_words([(spike.first_step, spike.last_step)])
            text = f"The loss reached {spike.loss:.3f}, {spike.excess:.3f} above its trend, at {steps}."
            yield Event("spike", spike.first_step, text + (" That was rewound." if rewind else ""))


def branch_events(workspace: Workspace, run: TrainRun) -> Iterator[Event]:
    """The steps before the run's end at which other stages start from it."""
    stages_by_step: dict[int, dict[str, None]] = {}
    for other in workspace.runs.training.values():
        if other.parent.name == run.name and other.parent.step and other.parent.step < run.last_step:
            stages_by_step.setdefault(other.parent.step, {})[other.stage] = None
    for step, stages in stages_by_step.items():
        yield Event("branch", step, f"{CheckpointRef(run.name, step)} is the start of {', '.join(stages)}.")


def tokens_per_step(workspace: Workspace, run: TrainRun) -> int:
    """A batch's tokens. For a run whose batch is a number of examples, it is their mean so far."""
    is_by_examples = isinstance(run.settings, ExampleTraining)
    row = last_metrics(workspace.layout.stage(run.name)) if is_by_examples else None
    return max(row["tokens"] // row["step"], 1) if row else run.settings.batch_tokens


def tokens_before(workspace: Workspace, model: CheckpointRef) -> int:
    """What a model has trained on since the base. A soup counts as its last ingredient."""
    if not (run := workspace.runs.by_name.get(model.name)):
        return 0
    own_tokens = (model.step or run.last_step) * tokens_per_step(workspace, run) if isinstance(run, TrainRun) else 0
    return own_tokens + tokens_before(workspace, run.origins[-1])


def training_curves(workspace: Workspace, run: TrainRun) -> TrainingCurves | None:
    """The run's curves, or None if it has taken no step."""
    folder = workspace.layout.stage(run.name)
    record = read_stage_record(workspace, run.name)
    if not record or not (rows := sampled_rows(folder, first_step=1)):
        return None
    events = [*spike_events(folder), *branch_events(workspace, run)]
    abandoned = []
    for change in history(workspace, run.name):
        verb = "Rewound" if change.kind == "rewind" else "Changed from here on:"
        events.append(Event(change.kind, change.step, f"{verb} {change.description}."))
        if change.folder:
            abandoned.append(logged_curves(change.folder, sampled_rows(change.folder, change.step), change.step))
            events += spike_events(change.folder, change)
    return TrainingCurves(
        last_step=record.length,
        batch_tokens=tokens_per_step(workspace, run)
        if isinstance(run.settings, ExampleTraining)
        else record.batch_tokens,
        tokens_before=tokens_before(workspace, run.parent),
        planned=planned_mix(record),
        actual=actual_mix(rows),
        logged=logged_curves(folder, rows),
        abandoned=abandoned,
        events=sorted(events, key=lambda event: event.step),
        spikes_searched_from=read_odd_steps(folder)["searched_from"],
    )
