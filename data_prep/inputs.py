"""Finding and opening input files, here or behind fsspec."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec
import pyarrow

from data_prep import builtin
from recipes.errors import Absent, MidtrainError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
# Whatever a file system offers that changes with a file's content.
VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "mtime", "LastModified")


@dataclass(frozen=True)
class InputFile:
    url: str
    size: int
    version: str

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.url).suffix.lower())

    @property
    def suffix(self) -> str:
        """The format's suffix: .jsonl for part.JSONL.gz."""
        path = PurePosixPath(self.url.lower())
        return (path.with_suffix("") if self.compression else path).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        filesystem, path = fsspec.url_to_fs(self.url)
        with filesystem.open(path, "rb") as file:
            # Arrow's decompressors, unlike zstandard's, report a stream that ends early.
            yield io.BufferedReader(pyarrow.CompressedInputStream(file, self.compression)) if self.compression else file


def natural_order(url: str) -> list[Any]:
    """part-2 before part-10."""
    return [(int(part), part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", url))]


def find_inputs(patterns: Sequence[str]) -> list[InputFile]:
    """The files that the patterns match, each once, in an order that no file system can change."""
    found: dict[str, InputFile] = {}
    for pattern in patterns:
        if pattern.startswith(builtin.PREFIX):
            matches = [InputFile(pattern, 0, builtin.version(pattern))]
        else:
            matches = sorted(match(pattern), key=lambda file: natural_order(file.url))
        if not matches:
            raise Absent(f"No file matches '{pattern}'.")
        found.update({file.url: file for file in matches})
    return list(found.values())


def match(pattern: str) -> list[InputFile]:
    try:
        filesystem, path = fsspec.url_to_fs(pattern)
        if filesystem.isdir(path):
            raise MidtrainError(f"'{pattern}' is a folder. Name its files, as in '{pattern.rstrip('/')}/*.jsonl'.")
        entries = {path: filesystem.info(path)} if filesystem.isfile(path) else filesystem.glob(path, detail=True)
    except MidtrainError:
        raise
    except Exception as error:  # Each remote file system has error types of its own.
        raise Absent(f"Cannot list '{pattern}': {error}") from error
    files = []
    for name, entry in entries.items():
        # As in a shell, a wildcard passes over hidden files, such as macOS's ._ companions.
        hidden = PurePosixPath(name).name.startswith(".") and not PurePosixPath(path).name.startswith(".")
        if entry["type"] != "directory" and not hidden:
            entry = filesystem.info(name) if entry.get("islink") else entry
            version = next((str(entry[key]) for key in VERSION_KEYS if entry.get(key)), "")
            url = name if "file" in filesystem.protocol else filesystem.unstrip_protocol(name)
            files.append(InputFile(url, entry["size"], version))
    return files
