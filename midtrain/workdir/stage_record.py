"""`stage.json`: the record of what a run was started with. From its first step on, the recipe must agree with it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

from data_prep.build.builds import sound_copy_of
from megatron_ext.checkpoint.stage_folder import last_metrics, saved_steps
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, read_json, write_json
from recipes.schema.mix import MixPoint

EARLIER_VALUES: Json = {}
"""For each key added since a release whose default changes results: the value that does what that release did."""


@dataclass(frozen=True)
class StageRecord:
    """The content of `stage.json`. The field names are the file's keys."""

    identity: str
    """A digest of the definition, the first mix and the data. Descendants and score files refer to the run by it."""
    definition: Json
    """The settings that decide the result, with the identities of the origins and the tokenizer."""
    mixes: dict[int, list[MixPoint]] = field(default_factory=dict)
    """The first mix and each amended one, by the number of steps taken before it came into force."""
    shards: dict[str, str] = field(default_factory=dict)
    """The folder of shards that it reads of each source, relative to the workdir."""
    written_mix: Json = field(default_factory=dict)
    """The newest mix as the recipe had it, before its buckets were resolved into sources."""
    skips: dict[str, dict[int, str]] = field(default_factory=dict)
    """The files that list the documents to leave out: by source, then by the number of steps taken before."""
    released_order: bool = False
    """Whether it reads its sources in the order of the first release."""

    @property
    def mix(self) -> list[MixPoint]:
        """The newest mix, by source. It is empty for a run that reads no data."""
        return self.mixes[max(self.mixes)] if self.mixes else []


def has_results(workspace: Workspace, name: str) -> bool:
    """Whether the named run has a checkpoint, an export, or the metrics of a step."""
    layout = workspace.layout
    return bool(saved_steps(layout.stage(name)) or layout.export(name).is_dir() or last_metrics(layout.stage(name)))


def read_stage_record(workspace: Workspace, name: str) -> StageRecord | None:
    """The named run's record, or None if the run has not taken a step, and so has nothing to lose."""
    layout = workspace.layout
    if not layout.stage_record(name).is_file() or not has_results(workspace, name):
        return None
    saved = read_json(layout.stage_record(name))
    return StageRecord(
        identity=saved["identity"],
        definition=saved["definition"],
        mixes={int(step): [MixPoint(**point) for point in points] for step, points in saved["mixes"].items()},
        shards=saved["shards"],
        written_mix=saved["written_mix"],
        skips={
            source: {int(step): file for step, file in files.items()}
            for source, files in saved.get("skips", {}).items()
        },
        released_order=saved.get("released_order", True),
    )


def write_stage_record(workspace: Workspace, name: str, record: StageRecord) -> None:
    write_json(workspace.layout.stage_record(name), asdict(record))


def replace_damaged_builds(workspace: Workspace) -> None:
    """Points each run whose shards are damaged at a whole build of the same documents, if there is one."""
    sound_copy = cache(sound_copy_of)
    for path in workspace.layout.stage_records():
        name = path.parent.name
        if record := read_stage_record(workspace, name):
            builds = {source: sound_copy(workspace.root / folder) for source, folder in record.shards.items()}
            shards = {source: str(build.relative_to(workspace.root)) for source, build in builds.items()}
            if shards != record.shards:
                write_stage_record(workspace, name, replace(record, shards=shards))


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """One line for each leaf in which two JSON values differ, such as `lr.peak: was 0.001, now 0.002`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key}: was {json.dumps(old)}, now {json.dumps(new)}"


def mix_as_json(points: list[MixPoint] | tuple[MixPoint, ...]) -> Json:
    """A mix as a recipe spells it, such as `{"0%": {"web": 0.5, "math": 0.5}}`."""
    return {f"{100 * point.at:g}%": point.weights | ({"hold": True} if point.hold else {}) for point in points}


def with_new_keys(stored: Json, current: Json, non_default: Json, earlier: Json = EARLIER_VALUES) -> Json:
    """A stored definition, completed with the keys that did not exist when it was written.

    `current` is the recipe's definition, and `non_default` holds those of its keys that are not at their default. A
    missing key gets its value in `earlier`, or else its default. A key that the recipe sets otherwise stays missing,
    and so shows as a difference.
    """
    completed = dict(stored)
    for key, value in current.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            completed[key] = with_new_keys(stored[key], value, non_default.get(key) or {}, earlier.get(key, {}))
        elif key not in stored and key in earlier:
            completed[key] = earlier[key]
        elif key not in stored and key not in non_default:
            completed[key] = value
    return completed
