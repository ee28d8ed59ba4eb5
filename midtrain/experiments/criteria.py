"""`criteria.json`: digests of the recipe's settings under which the saved decisions were made.

With it, `status` can tell which decisions are outdated, and why, without drawing them again.
"""

from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, digest, read_json, update_json
from recipes.schema.base import ConfigModel


def stated_keys(section: ConfigModel) -> Json:
    """Returns the keys that are not at their defaults, so that a key which a later version adds outdates nothing."""
    # A mix is dumped whole, though pydantic warns of its type.
    return section.model_dump(exclude_defaults=True, warnings=False)


def criteria_digests(workspace: Workspace) -> dict[str, str]:
    """Returns a digest of each section that decisions depend on besides the runs and their scores, by its key.

    The names of the designs' classes are part of them, so renaming one would outdate every workdir's decisions.
    """
    sections: Json = {f"evals.{name}": stated_keys(capability) for name, capability in workspace.recipe.evals.items()}
    for name, experiment in workspace.runs.experiments.items():
        design = experiment.settings.design
        sections[f"stages.{name}"] = (type(design).__name__, stated_keys(design), experiment.settings.judge_after)
    # A repr, unlike the digest's own JSON, keeps the order of keys: the first of several mixes is the control.
    return {key: digest(repr(section)) for key, section in sections.items()}


def write_criteria(workspace: Workspace) -> None:
    """Records that the saved decisions were made under the recipe as it is now."""
    update_json(workspace.layout.criteria, {"sections": criteria_digests(workspace)})


def saved_criteria(workspace: Workspace) -> Json:
    path = workspace.layout.criteria
    return read_json(path) if path.is_file() else {}


def changed_sections(workspace: Workspace) -> dict[str, str]:
    """Returns "added", "changed" or "removed" for each section that differs since the decisions were written."""
    if (saved := saved_criteria(workspace).get("sections")) is None:
        return {}
    present = criteria_digests(workspace)
    changes = {key: "changed" if key in saved else "added" for key in present if present[key] != saved.get(key)}
    return changes | {key: "removed" for key in saved if key not in present}


def why_changed(workspace: Workspace, name: str, changes: dict[str, str]) -> str | None:
    """Returns a sentence on those of the `changed_sections` that the decision about a stage or run depends on."""
    stages = []
    if experiment := workspace.runs.experiments.get(name):
        stages = [f"stages.{stage}" for stage in (name, *experiment.settings.design.prerequisites())]
    clauses = [f"{key} was {change}" for key, change in changes.items() if key.startswith("evals.") or key in stages]
    return f"{', '.join(clauses)} after it was drawn." if clauses else None


def is_from_earlier_version(workspace: Workspace) -> bool:
    """Whether the first release wrote the decisions. It had no test for word salad, and another kind of digest."""
    return "digest" in saved_criteria(workspace)
