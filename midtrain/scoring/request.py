"""The models that `eval` or `compare` is asked about: what each argument stands for, and whether it can be scored."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from data_prep.remote.store import is_remote
from megatron_ext.checkpoint.needed_steps import remove_mark, write_marks
from midtrain.scoring.held_steps import FOR_EVAL
from midtrain.scoring.outside import outside_name, with_outside_models
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.branching.kept import is_kept, kept_in_words
from midtrain.workdir.changes import check_or_amend
from midtrain.workdir.hub import is_hub_id
from midtrain.workdir.large_logits import require_stated_settings
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import CheckpointRef

IN_A_WORKDIR = re.compile(r"(?P<root>.*)/stages/(?P<name>[^/]+)(/hf|/checkpoints/step-(?P<step>\d+))?")


def model_in_workdir(folder: Path) -> tuple[Path, CheckpointRef] | None:
    """The workdir and the model, if the folder is a stage's own, its export or one of its checkpoints."""
    if not (match := IN_A_WORKDIR.fullmatch(str(folder.resolve()))):
        return None
    return Path(match["root"]), CheckpointRef(match["name"], int(match["step"] or 0) or None)


@dataclass(frozen=True)
class Request:
    workspace: Workspace
    """The recipe's, with each model from outside as a further base."""
    models_by_argument: dict[str, list[CheckpointRef]]
    """A stage with seeds stands for several."""
    labels: dict[CheckpointRef, str]
    """Every model once, with the name that tables give it."""


def own_models(workspace: Workspace, argument: str) -> list[CheckpointRef] | None:
    """The recipe's models that an argument names, or None if it is the location of another. A name beats a folder."""
    runs = workspace.runs
    names = {*runs.bases, *(name for run in runs.by_name.values() for name in (run.name, run.group, run.stage))}
    if argument.partition("@")[0] in names:
        return runs.resolve(argument, f"'{argument}'")
    folder = Path(argument).expanduser()
    if folder.is_dir():
        root, model = model_in_workdir(folder) or (None, None)
        is_own = model and root == workspace.root.resolve() and model.name in {*runs.by_name, *runs.bases}
        return runs.resolve(str(model), f"'{argument}'") if is_own else None
    if is_remote(argument) or ("/" in argument and is_hub_id(argument)):
        return None
    if "/" in argument or folder.exists():
        raise MidtrainError(f"'{argument}': there is no such folder.")
    return runs.resolve(argument, "model")


def request_for(workspace: Workspace, arguments: Sequence[str], architecture: str | None = None) -> Request:
    """Resolves the arguments. Without any, they are the bases and every finished run that is no arm."""
    if not arguments:
        finished = (run for run in workspace.runs.by_name.values() if not run.is_arm and is_finished(workspace, run))
        arguments = [*workspace.runs.bases, *(run.name for run in finished)]
    if not arguments:
        raise MidtrainError("base: the recipe has none, so there is no model to score.")
    models_by_argument = {}
    labels: dict[CheckpointRef, str] = {}
    locations = {}
    for argument in arguments:
        if models := own_models(workspace, argument):
            labels |= {model: str(model) for model in models}
        else:
            folder = Path(argument).expanduser()
            locations[argument] = str(folder.resolve()) if folder.is_dir() else argument
            models = [CheckpointRef(outside_name(locations[argument]))]
            labels[models[0]] = argument
        models_by_argument[argument] = models
    workspace = with_outside_models(workspace, locations, architecture)
    require_stated_settings(workspace, [model.name for model in labels], trains=False)
    return Request(workspace, models_by_argument, labels)


def refuse_unscorable(scores: ScoreStore, model: CheckpointRef) -> None:
    """Refuses a run's model that is not on disk, unless all of its scores are."""
    workspace = scores.workspace
    if not (run := workspace.runs.by_name.get(model.name)):
        return
    if workspace.has_all_data():
        check_or_amend(scores.lineage, run, amend=False)
    if not model.step and not is_finished(workspace, run):
        raise MidtrainError(
            f"'{model}' has not finished, and nothing is trained here. {kept_in_words(workspace, run.name)}"
        )
    if model.step and not is_kept(workspace, model) and not (scores.can_look_up() and scores.has_all_scores(model)):
        raise MidtrainError(
            f"'{run.name}' has no checkpoint of step {model.step}. {kept_in_words(workspace, run.name)}"
        )


def release(workspace: Workspace, model: CheckpointRef) -> None:
    if model.step:
        remove_mark(workspace.layout.needed_steps(model.name), model.step, FOR_EVAL)


@contextmanager
def holding(workspace: Workspace, models: Sequence[CheckpointRef]) -> Iterator[None]:
    """Keeps a running job from pruning these checkpoints, until each is scored or the block raises."""
    try:
        for model in models:
            if model.step:
                write_marks(workspace.layout.needed_steps(model.name), [(model.step, FOR_EVAL)], replaced=[])
        yield
    except BaseException:
        for model in models:
            release(workspace, model)
        raise
