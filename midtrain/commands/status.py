"""`midtrain status`: where each source and run stands. It only reads."""

import contextlib
import statistics
from datetime import timedelta

from data_prep.build.integrity import readable_manifest
from megatron_ext.checkpoint.stage_folder import recent_metrics, saved_steps
from midtrain.console import echo, show_table
from midtrain.experiments.gates import gate_states
from midtrain.experiments.saved import outdated_decisions
from midtrain.graph.build import Graph, build_graph
from midtrain.graph.names import checkpoints_of, export_of
from midtrain.graph.scope import Scope
from midtrain.graph.setups import passed_jobs
from midtrain.runners.slurm_plan import allocation_job_name
from midtrain.scoring.held_steps import task_failures
from midtrain.views.decision_table import show_decisions
from midtrain.views.doctor_table import show_doctor_results
from midtrain.views.loss_table import read_scores, show_losses
from midtrain.views.queue_status import read_queue, show_jobs, state_of_jobs
from midtrain.workdir.staleness import export_damage, run_changes, run_state, source_state
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import Run, TrainRun
from slurm.journal import Journal
from slurm.queue import QueuedJob

RECENT_STEPS = 20
"""The speed that is shown is the median of this many steps."""


def show_sources(workspace: Workspace) -> None:
    rows = []
    sources_by_explanation: dict[str, list[str]] = {}
    for name in workspace.recipe.sources:
        state = source_state(workspace, name)
        row = [name, state.word]
        if manifest := readable_manifest(workspace.layout.source(name)):
            counts = (manifest.documents_in, manifest.documents_kept, manifest.train_tokens, manifest.heldout_tokens)
            row += [f"{count:,}" for count in counts]
        rows.append(row)
        if state.explanation:
            sources_by_explanation.setdefault(state.explanation, []).append(name)
    show_table("Sources", ["source", "state", "documents", "kept", "training tokens", "held-out tokens"], rows, 2)
    for explanation, names in sources_by_explanation.items():
        echo(f"{', '.join(names)}: {explanation}")


def training_cells(workspace: Workspace, run: TrainRun, restarts: int) -> list[str]:
    """The cells of a training run's row, from "step" on."""
    folder = workspace.layout.stage(run.name)
    recent = recent_metrics(folder, RECENT_STEPS)
    if not recent:
        return [f"0/{run.last_step}"]
    step = recent[-1]["step"]
    speed = statistics.median(row["tokens_per_second"] for row in recent)
    time_left = timedelta(seconds=round(max(run.last_step - step, 0) * run.settings.batch_tokens / speed))
    return [
        f"{step}/{run.last_step}",
        f"{recent[-1]['loss']:.4f}",
        f"{speed:,.0f}",
        str(time_left or ""),
        str(restarts or ""),
        ", ".join(map(str, saved_steps(folder))),
    ]


def run_row(graph: Graph, run: Run, queued: dict[str, QueuedJob]) -> list[str]:
    workspace = graph.scope.workspace
    jobs = [graph[checkpoints_of(run.name)].job, allocation_job_name(run.name), graph[export_of(run.name)].job]
    cluster_state, restarts = state_of_jobs(
        Journal(workspace.root), queued, [job for job in dict.fromkeys(jobs) if job]
    )
    state: str = run_state(graph.scope.lineage, run)
    if state == "done" and export_damage(workspace, run):
        state = "damaged"
    elif state in ("to do", "started"):
        state = cluster_state or state
    training = workspace.runs.training.get(run.name)
    return [run.name, state, *(training_cells(workspace, training, restarts) if training else [])]


def was_submitted(graph: Graph, run: Run) -> bool:
    job = graph[export_of(run.name)].job
    return job is not None and Journal(graph.scope.workspace.root).folder_of(job).is_dir()


def show_runs(graph: Graph, queued: dict[str, QueuedJob]) -> None:
    scope = graph.scope
    rows = [run_row(graph, run, queued) for run in scope.runs]
    header = ["stage", "state", "step", "loss", "tokens/s", "time left", "restarts", "checkpoints"]
    show_table("Stages", header, rows, 2)
    # Beside a table of other jobs, such a run would seem to be on its way.
    unqueued = [run for run, row in zip(scope.runs, rows, strict=True) if queued and row[1] in ("to do", "started")]
    if dropped := [run.name for run in unqueued if was_submitted(graph, run)]:
        echo(f"Submitted, and no longer queued: {', '.join(dropped)}. `midtrain submit` queues what is missing.")
    changes_by_stage: dict[str, list[str]] = {}
    for run in scope.runs:
        for change in run_changes(scope.lineage, run):
            changes_by_stage.setdefault(run.stage, []).append(change)
    for stage, changes in changes_by_stage.items():
        listed = "; ".join(dict.fromkeys(changes))
        echo(f"{stage} has changed since it began, and its figures are of that run: {listed}.")
    for run in scope.runs:
        if damage := export_damage(scope.workspace, run):
            echo(f"{run.name}: {damage}")


def show_failed_gates(scope: Scope) -> None:
    for gate in gate_states(scope.scores).values():
        if gate.message:
            echo(gate.message)


def show_doctor_jobs(scope: Scope) -> None:
    # Which results hold cannot be told without the base and the site's settings.
    with contextlib.suppress(MidtrainError):
        show_doctor_results(passed_jobs(scope))


def show_outdated_scores(scope: Scope) -> None:
    """Names the scored models that lack a score which the recipe now asks for."""
    try:
        outdated = [str(model) for model in read_scores(scope.workspace) if not scope.scores.is_scored(model)]
    except MidtrainError:
        echo("These scores may be of other texts than the recipe's. That can be told once the sources are prepared.")
        return
    if outdated:
        names = ", ".join(outdated)
        echo(f"The evaluations or the model have changed since these were scored: {names}. `run` scores them.")


def show_status(workspace: Workspace) -> None:
    scope = Scope(workspace, workspace.runs.needed_for([]), offline=True)
    echo(f"workdir: {workspace.root}")
    show_sources(workspace)
    queued = read_queue(Journal(workspace.root))
    show_runs(build_graph(scope), queued)
    show_failed_gates(scope)
    for message in task_failures(workspace):
        echo(message)
    show_doctor_jobs(scope)
    show_jobs(Journal(workspace.root), queued)
    show_losses(workspace)
    show_outdated_scores(scope)
    show_decisions(workspace)
    for name, reason in outdated_decisions(scope.scores).items():
        echo(f"Outdated: {name}: {reason}")
