"""Checksums of a shard's files. There is one for each page, so that a read checks no more than it needs."""

from collections.abc import Iterator
from pathlib import Path

import xxhash

from midtrain_common.errors import MidtrainError

PAGE = 4096
SUM_BYTES = 8
SUFFIX = ".sums"
PAGES_AT_ONCE = 1024


class Damaged(MidtrainError):
    """A file that is no longer what was written."""

    @staticmethod
    def rebuildable(path: Path) -> "Damaged":
        """Returns the error for a file that `prepare` writes again once it is missing."""
        return Damaged(f"{path} is damaged. Delete it and run again, and it is rebuilt.")


def page_sums(content: bytes) -> bytes:
    if 0 < len(content) <= PAGE:
        return xxhash.xxh3_64_digest(content)
    view = memoryview(content)
    return b"".join([xxhash.xxh3_64_digest(view[at : at + PAGE]) for at in range(0, len(content), PAGE)])


def file_sums(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while content := file.read(PAGE * PAGES_AT_ONCE):
            yield page_sums(content)


def write_sums(path: Path, sums: Path) -> None:
    with sums.open("wb") as file:
        file.writelines(file_sums(path))


def mismatch(path: Path, sums: Path) -> Damaged:
    remedy = "Delete it and run again, and it is rebuilt" if path.parent == sums.parent else "Restore it"
    return Damaged(f"{path} is damaged: it does not match its checksums. {remedy}.")


def verify_file(path: Path, sums: Path) -> None:
    if b"".join(file_sums(path)) != sums.read_bytes():
        raise mismatch(path, sums)
