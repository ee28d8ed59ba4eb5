"""Checksums of a build's files. Each 4 KiB page has one, so that a read verifies no more than it needs."""

from collections.abc import Iterator
from pathlib import Path

import xxhash

from midtrain_common.errors import MidtrainError

PAGE = 4096
"""The number of bytes that one checksum covers."""
SUM_BYTES = 8
SUFFIX = ".sums"
PAGES_AT_ONCE = 256


class Damaged(MidtrainError):
    """A file is no longer what was written."""

    @staticmethod
    def rebuildable(path: Path) -> "Damaged":
        """Returns the error for a file that `prepare` writes again once it is missing."""
        return Damaged(f"{path} is damaged. Delete it and run again, and it is rebuilt.")


def page_sums(content: bytes) -> bytes:
    """Returns the checksums of the pages of `content`, end to end."""
    if 0 < len(content) <= PAGE:
        return xxhash.xxh3_64_digest(content)
    view = memoryview(content)
    return b"".join([xxhash.xxh3_64_digest(view[start : start + PAGE]) for start in range(0, len(content), PAGE)])


def write_sums(path: Path, sums_path: Path) -> None:
    with path.open("rb") as file, sums_path.open("wb") as sums:
        while chunk := file.read(PAGE * PAGES_AT_ONCE):
            sums.write(page_sums(chunk))


def mismatch(path: Path, sums_path: Path) -> Damaged:
    """Returns the error for a file that fails its checksums. One outside the build cannot be rebuilt."""
    remedy = "Delete it and run again, and it is rebuilt" if path.is_relative_to(sums_path.parent) else "Restore it"
    return Damaged(f"{path} is damaged: it does not match its checksums. {remedy}.")


def verified_chunks(path: Path, sums_path: Path) -> Iterator[bytes]:
    """Yields a file's content in chunks, each verified first."""
    with path.open("rb") as file, sums_path.open("rb") as sums:
        while chunk := file.read(PAGE * PAGES_AT_ONCE):
            if page_sums(chunk) != sums.read(SUM_BYTES * PAGES_AT_ONCE):
                raise mismatch(path, sums_path)
            yield chunk
        if sums.read(1):
            raise mismatch(path, sums_path)


def verified_lines(path: Path, sums_path: Path) -> Iterator[bytes]:
    """Yields the lines of a file that ends in a newline, each verified first, without their newlines."""
    unfinished = b""
    for chunk in verified_chunks(path, sums_path):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines


def verify_file(path: Path, sums_path: Path) -> None:
    for _ in verified_chunks(path, sums_path):
        pass
