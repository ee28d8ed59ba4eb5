"""Where the recipe or its files have moved on since a source was prepared, a stage ran or a model was scored."""

import contextlib
from collections.abc import Iterable

from midtrain.graph.evaluate import Evaluator
from midtrain.workdir.changes import Changed, changed_settings, check_or_amend, identity_of
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import StageRecord, differences, mix_as_written, read_pin
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import CheckpointRef, Run, TrainRun


def source_state(workspace: Workspace, name: str) -> tuple[str, str]:
    """A word for the table, and what to say below it."""
    if not (workspace.root / "data" / name / "manifest.json").is_file():
        return "to do", ""
    try:
        build = workspace.build(name)
        if build.done:
            return "prepared", ""
        if damage := build.damage:
            return "damaged", f"{damage} `prepare` builds it again."
        if build.history.released_shards():
            return "to check", "an earlier midtrain prepared it. `prepare` searches it for what that missed."
        last = build.builds.pointed_at()
        if not last or not build.history.is_made_of_inputs(last):
            return (
                "changed",
                "its files or settings have changed since it was prepared, or its files were moved or touched.",
            )
        return "to check", "what is scored, or another source, has changed. `prepare` searches it again."
    except MidtrainError as error:
        return "unknown", str(error)


def changed_inputs(workspace: Workspace, pin: StageRecord) -> list[str]:
    """The sources whose files or settings are not those that a stage's shards were made of."""
    changed = []
    for name, folder in pin.shards.items():
        with contextlib.suppress(MidtrainError):
            build = workspace.root / folder
            if (
                name in workspace.recipe.sources
                and build.is_dir()
                and not workspace.build(name).history.is_made_of_inputs(build)
            ):
                changed.append(name)
    return changed


def stage_changes(lineage: Lineage, step: Run) -> list[str]:
    """How a started stage differs from the recipe's. Nothing is said of what is out of reach."""
    workspace = lineage.workspace
    if not (pin := read_pin(workspace, step.name)):
        return []
    try:
        check_or_amend(lineage, step, amend=False)
        return []
    except Changed as error:
        return error.changes
    except MidtrainError:
        # Until the data is prepared, the documents themselves cannot be compared.
        changes = [
            f"sources.{name}: its files or settings changed (`prepare` shows whether its documents did)"
            for name in changed_inputs(workspace, pin)
        ]
        changes += [
            f"sources.{name}: the shards that it was reading are gone"
            for name, folder in pin.shards.items()
            if not (workspace.root / folder).is_dir()
        ]
    if isinstance(step, TrainRun):
        changes += differences(pin.written_mix, mix_as_written(list(step.settings.mix)), "mix shares")
    with contextlib.suppress(MidtrainError):
        changes += changed_settings(lineage, step)
        for origin in (origin for origin in step.origins if origin.name in workspace.steps.bases):
            if pin.definition["identity of"].get(str(origin)) not in (None, identity_of(lineage, origin)):
                changes.append(f"{origin}: its weights or config changed")
    return changes


def outdated_scores(lineage: Lineage, models: Iterable[CheckpointRef]) -> str | None:
    """In words, which of these scored models lack a score that the recipe now asks for."""
    if not (models := list(models)):
        return None
    try:
        evaluator = Evaluator(lineage, None)
        outdated = [str(model) for model in models if not evaluator.is_scored(model)]
    except MidtrainError:
        return "These scores may be of other texts than the recipe's. That can be told once the sources are prepared."
    names = ", ".join(outdated)
    return (
        f"The evaluations or the model have changed since these were scored: {names}. `run` scores them."
        if names
        else None
    )
