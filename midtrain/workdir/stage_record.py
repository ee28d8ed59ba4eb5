"""`stage.json`: the record of what a run was started with. From its first step on, the recipe must agree with it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from data_prep.build.builds import sound_copy_of
from data_prep.loader.sampler import LeftOut
from data_prep.shards.spans import Spans
from megatron_ext.checkpoint.record import Read
from megatron_ext.checkpoint.stage_folder import last_metrics, saved_steps
from midtrain.workdir.layout import Layout
from midtrain_common.files import Json, digest
from midtrain_common.spares import read_json_or_spare, write_json_with_spare
from recipes.expand.runs import TrainRun
from recipes.schema.mix import MixPoint
from recipes.schema.schedule_pieces import AmendedSchedule, SchedulePiece
from recipes.schema.training import Schedule

if TYPE_CHECKING:
    from midtrain.workdir.workspace import Workspace

EARLIER_VALUES: Json = {}
"""For each key added since a release whose default changes results: the value that does what that release did."""
ORIGIN_IDENTITIES = "identity of"
"""The key of a definition under which the identities of the run's origins stand."""


@dataclass(frozen=True)
class Amendment:
    """What `--amend` changed. If that includes the mix, the record's `mixes` has it under the same step."""

    step: int
    """The number of steps taken before it came into force."""
    length: int
    """The run's number of steps from then on."""
    stated_schedule: AmendedSchedule | Schedule
    """The schedule as the recipe had it from then on."""
    piece: SchedulePiece | None
    """The learning rate from then on. None if it goes on as it was."""


@dataclass(frozen=True)
class Rewind:
    """One `midtrain rewind`."""

    step: int
    """The step that the run went back to."""
    last_step: int
    """The last step that it had taken."""
    skipped_steps: list[tuple[int, int]]
    """The first and last of each range of steps whose batches are left out, as they were numbered before."""
    left_out: dict[str, list[tuple[int, int]]]
    """The sequences of those batches, as half-open ranges of places in each source's order."""
    descendants: list[str]
    """The runs that had started from abandoned checkpoints, and were moved aside too."""
    is_complete: bool
    """Whether all abandoned work has been moved. Until then the run must not go on."""


@dataclass(frozen=True)
class ParentRecord:
    """A training run, as a run that starts from it found it."""

    length: int
    schedule: AmendedSchedule | Schedule
    rewinds: int = 0
    """How often it had been rewound. What later rewinds leave out must not change its descendant's batches."""
    mix: list[MixPoint] = field(default_factory=list)
    """For a sweep's branch: the mix of the run's whole length, with its amendments."""


@dataclass(frozen=True, order=True)
class RewoundAncestor:
    """A run that left batches out after a later run of the lineage had started from its checkpoint of `step`."""

    name: str
    step: int
    rewinds: int
    """How often it had been rewound when the descendant that has this record began."""


