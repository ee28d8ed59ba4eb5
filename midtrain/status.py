"""`status`: where each step stands, and the table of losses. It only reads."""

from megatron_ext.stage_folder import last_metrics, saved_steps
from midtrain.console import say, show_table
from midtrain.definitions import is_finished
from midtrain.workspace import Workspace
from recipes.steps import BASE, SoupStep, Step, TrainStep
from recipes.storage import Json, read_json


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


def losses_in(results: Json) -> dict[str, float]:
    capabilities = {f"eval: {name}": found["loss"] for name, found in results["capabilities"].items()}
    return results["heldout_loss"] | capabilities


def show_losses(workspace: Workspace) -> None:
    paths = {name: workspace.stage_folder(name) / "evals.json" for name in (BASE, *workspace.steps.by_name)}
    losses = {name: losses_in(read_json(path)) for name, path in paths.items() if path.is_file()}
    columns = list(dict.fromkeys(column for found in losses.values() for column in found))

    def cell(name: str, column: str) -> str:
        step = workspace.steps.by_name.get(name)
        # A soup is compared with what its ingredients started from.
        while isinstance(step, SoupStep):
            step = workspace.steps.by_name.get(step.origins[0].name)
        before = losses.get(step.parent.name, {}).get(column) if step and not step.parent.step else None
        if (loss := losses[name].get(column)) is None:
            return ""
        return f"{loss:.3f} " + (f"({loss - before:+.3f})" if before is not None else " " * 8)

    if columns:
        rows = ([name, *(cell(name, column) for column in columns)] for name in losses)
        show_table("Held-out loss, in nats per token (and the change from where the stage began)", ["", *columns], rows)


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
