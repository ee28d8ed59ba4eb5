"""Finding and opening input files, here or behind fsspec."""

import glob
import io
import lzma
import re
from _compression import DecompressReader
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import fsspec
import pyarrow
from backports import zstd
from fsspec.implementations.local import LocalFileSystem

from data_prep.read import builtin
from data_prep.read.patterns import expand_braces, match_paths, name_matches, split_off_root, without_repeats
from midtrain_common.errors import MidtrainError, NotFound

COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
# What `zstd --long=31` writes. A frame takes only as much memory as its own window.
ZSTD_WINDOW_LOG = 31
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
        if path.suffix == ".tgz":
            return ".tar"
        return (path.with_suffix("") if self.compression else path).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        filesystem, path = locate(self.url)
        with filesystem.open(path, "rb") as file:
            yield decompressed(file, self.compression) if self.compression else file


def decompressed(file: IO[bytes], compression: str) -> IO[bytes]:
    """Each of these reads all of a file's frames, and reports one that is damaged or ends early."""
    if compression == "zstd":
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_LOG}
        return cast(IO[bytes], zstd.ZstdFile(file, options=options))
    if compression == "xz":
        # LZMAFile is this reader, told to take a damaged later stream for the end of the file.
        return io.BufferedReader(DecompressReader(file, lzma.LZMADecompressor))
    return io.BufferedReader(pyarrow.CompressedInputStream(file, compression))


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system, and the absolute path in it. fsspec would take a :: in a folder's name for a chain of URLs."""
    if "://" in url:
        return fsspec.url_to_fs(url)
    return LocalFileSystem(), LocalFileSystem._strip_protocol(url)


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
        found.update({file.url: file for file in matches})
    local = set(without_repeats([url for url in found if url.startswith("/")]))
    return [file for url, file in found.items() if url in local or not url.startswith("/")]


def match(pattern: str) -> list[InputFile]:
    try:
        filesystem, path = locate(pattern)
        if filesystem.isdir(path):
            raise MidtrainError(f"'{pattern}' is a folder. Name its files, as in '{pattern.rstrip('/')}/*.jsonl'.")
        is_local = isinstance(filesystem, LocalFileSystem)
        root, below = split_off_root(path) if is_local else ("", path)
        files = []
        for choice in [below] if filesystem.isfile(path) else expand_braces(below):
            if not (entries := local_entries(root, choice) if is_local else remote_entries(filesystem, choice)):
                raise NotFound(f"No file matches '{pattern}'" + ("." if choice == below else f" as '{choice}'."))
            for name, entry in entries.items():
                version = next((str(entry[key]) for key in VERSION_KEYS if entry.get(key)), "")
                files.append(InputFile(name if is_local else filesystem.unstrip_protocol(name), entry["size"], version))
        return files
    except MidtrainError:
        raise
    except Exception as error:  # Each remote file system has error types of its own.
        raise NotFound(f"Cannot list '{pattern}': {error}") from error


def local_entries(root: str, pattern: str) -> dict[str, Any]:
    filesystem, entries = LocalFileSystem(), {}
    for path in match_paths(root, pattern.split("/")):
        try:
            entry = filesystem.info(path)
        except FileNotFoundError:
            raise NotFound(f"{path} is a link to {Path(path).readlink()}, which is not there.") from None
        if entry["type"] != "directory":
            entries[path] = entry
    if not entries and any(Path(path).is_file() for path in glob.iglob(f"{glob.escape(root)}/{pattern}")):  # noqa: PTH207
        raise MidtrainError(
            f"'{pattern}' matches only a workdir's parts, drafts or older builds, which are never read."
        )
    return entries


def remote_entries(filesystem: fsspec.AbstractFileSystem, pattern: str) -> dict[str, Any]:
    if filesystem.isfile(pattern):
        return {pattern: filesystem.info(pattern)}
    parts = pattern.split("/")

    def is_hidden(name: str) -> bool:
        dotted = (own for own in name.split("/") if own.startswith("."))
        return not all(any(name_matches(own, part) for part in parts) for own in dotted)

    return {
        name: filesystem.info(name) if entry.get("islink") else entry
        for name, entry in filesystem.glob(pattern.replace("[^", "[!"), detail=True).items()
        if entry["type"] != "directory" and not is_hidden(name)
    }
