"""What the recipe defines a run to be: its settings, its identity, and the record that it would start with."""

import json
from typing import Any

from data_prep.shards.manifest import Manifest
from data_prep.steps.custom.source import StepCode
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import (
    ORIGIN_IDENTITIES,
    ParentRecord,
    StageRecord,
    differences,
    mix_as_json,
    read_stage_record,
    with_new_keys,
)
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest
from recipes.expand.runs import CheckpointRef, Run, TrainRun
from recipes.schema.rlvr import Rlvr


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

    settings = json.loads(json.dumps(run.definition(has_optimizer_state, without_defaults)))
    if isinstance(run, TrainRun) and isinstance(run.probe, Rlvr) and run.probe.reward:
        with error_context(f"stages.{run.stage}.rlvr.reward"):
            settings["rlvr"]["reward"]["file"] = StepCode.of(run.probe.reward.file).content_digest()
    return settings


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


def changed_settings(lineage: Lineage, run: Run) -> list[str]:
    """One line for each setting of a started run that the recipe has changed. It needs no data."""
    if not (record := read_stage_record(lineage.workspace, run.name)):
        return []
    settings = settings_of(lineage, run)
    stored = stored_definition(lineage, run, record)
    return list(differences({key: stored.get(key) for key in settings}, settings))
