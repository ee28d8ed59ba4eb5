"""Gathers what a workdir holds into the report's page. It decides nothing and writes nothing."""

from data_prep.build.integrity import readable_manifest
from data_prep.remote.store import public_url
from evals.report.data import LineageRow, ReportData, SourceSummary
from evals.report.page import render_report
from megatron_ext.curves.divergence import read_divergence
from midtrain.experiments.decisions import waiting_experiments
from midtrain.experiments.gates import gate_states
from midtrain.experiments.saved import outdated_decisions, read_decisions
from midtrain.experiments.signals import experiment_signals
from midtrain.scoring.held_steps import task_failures
from midtrain.scoring.store import ScoreStore
from midtrain.views.decision_table import gate_rows
from midtrain.views.loss_table import read_scores
from midtrain.views.report_curves import training_curves
from midtrain.workdir.exposure import exposure
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.staleness import run_state
from midtrain_common.errors import NotBuiltYet, NotFound
from recipes.expand.runs import Run

MAX_PARENTS_NAMED = 8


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
        signals = experiment_signals(scores)
        exposed = [sentence for name in runs.training for sentence in exposure(workspace, name)]
    except (NotBuiltYet, NotFound) as error:
        waiting = dict.fromkeys(runs.experiments, str(error))
        signals = []
        exposed = [f"What the stages have read is not checked against what the recipe scores: {error}"]
    # Arms get no curves: there may be hundreds, and their verdicts say what matters.
    plotted = [run for run in runs.training.values() if not run.is_arm]
    gates = gate_states(scores)
    divergences = (read_divergence(workspace.layout.stage(name)) for name in runs.training)
    stops = [each.message for each in (*divergences, *gates.values()) if each and each.message]
    report = ReportData(
        title=workspace.root.name,
        remarks=workspace.recipe.remarks,
        waiting=waiting,
        decisions=read_decisions(workspace),
        outdated=outdated_decisions(scores),
        gates=list(gate_rows(gates)),
        alerts=[*stops, *task_failures(workspace)],
        models={str(model): model_scores for model, model_scores in read_scores(workspace).items()},
        curves={run.name: curves for run in plotted if (curves := training_curves(workspace, run))},
        sources={
            name: SourceSummary(manifest, source)
            for name, source in workspace.recipe.sources.items()
            if (manifest := readable_manifest(workspace.layout.source(name)))
        },
        exposure=exposed,
        lineage=lineage_rows(scores.lineage),
        signals=signals,
    )
    return render_report(report)
