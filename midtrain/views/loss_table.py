"""The tables of a run's evaluations."""

from evals.measures.probes import means
from evals.report.words import figures_of, number
from midtrain.console import show_table
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, read_json
from recipes.expand.runs import CheckpointRef


def read_results(workspace: Workspace) -> dict[CheckpointRef, Json]:
    """Each soup follows its ingredients. An experiment's arms are left to its verdicts."""
    steps = workspace.steps.by_name
    models = [one for step in steps.values() for one in (*step.origins, CheckpointRef(step.name))]
    shown = [one for one in models if not getattr(steps.get(one.name), "is_arm", False)]
    return {one: read_json(path) for one in shown if (path := workspace.evals_path(one)).is_file()}


def losses_in(results: Json) -> dict[str, float]:
    capabilities = {
        f"eval: {name}": found["loss"] for name, found in results["capabilities"].items() if "loss" in found
    }
    return results["heldout_loss"] | capabilities


def show_held_out(workspace: Workspace, results: dict[CheckpointRef, Json]) -> None:
    losses: dict[CheckpointRef | None, dict[str, float]] = {model: losses_in(found) for model, found in results.items()}

    def cell(model: CheckpointRef, column: str) -> str:
        loss, before = (losses.get(one, {}).get(column) for one in (model, workspace.steps.began_from(model.name)))
        return "" if loss is None else f"{loss:.3f} " + (" " * 8 if before is None else f"({loss - before:+.3f})")

    if columns := list(dict.fromkeys(column for found in losses.values() for column in found)):
        rows = ([str(model), *(cell(model, column) for column in columns)] for model in results)
        show_table("Held-out loss, in nats per token (and the change from where the stage began)", ["", *columns], rows)


def show_scores(results: dict[CheckpointRef, Json]) -> None:
    scores = {model: figures_of(found) for model, found in results.items()}
    columns = list(dict.fromkeys(key for found in scores.values() for key in found if not key.endswith(" loss")))
    if columns:
        rows = ([str(model), *(number(found.get(column)) for column in columns)] for model, found in scores.items())
        show_table("Capabilities", ["", *columns], rows)


def show_by_position(name: str, results: dict[CheckpointRef, Json]) -> None:
    edges = next(iter(results.values()))["edges"]
    rows = [
        [label, *(f"{loss:.3f}" for loss in found[key])]
        for model, found in results.items()
        for key, label in (("loss", str(model)), ("cut_loss", f"  cut to {found.get('cut_to')}"))
        if key in found and found["edges"] == edges
    ]
    show_table(f"{name}: loss by position, up to", ["", *map(str, edges[1:])], rows)


def show_probes(name: str, results: dict[CheckpointRef, Json]) -> None:
    def cell(found: Json, task: str, length: int) -> str:
        cells = [one for one in found["cells"] if (one["task"], one["length"]) == (task, length)]
        return "{accuracy:.0%} ({gain:+.2f})".format(**means(cells)) if cells else ""

    tasks, lengths = (
        dict.fromkeys(one[key] for found in results.values() for one in found["cells"]) for key in ("task", "length")
    )
    rows = (
        [str(model), f"{n:,}", *(cell(found, task, n) for task in tasks)]
        for model, found in results.items()
        for n in lengths
    )
    title = f"{name}: probes answered exactly (and nats per answer token gained from the context)"
    show_table(title, ["", "length", *tasks], rows)


def show_losses(workspace: Workspace) -> None:
    results = read_results(workspace)
    show_held_out(workspace, results)
    show_scores(results)
    for name in workspace.recipe.evals:
        for key, show in (("by_position", show_by_position), ("probes", show_probes)):
            measured = {model: found["capabilities"].get(name, {}).get(key) for model, found in results.items()}
            if any(measured.values()):
                show(name, {model: found for model, found in measured.items() if found})
