"""Atomic writes of files and folders, midtrain's versioned JSON files, and content digests."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.faults import is_passing

FORMAT = 1
"""The version that `write_json` stores in each file, and that `read_json` requires."""
CHECKSUM = "file_checksum"
"""The last key of those files. Its value is a checksum of all bytes before it."""
DELETING_THREADS = 32
Json = dict[str, Any]


def digest(value: Any) -> str:
    """Returns 16 hex digits that identify a JSON value, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    """Returns 16 hex digits that identify a file's bytes."""
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def file_stamps(paths: Iterable[str]) -> Json:
    """Returns the size and modification time of each file that exists, which show a change without a read."""
    stats = {path: Path(path).stat() for path in paths if Path(path).is_file()}
    return {path: [stat.st_size, stat.st_mtime_ns] for path, stat in stats.items()}


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    """Returns the hidden path beside `path` that it has while it is being written or deleted."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which becomes `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Jobs side by side may write the same file, so each has a temporary file of its own.
    tmp_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield tmp_path
        sync(tmp_path)
        tmp_path.replace(path)
    finally:
        tmp_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically, and creates its folder."""
    with new_file(path) as tmp_path:
        tmp_path.write_bytes(content)


def write_arrays(path: Path, **arrays: Any) -> None:
    """Writes numpy arrays atomically, as an `.npz` file."""
    # Imported here, so that commands which write no arrays start faster.
    import numpy as np

    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_bytes(path, buffer.getvalue())


def update_bytes(path: Path, content: bytes) -> None:
    """Writes a file only if that changes it."""
    if not path.is_file() or path.read_bytes() != content:
        write_bytes(path, content)


def json_bytes(content: Json, indent: int | None = 1) -> bytes:
    """Returns one of midtrain's own JSON files: the format's version, the content, and a checksum of both."""
    body = json.dumps({"format": FORMAT, **content}, indent=indent).removesuffix("}").rstrip().encode()
    return body + f',\n "{CHECKSUM}": "{xxhash.xxh3_64_hexdigest(body)}"\n}}\n'.encode()


def write_json(path: Path, content: Json) -> None:
    """Writes one of midtrain's own JSON files atomically."""
    write_bytes(path, json_bytes(content))


def update_json(path: Path, content: Json) -> bool:
    """Writes such a file only if that changes or mends it, and returns whether it did."""
    with suppress(Damaged):
        if path.is_file() and read_json(path) == json.loads(json.dumps(content)):
            return False
    write_json(path, content)
    return True


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # Callers take a MidtrainError to mean that the file is absent or damaged.
        if is_passing(error):
            error.filename = str(path)
            raise
        raise MidtrainError(f"Cannot read {path}: {error}") from error


def read_foreign_json(path: Path) -> Json:
    """Returns the JSON object in a file that has no format version, such as a Hugging Face config."""
    try:
        content = json.loads(read_bytes(path).decode("utf-8-sig"))
    except ValueError as error:
        raise MidtrainError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise MidtrainError(f"{path} should hold a JSON object.")
    return content


def parse_json(text: bytes, path: Path) -> Json:
    """Returns the content that `json_bytes` was given. A file of the first release has no checksum to check."""
    try:
        content = json.loads(text)
    except ValueError:
        raise Damaged.rebuildable(path) from None
    if not isinstance(content, dict):
        raise Damaged.rebuildable(path)
    checksum = xxhash.xxh3_64_hexdigest(text.rpartition(b",\n")[0])
    # A checksum under another key is one whose key is damaged.
    if content.pop(CHECKSUM, checksum) != checksum or checksum in content.values():
        raise Damaged.rebuildable(path)
    if (version := content.pop("format", None)) != FORMAT:
        raise MidtrainError(f"{path} has format {version}, and this midtrain reads format {FORMAT}. Upgrade midtrain.")
    return content


def read_json(path: Path) -> Json:
    """Returns the content of a file that `write_json` wrote. Raises `Damaged` if it has changed since."""
    return parse_json(read_bytes(path), path)


def read_json_of_folder(path: Path) -> Json:
    """`read_json` for a file whose folder is written as a whole, so that deleting only the file would mend nothing."""
    try:
        return read_json(path)
    except Damaged:
        raise Damaged.rebuildable(path, path.parent) from None


def fresh_folder(path: Path) -> Path:
    """Creates `path` as an empty folder, deleting what was there, and returns it."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


def publish(tmp_dir: Path, path: Path) -> None:
    """Flushes a finished folder to disk, and renames it to `path`."""
    for entry in (*tmp_dir.rglob("*"), tmp_dir):
        sync(entry)
    tmp_dir.rename(path)
    sync(path.parent)


def remove_folder(path: Path) -> None:
    """Deletes a folder, if it exists. It is renamed first, so that a kill cannot leave half of it under its name."""
    tmp_dir = partial_name(path)
    shutil.rmtree(tmp_dir, ignore_errors=True)
    if path.exists():
        path.rename(tmp_dir)
        # On a shared file system each deletion waits for the server, and scratch may hold a file for each task.
        if not tmp_dir.is_symlink():
            with ThreadPoolExecutor(DELETING_THREADS) as pool:
                list(pool.map(Path.unlink, (folder / name for folder, _, names in tmp_dir.walk() for name in names)))
        shutil.rmtree(tmp_dir)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder that becomes `path` when the block ends without an error.

    Each writer has a draft of its own, so that two cannot mix their files even where a lock fails to hold. All drafts
    of a path lie in one folder, and the writer that succeeds deletes those that killed writers left.
    """
    drafts = partial_name(path)
    tmp_dir = drafts / uuid.uuid4().hex
    tmp_dir.mkdir(parents=True)
    try:
        yield tmp_dir
        publish(tmp_dir, path)
    except BaseException:
        shutil.rmtree(tmp_dir, ignore_errors=True)
        with suppress(OSError):
            drafts.rmdir()
        raise
    shutil.rmtree(drafts, ignore_errors=True)