@dataclass(frozen=True)
class StageRecord:
    """The content of `stage.json`. The field names are the file's keys. Lengths are in optimizer steps."""

    identity: str
    """A digest of the definition, the first mix and the data."""
    definition: Json
    """The settings that it was started with, the identities of the origins and the tokenizer."""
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
    amendments: list[Amendment] = field(default_factory=list)
    """By step. Those of the first release, which changed only the mix, are not listed."""
    rewinds: list[Rewind] = field(default_factory=list)
    """In the order in which they were made."""
    parents: dict[str, ParentRecord] = field(default_factory=dict)
    """Its origins that had been amended or rewound when it began, by name."""
    base_reads: dict[str, list[Read]] = field(default_factory=dict)
    """By source, what a base of midtrain's had read that the run goes on from."""
    rewound_ancestors: list[RewoundAncestor] = field(default_factory=list)
    """What their rewinds have left out counts as read for this run, though it did not for the runs in between."""

    def is_mix_rewritten(self, run: TrainRun) -> bool:
        """Whether the recipe now gives the run another mix than the newest that it took."""
        return not run.follows_parent_mix and self.written_mix != mix_as_json(run.settings.mix)

    @property
    def mix(self) -> list[MixPoint]:
        """The newest mix, by source. It is empty for a run that reads no data."""
        return self.mixes[max(self.mixes)] if self.mixes else []

    @property
    def batch_tokens(self) -> int:
        return self.definition["batch_tokens"]

    @property
    def first_length(self) -> int:
        """The length that it was started with. It is 0 for a run that takes no steps."""
        return self.definition["tokens"] // self.batch_tokens if "tokens" in self.definition else 0

    @property
    def length(self) -> int:
        return self.amendments[-1].length if self.amendments else self.first_length

    def length_at(self, step: int) -> int:
        """The length that the run was heading for as it went on from `step`."""
        lengths = (amendment.length for amendment in reversed(self.amendments) if amendment.step <= step)
        return next(lengths, self.first_length)

    @property
    def mix_lengths(self) -> dict[int, int]:
        """For each of `mixes`, the length that its percentages are of."""
        return {start: self.length_at(start) for start in self.mixes}

    def is_amended_after(self, step: int) -> bool:
        return any(amendment.step > step for amendment in self.amendments)

    @property
    def is_rewinding(self) -> bool:
        """Whether a rewind has begun to move its work, and has not ended."""
        return bool(self.rewinds) and not self.rewinds[-1].is_complete

    @property
    def first_schedule(self) -> Schedule:
        stored = self.definition["lr"]
        return (AmendedSchedule if "pieces" in stored else Schedule).model_validate(stored)

    @property
    def stated_schedule(self) -> Schedule:
        """The newest schedule as the recipe had it."""
        return self.amendments[-1].stated_schedule if self.amendments else self.first_schedule

    @property
    def schedule(self) -> Schedule:
        """The learning rate of each step, taken or to come."""
        if not (pieces := [amendment.piece for amendment in self.amendments if amendment.piece]):
            return self.first_schedule
        first_piece = SchedulePiece(after=0, curve=self.first_schedule)
        return AmendedSchedule(**dict(self.stated_schedule), pieces=[first_piece, *pieces])

    def left_out(self, rewinds: int | None = None) -> dict[str, LeftOut]:
        """The sequences of each source that its first `rewinds` rewinds have left out, or that all have."""
        places: dict[str, Spans] = {}
        for rewind in self.rewinds[:rewinds]:
            for source, ranges in rewind.left_out.items():
                places[source] = places.get(source, Spans.of()) | Spans.of(*zip(*ranges, strict=True))
        return {source: spans.ranges() for source, spans in places.items()}

    def identity_at(self, step: int) -> str:
        """Says which weights the run has after that step. Only what changes or replaces a step up to it counts."""
        amendments = [
            [each.step, each.length, each.piece and each.piece.model_dump(exclude_defaults=True), self._mix_of(each)]
            for each in self.amendments
            if each.step < step
        ]
        rewinds = [[number, rewind.left_out] for number, rewind in enumerate(self.rewinds) if rewind.step < step]
        return digest([self.identity, amendments, rewinds]) if amendments or rewinds else self.identity

    def _mix_of(self, amendment: Amendment) -> Json:
        return mix_as_json(self.mixes.get(amendment.step, []))

    def weights_key(self, step: int) -> str:
        """The digest that names the scores of the weights after that step. It is the first release's where it can."""
        amended_at = {amendment.step for amendment in self.amendments}
        unlisted_mixes = [start for start in self.mixes if not start or start not in amended_at]
        return digest([self.identity_at(step), None if step == self.first_length else step, unlisted_mixes])

    @property
    def origin_names(self) -> set[str]:
        """The bases and runs that it starts from."""
        return {origin.partition("@")[0] for origin in self.definition[ORIGIN_IDENTITIES]}

    def parent(self, name: str, parent: "StageRecord") -> ParentRecord:
        """The named training run as this run found it. `parent` is that run's record."""
        return self.parents.get(name) or ParentRecord(parent.first_length, parent.first_schedule)

    def origin_steps(self, name: str, parent: "StageRecord") -> dict[str, int]:
        """The steps of the named training run that it starts from, by their spelling in the definition."""
        origins = (origin for origin in self.definition[ORIGIN_IDENTITIES] if origin.partition("@")[0] == name)
        return {origin: int(origin.partition("@step-")[2] or self.parent(name, parent).length) for origin in origins}


RECORD_FORMAT = TypeAdapter(StageRecord)


def has_results(layout: Layout, name: str) -> bool:
    """Whether the named run has a checkpoint, an export or the metrics of a step, or had before it was rewound."""
    stage = layout.stage(name)
    return bool(
        saved_steps(stage) or layout.export(name).is_dir() or last_metrics(stage) or layout.rewinds(name).is_dir()
    )


def load_record(path: Path) -> StageRecord:
    return RECORD_FORMAT.validate_python({"released_order": True} | read_json_or_spare(path))


def save_record(path: Path, record: StageRecord) -> None:
    write_json_with_spare(path, RECORD_FORMAT.dump_python(record))


def started_record(layout: Layout, name: str) -> StageRecord | None:
    """The named run's record, or None if the run has not taken a step, and so has nothing to lose."""
    if not layout.stage_record(name).is_file() or not has_results(layout, name):
        return None
    return load_record(layout.stage_record(name))


def read_stage_record(workspace: "Workspace", name: str) -> StageRecord | None:
    return started_record(workspace.layout, name)


def write_stage_record(workspace: "Workspace", name: str, record: StageRecord) -> None:
    save_record(workspace.layout.stage_record(name), record)


def replace_damaged_builds(workspace: "Workspace") -> None:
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
