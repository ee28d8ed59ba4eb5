"""`midtrain.json`: what one of midtrain's checkpoints or exports says about itself, and how damage to it is found."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from megatron_ext.checkpoint.local_paths import without_local_paths
from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.faults import is_passing
from midtrain_common.files import FORMAT, Json, digest, file_digest, read_json, write_bytes

RECORD = "midtrain.json"
TOKENIZER = "tokenizer"
"""The subfolder in which a Megatron checkpoint keeps its tokenizer."""
LINEAGE_KEYS = ("stage", "ancestors", "ingredients", "bases", "history", "stopped_at", "reading")

FileList = dict[str, tuple[int, str | None]]
"""Each file's size in bytes and its checksum, by its path within the folder."""


class SourceRecord(TypedDict):
    """What one stage read of one source."""

    license: str | None
    origin: str | None
    synthetic: bool
    generators: list[str]
    """The models that wrote it, each with its licence and prompt."""
    tokens: int
    decontaminated: dict[str, int]
    """Documents removed, by the benchmark that they matched."""
    exposed: NotRequired[dict[str, int]]
    """Documents that were trained on before they were found to match scored text, by what they matched."""


HistoryEntry = TypedDict(
    "HistoryEntry",
    {
        "name": str,
        "from": list[str],
        "tokens": NotRequired[int],
        "seq_len": NotRequired[int],
        "sources": NotRequired[dict[str, SourceRecord]],
        "counts_whole_stage": NotRequired[bool],
    },
)
"""One stage that led to a model, and the models that it started from. A soup or a pick has only `name` and `from`."""


class BaseRecord(TypedDict):
    """A model from outside midtrain that a lineage starts from."""

    name: str
    hub_id: str | None


class Ingredient(TypedDict, total=False):
    """One checkpoint of a soup."""

    name: str
    identity: str
    weight: float
    """Its share of the mean. The shares add up to 1."""
    heldout_loss: dict[str, float]
    """By source, in a recipe's soup."""
    loss: float
    """On the text of `midtrain soup --score`."""
    path: str
    """Only in soups of the first release."""


class Read(TypedDict):
    """One stage's reading of one source. Given the same documents, it says exactly which tokens were read."""

    name: str
    """The source's name in that stage's recipe."""
    own_hash: str
    content_hash: str
    """These two are those of the manifest of the build that was read."""
    after: list[str]
    """The digests of the earlier reads that it went on from."""
    seq_len: int
    packing: str
    seed: int
    released_order: bool
    left_out: list[list[int]]
    """The ranges of sequences that rewinds passed over."""
    sequences: int


class Reading(TypedDict):
    """What a model and its ancestors have read, so that a stage of another workdir can go on with unread data."""

    own: list[Read]
    earlier: list[Read]
    """Each comes after those that it went on from."""
    unknown: list[str]
    """The sources of ancestors that were written before midtrain recorded this."""


class CheckpointRecord(TypedDict, total=False):
    """The content of `midtrain.json`. Which keys it has depends on what wrote the folder."""

    # The lineage.
    stage: str
    ancestors: list[str]
    """The identities of the bases and stages that the weights descend from, their own stage included."""
    choice: Json
    """In a pick's checkpoint and export: the content of its `choice.json`."""
    bases: list[BaseRecord]
    history: list[HistoryEntry]
    stopped_at: int
    """The step, if it is not the stage's last."""
    reading: Reading

    # Of a soup.
    ingredients: list[Ingredient]
    loss: float
    scored_on: str
    """The name of the file that `loss` was measured on."""

    # Of a Megatron checkpoint.
    step: int
    adam_step: int | None
    """None if there are no Adam moments."""
    spike_history: list[list[float]]
    """The recent pairs of loss and gradient norm that `skip_step` compares with."""
    config: Json
    generation_config: Json

    # Of an export.
    settings_digests: dict[str, str]
    """Of a stage's: the digests of the generation settings, tokenizer files and sources' labels that it was given."""
    precision: str
    readers: dict[str, str]
    """Whether each program serves it as it was trained, in words for the card."""
    sizes: dict[str, int]
    """What exports of the first release have in place of `files`."""

    files: FileList


def lineage_of(record: CheckpointRecord) -> CheckpointRecord:
    """Returns the part of a record that a converted copy of the weights inherits."""
    lineage = cast(CheckpointRecord, {key: value for key, value in record.items() if key in LINEAGE_KEYS})
    if "ingredients" in lineage:
        lineage["ingredients"] = [without_folder(ingredient) for ingredient in lineage["ingredients"]]
    return lineage


