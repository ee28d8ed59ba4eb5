"""Reading the decisions that a workdir holds, for display, and telling which of them are outdated."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from evals.stats.records import GuardCheck, ProbeResult, Proposal, Record, SavedDecisions, Verdict
from midtrain.experiments.base import Decision, outdated_path
from midtrain.experiments.conflicts import read_conflicts
from midtrain.experiments.criteria import changed_sections, why_changed
from midtrain.experiments.decisions import all_decisions
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import read_foreign_json, read_json


class ProbeFile(Record):
    """The content of `probe.json`."""

    models: dict[str, ProbeResult]


class GuardsFile(Record):
    """The content of `guards.json`."""

    guards: list[GuardCheck]


def read_files[Content](
    names: Iterable[str], path_of: Callable[[str], Path], content_type: type[Content]
) -> dict[str, Content]:
    """Returns the content of one file in the folder of each of those stages or runs that has it, outdated or not."""
    contents = {}
    for name in names:
        path = path_of(name)
        if path.is_file():
            content = read_foreign_json(path)
        elif (path := outdated_path(path)).is_file():
            content = read_json(path)["decision"]
        else:
            continue
        try:
            contents[name] = TypeAdapter(content_type).validate_python(content)
        except ValidationError:
            raise MidtrainError(f"{path} is damaged. Delete it, and `midtrain report` writes it again.") from None
    return contents


def read_decisions(workspace: Workspace) -> SavedDecisions:
    """Returns the decisions as they were last written, those of `outdated_decisions` too. It needs no scores."""
    layout = workspace.layout
    stages = workspace.recipe.stages
    arms = {run.name for run in workspace.runs.training.values() if run.is_arm}
    runs = [name for name in workspace.runs.by_name if name not in arms]
    return SavedDecisions(
        verdicts=read_files(stages, layout.verdicts, dict[str, Verdict]),
        conflicts=read_conflicts(workspace),
        proposals=read_files(stages, layout.mix_fit, Proposal),
        probes={name: file.models for name, file in read_files(stages, layout.probe_results, ProbeFile).items()},
        guards={name: file.guards for name, file in read_files(runs, layout.guards, GuardsFile).items()},
    )


def why_outdated(decision: Decision, scores: ScoreStore, changes: dict[str, str]) -> str | None:
    if not decision.path.is_file():
        set_aside = outdated_path(decision.path)
        return read_json(set_aside)["reason"] if set_aside.is_file() else None
    return why_changed(decision.workspace, decision.name, changes) or decision.waiting_for(scores)


def outdated_decisions(scores: ScoreStore) -> dict[str, str]:
    """Returns a sentence for each of `read_decisions` that does not follow from the recipe and its scores any more.

    They are by experiment, by probe, or for guards by run.
    """
    workspace = scores.workspace
    changes = {}
    with suppress(MidtrainError):
        changes = changed_sections(workspace)
    reasons = {}
    for decision in all_decisions(workspace):
        if workspace.runs.is_arm(decision.name):
            continue
        try:
            reason = why_outdated(decision, scores, changes)
        except MidtrainError as error:
            reason = f"it cannot be checked against the recipe: {error}"
        if reason:
            reasons[decision.name] = reason
    return reasons
