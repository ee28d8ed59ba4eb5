"""Compares a started run with the recipe: refuses a change, amends the run, or moves the old work aside."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.manifest import Manifest
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.console import echo
from midtrain.workdir.lineage import Lineage, is_same_source
from midtrain.workdir.sharing.prepared_sources import lost_origin
from midtrain.workdir.stage_record import (
    ORIGIN_IDENTITIES,
    ParentRecord,
    StageRecord,
    differences,
    has_results,
    mix_as_json,
    read_stage_record,
    with_new_keys,
)
from midtrain.workdir.steering.amendments import COURSE_KEYS, amended, can_change_course, with_new_course
from midtrain.workdir.steering.moving_aside import refuse_moving_a_base
from midtrain.workdir.steering.schedule import rates_in_words
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest
from recipes.expand.runs import CheckpointRef, Run


class Changed(MidtrainError):
    """The recipe now defines a started run otherwise. `changes` has one line for each difference."""

    def __init__(self, message: str, changes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changes = list(changes)


def is_finished(workspace: Workspace, run: Run) -> bool:
    """Whether the run's export exists, which is the last thing that it writes, and the recipe has no more steps."""
    if not workspace.layout.export(run.name).is_dir():
        return False
    record = read_stage_record(workspace, run.name) if can_change_course(run) else None
    return not record or record.length >= run.last_step


def last_saved_step(workspace: Workspace, run: Run) -> int:
    """The optimizer step from which the run would resume. It is 0 if the run has no checkpoint."""
    return max(saved_steps(workspace.layout.stage(run.name)), default=0)


def settings_of(lineage: Lineage, run: Run, without_defaults: bool = False) -> Json:
    """The part of the run's definition that needs no data, as it would be read back from JSON."""

    def has_optimizer_state(name: str) -> bool:
        try:
            return lineage.has_optimizer_state(name)
        except MidtrainError:
            # A base that is out of reach must not hide a change of a started run's other settings.
            if not (record := read_stage_record(lineage.workspace, run.name)):
                raise
            return record.definition["optimizer"]["state"] == "keep"

    return json.loads(json.dumps(run.definition(has_optimizer_state, without_defaults)))


def stored_definition(lineage: Lineage, run: Run, record: StageRecord) -> Json:
    """The definition that the recipe must agree with: the record's, with its amendments and with keys added since."""
    definition = with_present_names(lineage, run, record)
    if record.amendments:
        definition |= {"tokens": record.length * record.batch_tokens, "lr": record.stated_schedule.model_dump()}
    return with_new_keys(definition, settings_of(lineage, run), settings_of(lineage, run, without_defaults=True))


def with_present_names(lineage: Lineage, run: Run, record: StageRecord) -> Json:
    """The record's definition, in which each origin has the name that the same checkpoint has in the recipe now.

    The end of `main` becomes `main@step-60` when `main` is lengthened.
    """
    present = {(origin.name, step_of(lineage, origin)): str(origin) for origin in run.origins}
    names: dict[str, str] = {}
    # Most runs have no renamed origin, and need not read their origins' records.
    if record.definition[ORIGIN_IDENTITIES].keys() != set(present.values()):
        for name in record.origin_names & lineage.workspace.runs.training.keys():
            if parent := read_stage_record(lineage.workspace, name):
                steps = record.origin_steps(name, parent)
                names |= {stored: present.get((name, step), stored) for stored, step in steps.items()}

    def renamed(key: str, value: Any) -> Any:
        if key == ORIGIN_IDENTITIES:
            return {names.get(origin, origin): identity for origin, identity in value.items()}
        if isinstance(value, list):
            return [renamed("from", item) for item in value]
        return names.get(value, value) if key == "from" and isinstance(value, str) else value

    return {key: renamed(key, value) for key, value in record.definition.items()}


def step_of(lineage: Lineage, model: CheckpointRef) -> int | None:
    """The optimizer step of a model along its run. None for a base."""
    return (model.step or run.last_step) if (run := lineage.runs.get(model.name)) else None


