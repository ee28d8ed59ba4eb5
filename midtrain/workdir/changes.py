"""Compares a started run with the recipe: refuses a change, or amends the run."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.manifest import Manifest
from midtrain.workdir.definitions import changed_settings, new_stage_record, stored_definition
from midtrain.workdir.lineage import Lineage, is_same_source
from midtrain.workdir.run_state import is_finished, last_saved_step
from midtrain.workdir.sharing.prepared_sources import lost_origin
from midtrain.workdir.stage_record import (
    StageRecord,
    differences,
    has_results,
    mix_as_json,
    read_stage_record,
)
from midtrain.workdir.steering.amendments import COURSE_KEYS, amended, can_change_course, with_new_course
from midtrain.workdir.steering.moving_aside import refuse_moving_a_base
from midtrain.workdir.steering.schedule import rates_in_words
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import Run


class Changed(MidtrainError):
    """The recipe now defines a started run otherwise. `changes` has one line for each difference."""

    def __init__(self, message: str, changes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changes = list(changes)


def data_changes(workspace: Workspace, old: StageRecord, new: StageRecord) -> list[str]:
    """One line for each source of both records whose training documents differ, or whose old shards are gone."""
    changes = []
    for name in sorted(old.shards.keys() & new.shards.keys()):
        old_shards = workspace.root / old.shards[name]
        new_shards = workspace.root / new.shards[name]
        if not old_shards.is_dir():
            changes.append(f"sources.{name}: the shards that it was reading, {old_shards}, are gone")
        elif not is_same_source(old_shards, new_shards):
            old_dataset = TokenizedDataset(old_shards)
            tokens = f"{old_dataset.tokens:,} tokens, now {TokenizedDataset(new_shards).tokens:,}"
            change = f"sources.{name}: its training documents changed ({tokens})"
            if loss := lost_origin(workspace.recipe.sources[name], old_shards):
                change = f"sources.{name}: {loss}"
            elif old_dataset.manifest.definition is None and workspace.build(name).history.has_mended_parts:
                change += (
                    ". If its files were only moved or touched, the cause is that midtrain 0.1.0 read them otherwise. "
                    "Then run that version's `prepare` once, and this command again"
                )
            changes.append(change)
    return changes


def kept_shards(workspace: Workspace, old: StageRecord, new: StageRecord) -> dict[str, str]:
    """The shards that a started run goes on with: its old ones, unless just the same documents are in a new build."""

    def has_same_documents(name: str) -> bool:
        old_manifest = Manifest.read(workspace.root / old.shards[name])
        return old_manifest.has_same_documents(Manifest.read(workspace.root / new.shards[name]))

    taken = {name: folder for name, folder in new.shards.items() if name not in old.shards or has_same_documents(name)}
    return old.shards | taken


def refuse_unrecorded(workspace: Workspace, run: Run) -> None:
    """Raises `Changed` if the run has results and no `stage.json`, since they could be of any settings."""
    path = workspace.layout.stage_record(run.name)
    # The record is written before any result, so in this order a run that is just starting is not refused.
    if has_results(workspace.layout, run.name) and not path.is_file():
        raise Changed(
            f"Stage '{run.name}' has results, and {path}, which says how they were made, is gone. Restore it, "
            f"or use --restart {run.stage} to move its work aside and begin again.",
            ["its stage.json is gone"],
        )


def refuse_half_rewound(run: Run, record: StageRecord) -> None:
    if record.is_rewinding:
        rewind = record.rewinds[-1]
        remedy = f"`midtrain rewind RECIPE {run.name} --step {rewind.step}` completes it"
        raise Changed(f"A rewind of '{run.name}' was interrupted. {remedy}.", [f"a rewind was interrupted: {remedy}"])


def check_or_amend(lineage: Lineage, run: Run, amend: bool) -> StageRecord | None:
    """The record that a started run goes on with, or None if it has not started. It writes nothing.

    Raises `Changed` if the recipe differs from the record, unless `amend` is set and an amendment can take that.
    """
    workspace = lineage.workspace
    refuse_unrecorded(workspace, run)
    if not (old := read_stage_record(workspace, run.name)):
        return None
    refuse_half_rewound(run, old)
    new = new_stage_record(lineage, run)
    changes = list(differences(stored_definition(lineage, run, old), new.definition))
    changes += data_changes(workspace, old, new)
    is_amendable = all(is_course_change(run, change) for change in changes)
    step = last_saved_step(workspace, run)
    # A source that joins a bucket later, or shrinks, leaves a started run's shares as they are, unless it is amended.
    takes_new_shares = amend and step < run.last_step and not is_finished(workspace, run)
    if not run.follows_parent_mix and (old.written_mix != new.written_mix or takes_new_shares):
        mix_changes = list(differences(mix_as_json(old.mix), mix_as_json(new.mix), "mix"))
        if mix_changes and old.written_mix != new.written_mix:
            mix_changes = list(differences(old.written_mix, new.written_mix, "mix shares"))
        changes += mix_changes
    # After a rewind, the amendments of abandoned steps are still to come. `--amend` brings them forward.
    is_brought_forward = amend and old.is_amended_after(step)
    if not changes and not is_brought_forward:
        shards = kept_shards(workspace, old, new)
        return replace(old, shards={name: shards[name] for name in old.shards})

    obstacle = obstacle_to_amending(workspace, run, old) if is_amendable else None
    if is_amendable and not obstacle and amend:
        if step == old.length:
            refuse_moving_a_base(workspace, [workspace.layout.export(run.name)], "--amend")
        record = amended(old, workspace.runs.training[run.name].settings, new.mix, step)
        base_reads = {name: reads for name, reads in new.base_reads.items() if name not in old.shards} | old.base_reads
        shards = kept_shards(workspace, old, new)
        return replace(record, shards=shards, written_mix=new.written_mix, base_reads=base_reads)

    if amend and not is_amendable:
        obstacle = "it takes only a training stage's mix, tokens and lr, and the mix of an arm or a probe"
    if amend:
        changes.append(f"--amend cannot apply, because {obstacle}")
    remedy = f"use --amend to take it from step {step + 1} on, " if is_amendable and not obstacle else ""
    raise Changed(
        f"Stage '{run.name}' was started with another definition:\n  " + "\n  ".join(changes) + "\n"
        f"Undo the change, {remedy}or use --restart {run.stage} to move its work aside and begin again.",
        changes,
    )


def is_course_change(run: Run, change: str) -> bool:
    """Whether a line of `differences` is on the length or the learning rate of a run that can be amended in those."""
    return can_change_course(run) and re.split("[.:]", change)[0] in COURSE_KEYS


def obstacle_to_amending(workspace: Workspace, run: Run, record: StageRecord) -> str | None:
    """A clause on why the run cannot go on to the recipe's length from where it stands, or None if it can."""
    step = last_saved_step(workspace, run)
    is_exported = workspace.layout.export(run.name).is_dir()
    steps_taken = record.length if is_exported else step
    if run.last_step < steps_taken:
        return (
            f"the stage has taken {steps_taken} steps, and tokens asks for {run.last_step}. "
            "`midtrain rewind` goes back to a checkpoint"
        )
    if run.last_step == steps_taken == record.length:
        return "the stage has no steps left"
    if step < steps_taken:
        return f"its last checkpoint, of step {steps_taken}, is gone"
    return None


