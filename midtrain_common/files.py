"""Files and folders that appear whole or not at all, and the digests that name their content."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from midtrain_common.errors import MidtrainError

FORMAT = 1
Json = dict[str, Any]


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    return state.hexdigest()


def file_stamps(paths: Iterable[str]) -> Json:
    """Enough to tell, without reading them, that files have changed or are gone."""
    return {path: [(found := Path(path).stat()).st_size, found.st_mtime_ns] for path in paths if Path(path).is_file()}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Jobs side by side may write the same file, so each has a draft of its own.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_arrays(path: Path, **arrays: Any) -> None:
    import numpy as np

    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    write_bytes(path, content.getvalue())


def update_bytes(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_bytes(path, content)


def write_json(path: Path, content: Json) -> None:
    """Write one of our own files, with the format's version."""
    write_bytes(path, (json.dumps({"format": FORMAT, **content}, indent=1) + "\n").encode())


def update_json(path: Path, content: Json) -> bool:
    """Write it only if that changes it, and say whether it did."""
    if changed := not path.is_file() or read_json(path) != json.loads(json.dumps(content)):
        write_json(path, content)
    return changed


def read_foreign_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise MidtrainError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise MidtrainError(f"{path} should hold a JSON object.")
    return content


def read_json(path: Path) -> Json:
    content = read_foreign_json(path)
    if (version := content.pop("format", None)) != FORMAT:
        raise MidtrainError(f"{path} has format {version}, and this midtrain reads format {FORMAT}. Upgrade midtrain.")
    return content


def fresh_folder(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


def publish(draft: Path, path: Path) -> None:
    for entry in (*draft.rglob("*"), draft):
        sync(entry)
    draft.rename(path)
    sync(path.parent)


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill cannot leave half a folder under its real name."""
    doomed = partial_name(path)
    shutil.rmtree(doomed, ignore_errors=True)
    path.rename(doomed)
    shutil.rmtree(doomed)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft folder that becomes `path` when the block ends without an error."""
    draft = fresh_folder(partial_name(path))
    try:
        yield draft
        publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
