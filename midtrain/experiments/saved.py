"""Reading the decisions that a workdir holds, for display. It needs no scores, tokenizer or data."""

from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from evals.stats.records import GuardCheck, ProbeResult, Proposal, Record, SavedDecisions, Verdict
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import read_foreign_json


class ProbeFile(Record):
    """The content of `probe.json`."""

    models: dict[str, ProbeResult]


class GuardsFile(Record):
    """The content of `guards.json`."""

    guards: list[GuardCheck]


def read_files[Content](
    names: Iterable[str], path_of: Callable[[str], Path], content_type: type[Content]
) -> dict[str, Content]:
    """Returns the content of one file in the folder of each of those stages or runs that has it."""
    contents = {}
    for name in names:
        path = path_of(name)
        if not path.is_file():
            continue
        try:
            contents[name] = TypeAdapter(content_type).validate_python(read_foreign_json(path))
        except ValidationError:
            raise MidtrainError(f"{path} is damaged. Delete it, and `midtrain report` writes it again.") from None
    return contents


def read_decisions(workspace: Workspace) -> SavedDecisions:
    """Returns the decisions as they were last written, which may be under an earlier recipe."""
    layout = workspace.layout
    stages = workspace.recipe.stages
    arms = {run.name for run in workspace.runs.training.values() if run.is_arm}
    runs = [name for name in workspace.runs.by_name if name not in arms]
    return SavedDecisions(
        verdicts=read_files(stages, layout.verdicts, dict[str, Verdict]),
        proposals=read_files(stages, layout.mix_fit, Proposal),
        probes={name: file.models for name, file in read_files(stages, layout.sft_probe, ProbeFile).items()},
        guards={name: file.guards for name, file in read_files(runs, layout.guards, GuardsFile).items()},
    )
