"""Finding and opening input files, on this machine or on any file system that fsspec knows."""

import glob
import io
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from data_prep.read import builtin
from data_prep.read.compression import COMPRESSION_BY_SUFFIX, decompressed, refuse_compressed_twice, refuse_misnamed
from data_prep.read.patterns import expand_braces, match_paths, name_matches, split_off_root, without_repeats
from midtrain_common.errors import MidtrainError, NotFound

VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "mtime", "LastModified")
"""The keys of fsspec's file info that change with a file's content, best first. Each file system has some of them."""
FileInfos = dict[str, dict[str, Any]]
"""fsspec's `info` of each file, by its path."""


@dataclass(frozen=True)
class InputFile:
    """One input file. Its fields, in this order, are part of the key of every build that reads it."""

    url: str
    """An absolute local path, an fsspec URL or `builtin:NAME`."""
    size: int
    """In bytes, as stored."""
    version: str
    """A value that changes with the content, such as an ETag or the modification time."""

    @property
    def compression(self) -> str | None:
        """The compression that the name gives: gzip for part.jsonl.gz."""
        return COMPRESSION_BY_SUFFIX.get(split_suffix(self.url)[1])

    @property
    def suffix(self) -> str:
        """The format's suffix, in lower case: .jsonl for part.JSONL.gz."""
        stem, suffix = split_suffix(self.url)
        if suffix == ".tgz":
            return ".tar"
        return split_suffix(stem)[1] if suffix in COMPRESSION_BY_SUFFIX else suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the decompressed content. It reads nothing ahead, which suits a caller that seeks first."""
        filesystem, path = locate(self.url)
        with filesystem.open(path, "rb") as file:
            yield decompressed(file, self.compression) if self.compression else file

    @contextmanager
    def open_checked(self) -> Iterator["io.BufferedReader[Any]"]:
        """Opens the decompressed content, and raises ValueError if the file is compressed otherwise than named."""
        filesystem, path = locate(self.url)
        with filesystem.open(path, "rb") as file, io.BufferedReader(file) as stored:
            refuse_misnamed(stored.peek(1), self.compression)
            if self.compression:
                content = decompressed(stored, self.compression)
                refuse_compressed_twice(content.peek(1))
                yield content
            else:
                yield stored

    def check_compression(self) -> None:
        """Makes the check of `open_checked` alone, to find out why a file did not open."""
        with self.open_checked():
            pass


def split_suffix(url: str) -> tuple[str, str]:
    """The URL without its last suffix, and that in lower case. pathlib would cost more than reading a small file."""
    stem, suffix = posixpath.splitext(url)
    return stem, suffix.lower()


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a URL or local path, and the absolute path in it."""
    if "://" in url:
        return fsspec.url_to_fs(url)
    # `url_to_fs` would take a :: in a local folder's name for a chain of URLs.
    return LocalFileSystem(), LocalFileSystem._strip_protocol(url)


def natural_order(url: str) -> list[Any]:
    """A sort key that compares runs of digits as numbers, so that part-2 comes before part-10."""
    return [(int(part), part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", url))]


def find_inputs(patterns: Sequence[str]) -> list[InputFile]:
    """The files that the patterns match, each once: pattern by pattern, and in natural order within a pattern."""
    files: dict[str, InputFile] = {}
    for pattern in patterns:
        if pattern.startswith(builtin.PREFIX):
            matches = [InputFile(pattern, 0, builtin.version(pattern))]
        else:
            matches = sorted(match_pattern(pattern), key=lambda file: natural_order(file.url))
        files.update({file.url: file for file in matches})
    distinct_local = set(without_repeats([url for url in files if url.startswith("/")]))
    return [file for url, file in files.items() if url in distinct_local or not url.startswith("/")]


def match_pattern(pattern: str) -> list[InputFile]:
    """The files that one pattern matches. Raises NotFound unless every alternative in its braces matches one."""
    try:
        filesystem, path = locate(pattern)
        if filesystem.isdir(path):
            raise MidtrainError(f"'{pattern}' is a folder. Name its files, as in '{pattern.rstrip('/')}/*.jsonl'.")
        is_local = isinstance(filesystem, LocalFileSystem)
        root, rest = split_off_root(path) if is_local else ("", path)
        files = []
        for alternative in [rest] if filesystem.isfile(path) else expand_braces(rest):
            infos = list_local(root, alternative) if is_local else list_remote(filesystem, alternative)
            if not infos:
                which = "" if alternative == rest else f" as '{alternative}'"
                raise NotFound(f"No file matches '{pattern}'{which}.")
            for name, info in infos.items():
                version = next((str(info[key]) for key in VERSION_KEYS if info.get(key)), "")
                files.append(InputFile(name if is_local else filesystem.unstrip_protocol(name), info["size"], version))
        return files
    except MidtrainError:
        raise
    except Exception as error:  # Each remote file system has error types of its own.
        raise NotFound(f"Cannot list '{pattern}': {error}") from error


def list_local(root: str, pattern: str) -> FileInfos:
    """The local files below `root` that a pattern without braces matches."""
    filesystem = LocalFileSystem()
    infos = {}
    for path in match_paths(root, pattern.split("/")):
        try:
            info = filesystem.info(path)
        except FileNotFoundError:
            raise NotFound(f"{path} is a link to {Path(path).readlink()}, which is not there.") from None
        if info["type"] != "directory":
            infos[path] = info
    # What a plain glob matches and `match_paths` does not lies in a workdir's stale folders.
    if not infos and any(Path(path).is_file() for path in glob.iglob(f"{glob.escape(root)}/{pattern}")):  # noqa: PTH207
        raise MidtrainError(
            f"'{pattern}' matches only a workdir's parts, drafts or older builds, which are never read."
        )
    return infos


def list_remote(filesystem: fsspec.AbstractFileSystem, pattern: str) -> FileInfos:
    """The remote files that a pattern without braces matches. Hidden ones count only if the pattern names them."""
    if filesystem.isfile(pattern):
        return {pattern: filesystem.info(pattern)}
    pattern_parts = pattern.split("/")

    def is_hidden(path: str) -> bool:
        dotted_names = (name for name in path.split("/") if name.startswith("."))
        return not all(any(name_matches(name, part) for part in pattern_parts) for name in dotted_names)

    return {
        path: filesystem.info(path) if info.get("islink") else info
        for path, info in filesystem.glob(pattern.replace("[^", "[!"), detail=True).items()
        if info["type"] != "directory" and not is_hidden(path)
    }
