"""`midtrain.json`: what a checkpoint or export of ours says about itself, and how damage to it is found."""

from collections.abc import Iterable
from pathlib import Path

from recipes.errors import MidtrainError
from recipes.storage import Json, digest, file_digest, read_json, write_json

RECORD = "midtrain.json"
TOKENIZER = "tokenizer"


def describe_files(folder: Path, paths: Iterable[Path]) -> dict[str, list]:
    files = sorted(path for path in paths if path.is_file())
    return {str(path.relative_to(folder)): [path.stat().st_size, file_digest(path)] for path in files}


def write_record(folder: Path, record: Json) -> None:
    write_json(folder / RECORD, {**record, "digest": digest(record)})


def read_record(folder: Path) -> Json:
    record = read_json(folder / RECORD)
    if record.pop("digest", None) != digest(record):
        raise MidtrainError(f"{folder / RECORD} is damaged or was edited.")
    return record


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with this rank's share of a checkpoint's files."""
    try:
        files = read_record(folder).get("files", {})
    except MidtrainError as error:
        return str(error)
    for name, (size, expected) in sorted(files.items())[rank::ranks]:
        path = folder / name
        if not path.is_file() or path.stat().st_size != size:
            return f"{path} is missing or has the wrong size."
        if file_digest(path) != expected:
            return f"{path} has changed since it was written."
    return None
