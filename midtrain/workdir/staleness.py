"""The state of each source and run, and how the recipe or its files have changed since. Nothing here writes."""

import contextlib
from typing import Literal, NamedTuple

from data_prep.build.builds import Builds
from megatron_ext.checkpoint.record import find_missing
from megatron_ext.checkpoint.stage_folder import last_metrics
from midtrain.workdir.changes import Changed, check_or_amend
from midtrain.workdir.definitions import changed_settings, identity_of
from midtrain.workdir.lineage import Lineage, is_same_source
from midtrain.workdir.misplaced import misplaced_export
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.sharing.prepared_sources import lost_origin
from midtrain.workdir.stage_record import (
    ORIGIN_IDENTITIES,
    StageRecord,
    differences,
    has_results,
    mix_as_json,
    read_stage_record,
)
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import Run

RunState = Literal["to do", "started", "done", "changed"]


class SourceState(NamedTuple):
    """A source's state, as `status` shows it."""

    word: Literal["to do", "prepared", "damaged", "changed", "to check", "unknown"]
    explanation: str = ""


def source_state(workspace: Workspace, name: str) -> SourceState:
    if not workspace.layout.manifest(name).is_file():
        return SourceState("to do")
    try:
        build = workspace.build(name)
        if workspace.is_done(build):
            return SourceState("prepared")
        if damage := build.damage:
            return SourceState("damaged", f"{damage} `prepare` builds it again.")
        if build.history.released_shards():
            explanation = "an earlier midtrain prepared it. `prepare` searches it for what that missed."
            return SourceState("to check", explanation)
        last_shards = build.builds.pointed_at()
        if not last_shards or not build.history.is_made_of_inputs(last_shards):
            explanation = (
                "its files or settings have changed since it was prepared, or its files were moved or touched."
            )
            return SourceState("changed", explanation)
        return SourceState("to check", "what is scored, or another source, has changed. `prepare` searches it again.")
    except MidtrainError as error:
        return SourceState("unknown", str(error))


def older_document_note(workspace: Workspace, name: str) -> str | None:
    """A note if a prepared source's documents are not those that today's code makes, or that started runs read."""
    build = workspace.build(name)
    other_build = build.source.prepared_build
    for shards in build.in_use:
        loss = lost_origin(build.source, shards)
        if loss and workspace.is_done(build) and not is_same_source(shards, build.shards):
            return f"'{name}' now has other documents than started stages read, which cannot go on: {loss}."
    if other_build and build.in_use and other_build != Builds(other_build.parent).pointed_at():
        return (
            f"'{name}' keeps the build that started stages began with, and {other_build.parent} has a newer one. "
            "To read that, give the source another name."
        )
    if workspace.is_done(build) and build.history.has_lost_documents(build.shards):
        return (
            f"'{name}' was read again, and gave other documents than started stages read. Those stages keep "
            "theirs, and the same ones are held out. A new stage reads the new documents, from a new epoch."
        )
    if build.history.caches != build.history.newest_caches:
        return (
            f"'{name}' keeps the documents that an earlier midtrain made of it, because started stages read "
            "them. CHANGELOG.md says what has been mended since. To make them anew, give the source another name."
        )
    return None


def changed_inputs(workspace: Workspace, record: StageRecord) -> list[str]:
    """The sources whose files or settings are no longer those that a run's shards were made of."""
    changed = []
    for name, folder in record.shards.items():
        shards = workspace.root / folder
        if name in workspace.recipe.sources and shards.is_dir():
            with contextlib.suppress(MidtrainError):
                if not workspace.build(name).history.is_made_of_inputs(shards):
                    changed.append(name)
    return changed


def run_changes(lineage: Lineage, run: Run) -> list[str]:
    """One line for each difference between a started run and the recipe, or else one for its changed ancestors."""
    if not has_results(lineage.workspace.layout, run.name):
        return []
    if changes := definition_changes(lineage, run):
        return changes
    ancestors = [ancestor for ancestor in lineage.workspace.runs.needed_for([run.name]) if ancestor.name != run.name]
    stages = dict.fromkeys(ancestor.stage for ancestor in ancestors if definition_changes(lineage, ancestor))
    return [f"it descends from {', '.join(stages)}, which changed"] if stages else []


def definition_changes(lineage: Lineage, run: Run) -> list[str]:
    """One line for each difference between a run's own record and the recipe, as far as this machine can tell."""
    record = read_stage_record(lineage.workspace, run.name)
    try:
        check_or_amend(lineage, run, amend=False)
    except Changed as error:
        return error.changes
    except MidtrainError:
        return changes_without_data(lineage, run, record) if record else []
    return []


def changes_without_data(lineage: Lineage, run: Run, record: StageRecord) -> list[str]:
    """The differences that can be told while the data is not prepared, and documents cannot be compared."""
    workspace = lineage.workspace
    changes = []
    for name in changed_inputs(workspace, record):
        loss = lost_origin(workspace.recipe.sources[name], workspace.root / record.shards[name])
        cause = loss or "its files or settings changed (`prepare` shows whether its documents did)"
        changes.append(f"sources.{name}: {cause}")
    changes += [
        f"sources.{name}: the shards that it was reading are gone"
        for name, folder in record.shards.items()
        if not (workspace.root / folder).is_dir()
    ]
    if (training := workspace.runs.training.get(run.name)) and record.is_mix_rewritten(training):
        changes += differences(record.written_mix, mix_as_json(training.settings.mix), "mix shares")
    # The base may be out of reach too.
    with contextlib.suppress(MidtrainError):
        changes += changed_settings(lineage, run)
        for origin in run.origins:
            recorded = record.definition[ORIGIN_IDENTITIES].get(str(origin))
            if origin.name in workspace.runs.bases and recorded not in (None, identity_of(lineage, origin)):
                changes.append(f"{origin}: its weights or config changed")
    return changes


def run_state(lineage: Lineage, run: Run) -> RunState:
    if run_changes(lineage, run):
        return "changed"
    if is_finished(lineage.workspace, run):
        return "done"
    return "started" if last_metrics(lineage.workspace.layout.stage(run.name)) else "to do"


def export_damage(workspace: Workspace, run: Run) -> str | None:
    """A message if a finished run's export lacks a file or has one of the wrong size, or is another run's."""
    export = workspace.layout.export(run.name)
    if not is_finished(workspace, run):
        return None
    if missing := find_missing(export):
        return f"{missing} Delete {export}, and run again to redo it."
    return misplaced_export(workspace, run.name)
