"""`status`: where each source and step stands. It only reads."""

from megatron_ext.stage_folder import last_metrics, saved_steps
from midtrain.console import say, show_table
from midtrain.definitions import is_finished
from midtrain.loss_table import show_losses
from midtrain.workspace import Workspace
from recipes.steps import Step, TrainStep
from recipes.storage import read_json


def state_of(workspace: Workspace, step: Step) -> str:
    if is_finished(workspace, step):
        return "done"
    return "started" if last_metrics(workspace.stage_folder(step.name)) else "to do"


def step_row(workspace: Workspace, step: Step) -> list[str]:
    folder, row = workspace.stage_folder(step.name), [step.name, state_of(workspace, step)]
    if not isinstance(step, TrainStep):
        return row
    if not (last := last_metrics(folder)):
        return [*row, f"0/{step.settings.steps}"]
    figures = [f"{last['step']}/{step.settings.steps}", f"{last['loss']:.4f}", f"{last['tokens_per_second']:,.0f}"]
    return [*row, *figures, ", ".join(map(str, saved_steps(folder)))]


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
    rows = [step_row(workspace, step) for step in workspace.steps.by_name.values()]
    show_table("Stages", ["stage", "state", "step", "loss", "tokens/s", "checkpoints"], rows, 2)
    show_losses(workspace)
