"""Gathers what a workdir holds into the report's page. It decides nothing and writes nothing."""

import math

from data_prep.build.integrity import readable_manifest
from data_prep.remote.store import public_url
from evals.report.data import LineageRow, ReportData, SourceSummary, TrainingCurves
from evals.report.page import render_report
from megatron_ext.checkpoint.stage_folder import MetricsRow, last_metrics, recent_metrics
from midtrain.experiments.decisions import waiting_experiments
from midtrain.experiments.saved import read_decisions
from midtrain.scoring.held_steps import task_failures
from midtrain.scoring.store import ScoreStore
from midtrain.views.loss_table import read_scores
from midtrain.workdir.exposure import exposure
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import StageRecord, read_stage_record
from midtrain.workdir.staleness import run_state
from midtrain.workdir.steering.history import planned_shares
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import NotBuiltYet, NotFound
from recipes.expand.runs import Run, TrainRun

MAX_CURVE_POINTS = 200
MIN_SEQUENCES_PER_POINT = 64
"""A point of the actual mix covers at least this many sequences, or it would show little but rounding."""
MAX_PARENTS_NAMED = 8

PointsBySource = dict[str, list[list[float]]]
"""By source, a list of [tokens, value] points."""


def planned_mix(run: TrainRun, record: StageRecord) -> PointsBySource:
    """The corners of each source's planned share, amendments included."""
    corners = planned_shares(record)
    return {
        name: [[step * run.settings.batch_tokens, shares[name]] for step, shares in corners] for name in corners[0][1]
    }


def actual_mix(rows: list[MetricsRow]) -> PointsBySource:
    """Each source's share of the sequences that were read, in windows along the run."""
    shares: PointsBySource = {}
    min_sequences = min(MIN_SEQUENCES_PER_POINT, sum(rows[-1]["sequences"].values()))
    tokens_before = 0
    sequences_before: dict[str, int] = {}
    for row in rows:
        counts = {name: count - sequences_before.get(name, 0) for name, count in row["sequences"].items()}
        total = sum(counts.values())
        if total >= min_sequences:
            for name, count in counts.items():
                shares.setdefault(name, []).append([(tokens_before + row["tokens"]) / 2, count / total])
            tokens_before = row["tokens"]
            sequences_before = row["sequences"]
    return shares


def training_curves(workspace: Workspace, run: TrainRun) -> TrainingCurves | None:
    """The run's curves, or None if it has taken no step."""
    folder = workspace.layout.stage(run.name)
    last_row = last_metrics(folder)
    record = read_stage_record(workspace, run.name)
    if not last_row or not record:
        return None
    rows = recent_metrics(folder, count=None, stride=math.ceil(last_row["step"] / MAX_CURVE_POINTS))
    losses: PointsBySource = {}
    for row in rows:
        for name, loss in row["loss_by_source"].items():
            losses.setdefault(name, []).append([row["tokens"], loss])
    return TrainingCurves(
        planned=planned_mix(run, record),
        actual=actual_mix(rows),
        lr=[[row["tokens"], row["lr"]] for row in rows],
        loss=dict(sorted(losses.items())),
    )


def lineage_rows(lineage: Lineage) -> list[LineageRow]:
    """One row for each base and each run. All the arms of a stage share one."""
    rows = [
        LineageRow(name=name, kind="base", parents=public_url(base.path or "random weights"), tokens=0, state="")
        for name, base in lineage.recipe.all_bases.items()
    ]
    groups: dict[str, list[Run]] = {}
    for run in lineage.runs.values():
        groups.setdefault(run.stage if run.is_arm else run.name, []).append(run)
    for name, runs in groups.items():
        parents = dict.fromkeys(str(origin) for run in runs for origin in run.origins)
        states = [run_state(lineage, run) for run in runs]
        row = LineageRow(
            name=name,
            kind=runs[0].label,
            parents=", ".join(parents) if len(parents) <= MAX_PARENTS_NAMED else f"{len(parents)} models",
            tokens=sum(run.tokens for run in runs),
            state=f"{states.count('done')} of {len(runs)} runs done" if runs[0].is_arm else states[0],
        )
        rows.append(row)
    return rows


def report_page(scores: ScoreStore) -> str:
    """The HTML of `report.html`."""
    workspace = scores.workspace
    runs = workspace.runs
    try:
        waiting = waiting_experiments(scores)
        exposed = [sentence for name in runs.training for sentence in exposure(workspace, name)]
    except (NotBuiltYet, NotFound) as error:
        waiting = dict.fromkeys(runs.experiments, str(error))
        exposed = [f"What the stages have read is not checked against what the recipe scores: {error}"]
    # Arms get no curves: there may be hundreds, and their verdicts say what matters.
    plotted = [run for run in runs.training.values() if not run.is_arm]
    report = ReportData(
        title=workspace.root.name,
        remarks=[*task_failures(workspace), *workspace.recipe.remarks],
        waiting=waiting,
        decisions=read_decisions(workspace),
        models={str(model): model_scores for model, model_scores in read_scores(workspace).items()},
        curves={run.name: curves for run in plotted if (curves := training_curves(workspace, run))},
        sources={
            name: SourceSummary(manifest, source)
            for name, source in workspace.recipe.sources.items()
            if (manifest := readable_manifest(workspace.layout.source(name)))
        },
        exposure=exposed,
        lineage=lineage_rows(scores.lineage),
    )
    return render_report(report)
