"""`midtrain compare`: the differences between two models, either of which may be of another recipe or workdir."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from evals.comparison import Comparer, Comparison, Side, read_results, suite_results
from evals.score_files import read_model_scores
from megatron_ext.launch.local import gpu_count
from midtrain.runners.on_request import RequestedScores
from midtrain.scoring.outside import outside_name
from midtrain.scoring.request import model_in_workdir, request_for
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.layout import Layout
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import read_json
from recipes.expand.runs import CheckpointRef
from recipes.loading.loader import uses_slurm


def side_of(scores: ScoreStore, name: str, models: list[CheckpointRef]) -> Side:
    """Models of the store's recipe. Raises `NotScored` if a score is missing or stale."""
    workspace = scores.workspace
    runs = workspace.runs.by_name
    seeds = {model: runs[model.name].seed if model.name in runs else 0 for model in models}
    models = sorted(models, key=seeds.__getitem__)
    results = [
        suite_results(scores.suite, scores.summary(model), workspace.layout.stage(model.name)) for model in models
    ]
    return Side(name, sorted(seeds.values()), results, workspace.tokenizer.fingerprint)


def side_in_this_recipe(workspace: Workspace, argument: str, architecture: str | None) -> Side:
    """A model as `midtrain eval` takes it. What it lacks is scored here, unless this seems to be a login node."""
    requested = RequestedScores(request_for(workspace, [argument], architecture))
    requested.check()
    if requested.unscored() and uses_slurm(workspace.recipe) and not gpu_count():
        raise MidtrainError(f"'{argument}' is not scored yet. Run `midtrain eval RECIPE {argument}`, with --submit.")
    if requested.unscored():
        requested.score_here(None)
    return side_of(requested.scope.scores, argument, requested.request.models_by_argument[argument])


def side_in_other_workdir(workspace: Workspace, argument: str) -> Side | None:
    """What another workdir has stored of the model in one of its folders, unless this recipe has been given it."""
    folder = Path(argument).expanduser()
    if not folder.is_dir() or not (found := model_in_workdir(folder)) or found[0] == workspace.root.resolve():
        return None
    root, model = found
    layout = Layout(root)
    is_checkpoint = folder.resolve() != layout.stage(model.name)
    was_given = workspace.layout.stage(outside_name(str(folder.resolve()))).is_dir()
    if is_checkpoint and (was_given or not layout.evals(model).is_file()):
        return None
    if not layout.evals(model).is_file():
        raise MidtrainError(f"'{argument}' has no scores. Name a checkpoint's folder, or RECIPE:MODEL.")
    identity = read_json(layout.tokenizer_identity) if layout.tokenizer_identity.is_file() else {}
    results = read_results(read_model_scores(layout.evals(model)), layout.stage(model.name))
    return Side(argument, [0], [results], identity.get("fingerprint"))


def compare(
    workspace: Workspace, first: str, second: str, architecture: str | None, open_recipe: Callable[[str], Workspace]
) -> Comparison:
    """Nothing is written in another workdir."""

    def side(argument: str) -> Side:
        recipe, _, reference = argument.rpartition(":")
        if recipe and Path(recipe).expanduser().is_file():
            with error_context(recipe):
                other = open_recipe(recipe)
                return side_of(ScoreStore(Lineage(other)), argument, other.runs.resolve(reference))
        return side_in_other_workdir(workspace, argument) or side_in_this_recipe(workspace, argument, architecture)

    # Standard output is for the result, which may be JSON.
    with redirect_stdout(sys.stderr):
        sides = side(first), side(second)
    return Comparer(ScoreStore(Lineage(workspace)).suite, *sides).compare()
