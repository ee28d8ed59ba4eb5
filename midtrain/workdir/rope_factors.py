"""The LongRoPE factors that a search has found. All seeds of a stage share them, so that they can be averaged."""

from pathlib import Path

from midtrain.workdir.workspace import Workspace
from midtrain_common.files import digest
from midtrain_common.spares import read_json_or_spare
from recipes.expand.runs import TrainRun
from recipes.schema.rope import Rope


def search_key(run: TrainRun) -> str:
    """A digest of the settings that the search depends on. It is stored with the factors."""
    return digest(run.settings.model_dump(mode="json", include={"rope", "seq_len", "parent"}))


def find_factors(workspace: Workspace, run: TrainRun) -> Path | None:
    """The file of factors that was searched for these settings: the run's own, or else that of another seed."""
    for candidate in (run, *workspace.runs.named(run.stage)):
        path = workspace.layout.longrope_factors(candidate.name)
        if path.is_file() and read_json_or_spare(path)["key"] == search_key(run):
            return path
    return None


def resolved_rope(workspace: Workspace, run: TrainRun) -> Rope | None:
    """The run's `rope` settings, with the searched factors filled in if there are any yet."""
    rope = run.settings.rope
    if rope and rope.needs_search and (path := find_factors(workspace, run)):
        return rope.model_copy(update={"long_factor": read_json_or_spare(path)["long_factor"]})
    return rope
