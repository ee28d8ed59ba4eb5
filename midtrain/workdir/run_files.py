"""The conclusions that a workdir holds, for commands that only read."""

from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, digest, read_foreign_json, read_json
from recipes.schema.base import ConfigModel

VERDICTS, FIT, PROPOSAL, PROBE = "verdicts.json", "fit.json", "proposal.yaml", "probe.json"
GUARDS, COSINE, CRITERIA = "guards.json", "gradients.json", "criteria.json"


def criteria(workspace: Workspace) -> Json:
    """What conclusions depend on, besides the runs and their scores.

    Keys at their defaults are left out, so that a key which a later version adds outdates nothing.
    """
    designs = {
        name: (type(design := one.settings.design).__name__, stated(design), one.settings.judge_after)
        for name, one in workspace.steps.experiments.items()
    }
    evals = {name: stated(capability) for name, capability in workspace.recipe.evals.items()}
    # A repr, unlike the digest's own JSON, keeps the order of keys: the first of several mixes is the control.
    return {"settings": digest(repr([sorted(designs.items()), sorted(evals.items())]))}


def stated(section: ConfigModel) -> Json:
    """Its keys that are not at their defaults. A mix is dumped whole, though pydantic warns of its type."""
    return section.model_dump(exclude_defaults=True, warnings=False)


def saved_criteria(workspace: Workspace) -> Json:
    return read_json(path) if (path := workspace.root / CRITERIA).is_file() else {}


def is_outdated(workspace: Workspace) -> bool:
    saved_digest = saved_criteria(workspace).get("settings")
    return saved_digest is not None and saved_digest != criteria(workspace)["settings"]


def is_from_earlier_version(workspace: Workspace) -> bool:
    """Whether the conclusions were drawn with no test for word salad. That version's digest cannot be compared."""
    return "digest" in saved_criteria(workspace)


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