def record_once_amended(lineage: Lineage, run: Run) -> StageRecord | None:
    """The record that `--amend` would give a run whose length or learning rate has changed, if it can take that."""
    if changed_settings(lineage, run):
        with suppress(Changed):
            return check_or_amend(lineage, run, amend=True)
    return None


def remark_on_changed_settings(lineage: Lineage, run: Run) -> str | None:
    """For `plan`: how a started run differs from the recipe, and what it takes to go on."""
    workspace = lineage.workspace
    if not (record := read_stage_record(workspace, run.name)):
        return None
    step = last_saved_step(workspace, run)
    if not (changes := changed_settings(lineage, run)):
        if not any(amendment.piece for amendment in record.amendments) or step >= run.last_step:
            return None
        return f"'{run.name}' has been amended. {rates_in_words(record.schedule, step)}"
    listed = "; ".join(changes)
    if obstacle_to_amending(workspace, run, record) or not all(is_course_change(run, change) for change in changes):
        return f"'{run.name}' ran with other settings, so `run` needs --restart: {listed}."
    schedule = with_new_course(record, workspace.runs.training[run.name].settings, step).schedule
    rates = f" {rates_in_words(schedule, step)}" if step < run.last_step else ""
    return f"'{run.name}' ran with other settings, which --amend takes from step {step + 1}: {listed}.{rates}"