def identity_of(lineage: Lineage, model: CheckpointRef) -> str:
    """Says which weights a base, a run's end or a checkpoint is. A run that has not started gives its future one.

    Later amendments and rewinds leave it as it is, unless they replace the model's step or one before it.
    """
    if not (run := lineage.runs.get(model.name)):
        return lineage.workspace.base_identity(model.name)
    record = read_stage_record(lineage.workspace, run.name) or new_stage_record(lineage, run)
    return record.identity_at(model.step or run.last_step)


def weights_key(lineage: Lineage, model: CheckpointRef) -> str:
    """The digest that names a model's scores. It differs wherever `identity_of` or the step does."""
    if not (record := read_stage_record(lineage.workspace, model.name)):
        return digest([identity_of(lineage, model), model.step, []])
    # Until a lengthened run is amended, its end is still the old one.
    return record.weights_key(model.step or min(record.length, step_of(lineage, model) or record.length))


def parent_records(workspace: Workspace, run: Run) -> dict[str, ParentRecord]:
    """Those of the run's origins that have been amended or rewound, as they count for the run."""
    parents = {}
    for name in {origin.name for origin in run.origins} & workspace.runs.training.keys():
        record = read_stage_record(workspace, name)
        if record and (record.amendments or record.rewinds or len(record.mixes) > 1):
            settings = workspace.runs.parent_at_start(run.stage, workspace.runs.training[name]).settings
            mix = list(settings.mix) if run.follows_parent_mix else []
            parents[name] = ParentRecord(settings.steps, settings.schedule, len(record.rewinds), mix)
    return parents


def new_stage_record(lineage: Lineage, run: Run) -> StageRecord:
    """The record that the run would be started with now."""
    workspace = lineage.workspace
    identities = {str(origin): identity_of(lineage, origin) for origin in run.origins}
    definition = settings_of(lineage, run) | {
        ORIGIN_IDENTITIES: identities,
        "tokenizer": workspace.tokenizer.fingerprint,
    }
    parents = parent_records(workspace, run)
    rewound_ancestors = lineage.rewound_ancestors(run)
    if not (training := workspace.runs.training.get(run.name)):
        return StageRecord(digest(definition), definition, parents=parents, rewound_ancestors=rewound_ancestors)
    shards = lineage.recipe_shards(training)
    mix = lineage.recipe_mix(training)
    content_hashes = {name: Manifest.read(folder).content_hash for name, folder in shards.items()}
    return StageRecord(
        identity=digest([definition, mix_as_json(mix), content_hashes]),
        definition=definition,
        mixes={0: mix},
        shards={name: str(folder.relative_to(workspace.root)) for name, folder in shards.items()},
        written_mix=mix_as_json(training.settings.mix),
        parents=parents,
        base_reads=lineage.base_reading.taken_over(training, shards),
        rewound_ancestors=rewound_ancestors,
    )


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


def changed_settings(lineage: Lineage, run: Run) -> list[str]:
    """One line for each setting of a started run that the recipe has changed. It needs no data."""
    if not (record := read_stage_record(lineage.workspace, run.name)):
        return []
    settings = settings_of(lineage, run)
    stored = stored_definition(lineage, run, record)
    return list(differences({key: stored.get(key) for key in settings}, settings))


@contextmanager
def restarting(workspace: Workspace, stages: Sequence[str]) -> Iterator[None]:
    """Moves the work of those stages and their descendants aside, and back again if the block raises."""
    aside = workspace.layout.restarted(datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
    # Descendants come first, so that a kill leaves no run without its parent.
    runs = workspace.runs.with_descendants(stages)[::-1]
    names = dict.fromkeys(name for run in runs for name in (run.stage, run.name))
    folders = [folder for folder in map(workspace.layout.stage, names) if folder.is_dir()]
    refuse_moving_a_base(workspace, folders, "--restart")
    for folder in folders:
        aside.mkdir(parents=True, exist_ok=True)
        folder.rename(aside / folder.name)
    if folders:
        workspace.forget_started_runs()
    try:
        yield
    except BaseException:
        for folder in reversed(folders):
            (aside / folder.name).rename(folder)
        if folders:
            aside.rmdir()
        raise
    for folder in folders:
        echo(f"{folder.name}: its work was moved to {aside / folder.name}.")
