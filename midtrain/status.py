"""`status`: where each source and step stands. It only reads."""

import contextlib
import json
import statistics
from datetime import timedelta

from megatron_ext.stage_folder import last_metrics, metric_lines, saved_steps
from midtrain.console import say, show_table
from midtrain.decision_table import show_decisions
from midtrain.definitions import changed_settings, is_finished
from midtrain.lineage import Lineage
from midtrain.loss_table import show_losses
from midtrain.queue_status import job_state, read_queue, show_jobs
from midtrain.run_files import is_outdated
from midtrain.workspace import Workspace
from recipes.errors import MidtrainError
from recipes.step_types import Step, TrainStep
from recipes.storage import read_json
from slurm.journal import Journal
from slurm.queue import Queued

RECENT_STEPS = 20


def state_of(workspace: Workspace, step: Step) -> str:
    # The base may be out of reach, and then nothing can be said of a change.
    with contextlib.suppress(MidtrainError):
        if changed_settings(Lineage(workspace), step):
            return "changed"
    if is_finished(workspace, step):
        return "done"
    return "started" if last_metrics(workspace.stage_folder(step.name)) else "to do"


def step_row(workspace: Workspace, step: Step, queued: dict[str, Queued]) -> list[str]:
    folder, state = workspace.stage_folder(step.name), state_of(workspace, step)
    on_cluster, restarts = job_state(Journal(workspace.root), queued, step.name)
    row = [step.name, state if state in ("done", "changed") else on_cluster or state]
    if not isinstance(step, TrainStep):
        return row
    if not (lines := metric_lines(folder)[-RECENT_STEPS:]):
        return [*row, f"0/{step.settings.steps}"]
    last, speed = json.loads(lines[-1]), statistics.median(json.loads(line)["tokens_per_second"] for line in lines)
    left = timedelta(seconds=round(max(step.settings.steps - last["step"], 0) * step.settings.batch_tokens / speed))
    figures = [f"{last['step']}/{step.settings.steps}", f"{last['loss']:.4f}", f"{speed:,.0f}", str(left or "")]
    return [*row, *figures, str(restarts or ""), ", ".join(map(str, saved_steps(folder)))]


def show_status(workspace: Workspace) -> None:
    say(f"workdir: {workspace.root}")
    sources = []
    for name in workspace.recipe.sources:
        path = workspace.root / "data" / name / "manifest.json"
        keys = ("documents_in", "documents_kept", "train_tokens", "heldout_tokens")
        sources.append(
            [name, "prepared", *(f"{read_json(path)[key]:,}" for key in keys)] if path.is_file() else [name, "to do"]
        )
    show_table("Sources", ["source", "state", "documents", "kept", "training tokens", "held-out tokens"], sources, 2)
    queued = read_queue(Journal(workspace.root))
    rows = [step_row(workspace, step, queued) for step in workspace.steps.by_name.values()]
    show_table(
        "Stages", ["stage", "state", "step", "loss", "tokens/s", "time left", "restarts", "checkpoints"], rows, 2
    )
    if any(row[1] == "changed" for row in rows):
        say("A changed stage ran with other settings than the recipe's, and its figures are of that run. See `plan`.")
    show_jobs(workspace, queued)
    show_losses(workspace)
    if is_outdated(workspace):
        say(
            "\nThe evaluations or experiments have changed since guards and verdicts were drawn. `run` draws them anew."
        )
    else:
        show_decisions(workspace)
