"""`status`: where each source and step stands. It only reads."""

import json
import statistics
from datetime import timedelta

from data_prep.build.integrity import recorded_manifest
from megatron_ext.checkpoint.stage_folder import last_metrics, metric_lines, saved_steps
from midtrain.console import echo, show_table
from midtrain.graph.preflight import export_damage
from midtrain.views.decision_table import show_decisions
from midtrain.views.loss_table import read_results, show_losses
from midtrain.views.queue_status import job_state, read_queue, show_jobs
from midtrain.workdir.changes import is_finished
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_files import is_outdated
from midtrain.workdir.staleness import outdated_scores, source_state, stage_changes
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import Run, TrainRun
from slurm.journal import Journal
from slurm.queue import Queued

RECENT_STEPS = 20


def state_of(workspace: Workspace, step: Run) -> str:
    if stage_changes(Lineage(workspace), step):
        return "changed"
    if is_finished(workspace, step):
        return "done"
    return "started" if last_metrics(workspace.stage_folder(step.name)) else "to do"


def step_row(workspace: Workspace, step: Run, queued: dict[str, Queued]) -> list[str]:
    folder, state = workspace.stage_folder(step.name), state_of(workspace, step)
    on_cluster, restarts = job_state(Journal(workspace.root), queued, step.name)
    state = "damaged" if state == "done" and export_damage(workspace, step) else state
    row = [step.name, state if state in ("done", "changed", "damaged") else on_cluster or state]
    if not isinstance(step, TrainRun):
        return row
    if not (lines := metric_lines(folder)[-RECENT_STEPS:]):
        return [*row, f"0/{step.settings.steps}"]
    last, speed = json.loads(lines[-1]), statistics.median(json.loads(line)["tokens_per_second"] for line in lines)
    left = timedelta(seconds=round(max(step.settings.steps - last["step"], 0) * step.settings.batch_tokens / speed))
    figures = [f"{last['step']}/{step.settings.steps}", f"{last['loss']:.4f}", f"{speed:,.0f}", str(left or "")]
    return [*row, *figures, str(restarts or ""), ", ".join(map(str, saved_steps(folder)))]


def show_sources(workspace: Workspace) -> None:
    rows, remarks = [], dict[str, list[str]]()
    for name in workspace.recipe.sources:
        manifest, (state, remark) = recorded_manifest(workspace.root / "data" / name), source_state(workspace, name)
        keys = ("documents_in", "documents_kept", "train_tokens", "heldout_tokens") if manifest else ()
        rows.append([name, state, *(f"{manifest[key]:,}" for key in keys)])
        remarks.setdefault(remark, []).append(name)
    show_table("Sources", ["source", "state", "documents", "kept", "training tokens", "held-out tokens"], rows, 2)
    for remark, names in remarks.items():
        if remark:
            echo(f"{', '.join(names)}: {remark}")


def show_changes(workspace: Workspace, names: list[str]) -> None:
    lineage, changes = Lineage(workspace), dict[str, list[str]]()
    for step in map(lineage.steps.__getitem__, names):
        changes.setdefault(step.stage, []).extend(stage_changes(lineage, step))
    for stage, own in changes.items():
        echo(f"{stage} has changed since it began, and its figures are of that run: {'; '.join(dict.fromkeys(own))}.")


def show_status(workspace: Workspace) -> None:
    echo(f"workdir: {workspace.root}")
    show_sources(workspace)
    queued = read_queue(Journal(workspace.root))
    rows = [step_row(workspace, step, queued) for step in workspace.steps.by_name.values()]
    show_table(
        "Stages", ["stage", "state", "step", "loss", "tokens/s", "time left", "restarts", "checkpoints"], rows, 2
    )
    show_changes(workspace, [row[0] for row in rows if row[1] == "changed"])
    for step in workspace.steps.by_name.values():
        if damage := export_damage(workspace, step):
            echo(f"{step.name}: {damage}")
    show_jobs(workspace, queued)
    show_losses(workspace)
    if remark := outdated_scores(Lineage(workspace), read_results(workspace)):
        echo(remark)
    if is_outdated(workspace):
        echo(
            "\nThe evaluations or experiments have changed since guards and verdicts were drawn. `run` draws them anew."
        )
    else:
        show_decisions(workspace)