def without_folder(ingredient: Ingredient) -> Ingredient:
    """Returns the ingredient without the local folder that soups of the first release name it by."""
    public = ingredient.copy()
    if public.pop("path", None) is not None:
        public["name"] = Path(public["name"]).name
    return public


def history_so_far(record: CheckpointRecord) -> list[HistoryEntry]:
    """Returns the record's history up to its own weights. That of a checkpoint along a stage is of the stage's plan."""
    history = record.get("history", [])
    if "stopped_at" not in record or not history:
        return history
    *earlier, planned = history
    taken = planned.copy()
    taken["name"] = f"{planned['name']}@step-{record['stopped_at']}"
    if "reading" not in record:
        # The first release did not record how far a checkpoint had read.
        taken["counts_whole_stage"] = True
        return [*earlier, taken]
    tokens = {read["name"]: read["sequences"] * read["seq_len"] for read in record["reading"]["own"]}
    taken["tokens"] = sum(tokens.values())
    taken["sources"] = {name: {**source, "tokens": tokens[name]} for name, source in planned["sources"].items()}
    return [*earlier, taken]


def inherited_reading(records: Iterable[CheckpointRecord]) -> Reading:
    """Returns the reading of a model that descends from all of these, and has read nothing itself."""
    reads: dict[str, Read] = {}
    unknown: set[str] = set()
    for record in records:
        if reading := record.get("reading"):
            reads |= {digest(read): read for read in [*reading["earlier"], *reading["own"]]}
            unknown.update(reading["unknown"])
        else:
            unknown.update(name for entry in record.get("history", []) for name in entry.get("sources", {}))
    return Reading(own=[], earlier=list(reads.values()), unknown=sorted(unknown))


def reading_after(record: CheckpointRecord, sequences: Mapping[str, int]) -> CheckpointRecord:
    """Returns the `reading` of a stage's record as it is once the stage has read that many sequences of each source."""
    if not (reading := record.get("reading")):
        return {}
    own: list[Read] = [{**read, "sequences": sequences[read["name"]]} for read in reading["own"]]
    return {"reading": {**reading, "own": own}}


def describe_files(folder: Path, paths: Iterable[Path]) -> FileList:
    """Returns the size and checksum of each of these files of `folder`. It reads them whole."""
    files = sorted(path for path in paths if path.is_file())
    return {str(path.relative_to(folder)): (path.stat().st_size, file_digest(path)) for path in files}


def describe_model(architecture: Architecture) -> CheckpointRecord:
    """Returns what a Megatron checkpoint's record holds in place of an export's two config files."""
    return {"config": architecture.exported_config(), "generation_config": architecture.generation}


def write_record(folder: Path, record: CheckpointRecord) -> None:
    """Writes the record with no local path in it, and with a digest of itself."""
    # The generation settings are left alone, since a stop string may look like a path.
    public = {key: value if key == "generation_config" else without_local_paths(value) for key, value in record.items()}
    # Not by `write_json`, since the first release would take its checksum for an edit.
    write_bytes(folder / RECORD, json.dumps({"format": FORMAT, **public, "digest": digest(public)}, indent=1).encode())


def read_record(folder: Path) -> CheckpointRecord:
    """Reads a folder's record, and refuses one that does not match its digest."""
    with suppress(Damaged):
        record = read_json(folder / RECORD)
        if record.pop("digest", None) == digest(record):
            return cast(CheckpointRecord, record)
    raise Damaged(f"{folder / RECORD} is damaged or was edited.")


def listed_files(folder: Path) -> FileList:
    """Returns the files that a folder's record lists. Exports of the first release have no checksums."""
    record = read_record(folder)
    return record.get("files") or {name: (size, None) for name, size in record.get("sizes", {}).items()}


def find_missing(folder: Path) -> str | None:
    """Returns a sentence on the first file that is missing or has the wrong size, or None. It reads no tensors."""
    try:
        files = listed_files(folder)
    except MidtrainError as error:
        if is_passing(error):
            raise
        return str(error)
    for name, (size, _) in sorted(files.items()):
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{folder / name} is missing or has the wrong size."
    return None


def find_damage(folder: Path, rank: int = 0, world_size: int = 1) -> str | None:
    """Returns a sentence on the first missing or changed file, or None. Each rank checksums its share of the files."""
    # One rank looks at the sizes, so that thousands of ranks do not each ask for thousands of files.
    if rank == 0 and (missing := find_missing(folder)):
        return missing
    try:
        for name, (_, checksum) in sorted(listed_files(folder).items())[rank::world_size]:
            if checksum and file_digest(folder / name) != checksum:
                return f"{folder / name} has changed since it was written."
    except (MidtrainError, OSError) as error:
        if is_passing(error):
            raise
        return str(error)
    return None
