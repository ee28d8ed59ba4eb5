"""`criteria.json`: a digest of the recipe's settings under which the saved decisions were made.

With it, `status` can tell that the decisions are outdated without reading any score.
"""

from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, digest, read_json, update_json
from recipes.schema.base import ConfigModel


def stated_keys(section: ConfigModel) -> Json:
    """Returns the keys that are not at their defaults, so that a key which a later version adds outdates nothing."""
    # A mix is dumped whole, though pydantic warns of its type.
    return section.model_dump(exclude_defaults=True, warnings=False)


def criteria_digest(workspace: Workspace) -> str:
    """Returns a digest of all that decisions depend on besides the runs and their scores.

    The names of the designs' classes are part of it, so renaming one would outdate every workdir's decisions.
    """
    designs = {}
    for name, experiment in workspace.runs.experiments.items():
        design = experiment.settings.design
        designs[name] = (type(design).__name__, stated_keys(design), experiment.settings.judge_after)
    evals = {name: stated_keys(capability) for name, capability in workspace.recipe.evals.items()}
    # A repr, unlike the digest's own JSON, keeps the order of keys: the first of several mixes is the control.
    return digest(repr([sorted(designs.items()), sorted(evals.items())]))


def write_criteria(workspace: Workspace) -> None:
    """Records that the saved decisions were made under the recipe as it is now."""
    update_json(workspace.layout.criteria, {"settings": criteria_digest(workspace)})


def saved_criteria(workspace: Workspace) -> Json:
    path = workspace.layout.criteria
    return read_json(path) if path.is_file() else {}


def is_outdated(workspace: Workspace) -> bool:
    """Whether the recipe's experiments or evaluations have changed since the decisions were written."""
    saved_digest = saved_criteria(workspace).get("settings")
    return saved_digest is not None and saved_digest != criteria_digest(workspace)


def is_from_earlier_version(workspace: Workspace) -> bool:
    """Whether the first release wrote the decisions. It had no test for word salad, and another kind of digest."""
    return "digest" in saved_criteria(workspace)
