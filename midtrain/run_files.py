"""The conclusions that a workdir holds, for commands that only read."""

from midtrain.workspace import Workspace
from recipes.storage import Json, digest, read_foreign_json, read_json

VERDICTS, FIT, PROPOSAL, PROBE = "verdicts.json", "fit.json", "proposal.yaml", "probe.json"
GUARDS, COSINE, CRITERIA = "guards.json", "gradients.json", "criteria.json"


def criteria(workspace: Workspace) -> Json:
    """What conclusions depend on, besides the runs and their scores."""
    designs = {
        name: (one.settings.design, one.settings.judge_after) for name, one in workspace.steps.experiments.items()
    }
    return {"digest": digest(repr([sorted(designs.items()), sorted(workspace.recipe.evals.items())]))}


def is_outdated(workspace: Workspace) -> bool:
    return (path := workspace.root / CRITERIA).is_file() and read_json(path)["digest"] != criteria(workspace)["digest"]


def saved(workspace: Workspace, file: str) -> dict[str, Json]:
    """By stage or step."""
    paths = {name: workspace.stage_folder(name) / file for name in (*workspace.recipe.stages, *workspace.steps.by_name)}
    return {name: read_foreign_json(path) for name, path in paths.items() if path.is_file()}


def guards(workspace: Workspace) -> list[Json]:
    """Of ordinary stages. An experiment's arms are held to theirs in its verdicts."""
    steps = workspace.steps.by_name
    found = saved(workspace, GUARDS).items()
    return [
        {"stage": name, **one}
        for name, own in found
        if not getattr(steps.get(name), "is_arm", False)
        for one in own["guards"]
    ]
