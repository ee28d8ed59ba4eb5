"""Checksums of a shard's files. Each 4 KiB page has one, so that a read verifies no more than it needs.

One file holds those of all of a shard's files: first the size of each file, and then the checksums of each in turn.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import xxhash

from midtrain_common.errors import MidtrainError

PAGE = 4096
"""The number of bytes that one checksum covers."""
SUM_BYTES = 8
SUFFIX = ".sums"
PAGES_AT_ONCE = 256
ABSENT = -1
"""The size that is recorded for a file that the shard does not have."""


class Damaged(MidtrainError):
    """A file is no longer what was written."""

    @staticmethod
    def rebuildable(path: Path) -> "Damaged":
        """Returns the error for a file that `prepare` writes again once it is missing."""
        return Damaged(f"{path} is damaged. Delete it and run again, and it is rebuilt.")


class ShardFile(NamedTuple):
    """One file of a shard, and where its checksums are. Paths are strings, which a dict finds faster."""

    path: str
    sums: str | None = None
    """The file of its checksums. Without one, nothing is verified."""
    sums_offset: int = 0
    size: int = ABSENT
    """Its size when the checksums were written."""


def page_sums(content: bytes) -> bytes:
    """Returns the checksums of the pages of `content`, end to end."""
    if 0 < len(content) <= PAGE:
        return xxhash.xxh3_64_digest(content)
    view = memoryview(content)
    return b"".join([xxhash.xxh3_64_digest(view[start : start + PAGE]) for start in range(0, len(content), PAGE)])


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(PAGE * PAGES_AT_ONCE):
            yield chunk


def sums_of(paths: Sequence[Path]) -> bytes:
    """Returns the content of the file of checksums for these files, of which some may be absent."""
    sizes = [path.stat().st_size if path.is_file() else ABSENT for path in paths]
    sums = (page_sums(chunk) for path, size in zip(paths, sizes, strict=True) if size > 0 for chunk in chunks_of(path))
    return b"".join([struct.pack(f"<{len(sizes)}q", *sizes), *sums])


def summed_files(paths: Sequence[str], sums_path: Path) -> list[ShardFile]:
    """Returns the files, each with the place of its checksums in what `sums_of` gave for them."""
    header = struct.Struct(f"<{len(paths)}q")
    try:
        with sums_path.open("rb", buffering=0) as sums:
            sizes = header.unpack(sums.read(header.size))
            sums_size = sums.seek(0, 2)
    except (FileNotFoundError, struct.error):
        raise Damaged.rebuildable(sums_path) from None
    *offsets, end = accumulate((-(-size // PAGE) * SUM_BYTES for size in sizes), initial=header.size)
    if end != sums_size or min(sizes) < ABSENT:
        raise Damaged.rebuildable(sums_path)
    return [ShardFile(path, str(sums_path), *place) for path, *place in zip(paths, offsets, sizes, strict=True)]


def mismatch(file: ShardFile) -> Damaged:
    """Returns the error for a file that fails its checksums. One that midtrain did not write cannot be rebuilt."""
    is_ours = file.sums and Path(file.path).parent == Path(file.sums).parent
    remedy = "Delete it and run again, and it is rebuilt" if is_ours else "Restore it"
    return Damaged(f"{file.path} is damaged: it does not match its checksums. {remedy}.")


def verified_chunks(file: ShardFile) -> Iterator[bytes]:
    """Yields a file's content in chunks, each verified first if the file has checksums."""
    path = Path(file.path)
    if not file.sums:
        yield from chunks_of(path)
        return
    if not path.is_file() or path.stat().st_size != file.size:
        raise mismatch(file)
    with Path(file.sums).open("rb") as sums:
        sums.seek(file.sums_offset)
        for chunk in chunks_of(path):
            actual = page_sums(chunk)
            if actual != sums.read(len(actual)):
                raise mismatch(file)
            yield chunk


def verify_file(file: ShardFile) -> None:
    for _ in verified_chunks(file):
        pass
