"""`midtrain.json`: what a checkpoint or export of ours says about itself, and how damage to it is found."""

from collections.abc import Iterable
from pathlib import Path

from megatron_ext.checkpoint.local_paths import without_local_paths
from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, file_digest, read_json, write_json

RECORD = "midtrain.json"
TOKENIZER = "tokenizer"


def describe_files(folder: Path, paths: Iterable[Path]) -> dict[str, list]:
    files = sorted(path for path in paths if path.is_file())
    return {str(path.relative_to(folder)): [path.stat().st_size, file_digest(path)] for path in files}


def describe_model(architecture: Architecture) -> Json:
    """What a checkpoint's record holds in place of an export's two config files."""
    return {"config": architecture.exported_config(), "generation_config": architecture.generation}


def write_record(folder: Path, record: Json) -> None:
    # A stop string may look like a path.
    record = {key: value if key == "generation_config" else without_local_paths(value) for key, value in record.items()}
    write_json(folder / RECORD, {**record, "digest": digest(record)})


def read_record(folder: Path) -> Json:
    record = read_json(folder / RECORD)
    if record.pop("digest", None) != digest(record):
        raise MidtrainError(f"{folder / RECORD} is damaged or was edited.")
    return record


def listed_files(folder: Path) -> dict[str, list]:
    """Each file's size and checksum. Exports of the first release have sizes alone, so their checksums are None."""
    record = read_record(folder)
    return record.get("files") or {name: [size, None] for name, size in record.get("sizes", {}).items()}


def find_missing(folder: Path) -> str | None:
    """Which file of a checkpoint or export is missing or has the wrong size. It reads none of them."""
    try:
        files = listed_files(folder)
    except MidtrainError as error:
        return str(error)
    for name, (size, _) in sorted(files.items()):
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{folder / name} is missing or has the wrong size."
    return None


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with a checkpoint or export. Each rank reads its share of the files, whole."""
    # One rank looks at the sizes, so that thousands of ranks do not each ask for thousands of files.
    if rank == 0 and (missing := find_missing(folder)):
        return missing
    try:
        for name, (_, checksum) in sorted(listed_files(folder).items())[rank::ranks]:
            if checksum and file_digest(folder / name) != checksum:
                return f"{folder / name} has changed since it was written."
    except (MidtrainError, OSError) as error:
        return str(error)
    return None
