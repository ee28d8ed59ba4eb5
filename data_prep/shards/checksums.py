"""Checksums of a shard's files. Each 4 KiB page has one, so that a read verifies no more than it needs.

One file holds those of all of a shard's files: first the size of each file, and then the checksums of each in turn.
"""

import struct
import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import xxhash

from midtrain_common.errors import Damaged

PAGE = 4096
"""The number of bytes that one checksum covers."""
SUM_BYTES = 8
SUFFIX = ".sums"
PAGES_AT_ONCE = 256
ABSENT = -1
"""The size that is recorded for a file that the shard does not have."""


class ShardFile(NamedTuple):
    """One file of a shard, and where its checksums are. Paths are strings, which a dict finds faster."""

    path: str
    sums: str | None = None
    """The file of its checksums. Without one, nothing is verified."""
    sums_offset: int = 0
    size: int = ABSENT
    """Its size when the checksums were written."""
    window: range | None = None
    """The bytes of the file that are the shard's, if not all are. Offsets, pages and `size` count from its start."""

    def present_size(self) -> int:
        """Its size now, or `ABSENT`."""
        if not Path(self.path).is_file():
            return ABSENT
        size = Path(self.path).stat().st_size
        return size if self.window is None else len(range(self.window.start, min(size, self.window.stop)))


def page_sums(content: bytes) -> bytes:
    """Returns the checksums of the pages of `content`, end to end."""
    if 0 < len(content) <= PAGE:
        return xxhash.xxh3_64_digest(content)
    view = memoryview(content)
    return b"".join([xxhash.xxh3_64_digest(view[start : start + PAGE]) for start in range(0, len(content), PAGE)])


def chunks_of(path: Path, window: range | None = None) -> Iterator[bytes]:
    """Yields a file's bytes, or those in `window`."""
    window = range(sys.maxsize) if window is None else window
    with path.open("rb") as file:
        file.seek(window.start)
        while chunk := file.read(min(PAGE * PAGES_AT_ONCE, window.stop - file.tell())):
            yield chunk


def sums_of(paths: Sequence[Path]) -> bytes:
    """Returns `sums_of_files` for whole files."""
    return sums_of_files([ShardFile(str(path)) for path in paths])


def sums_of_files(files: Sequence[ShardFile]) -> bytes:
    """Returns the content of the file of checksums for these files, of which some may be absent."""
    sizes = [file.present_size() for file in files]
    present = (file for file, size in zip(files, sizes, strict=True) if size > 0)
    sums = (page_sums(chunk) for file in present for chunk in chunks_of(Path(file.path), file.window))
    return b"".join([struct.pack(f"<{len(sizes)}q", *sizes), *sums])


def summed_files(files: Sequence[ShardFile], sums_path: Path) -> list[ShardFile]:
    """Returns the files, each with the place of its checksums in what `sums_of` gave for them."""
    header = struct.Struct(f"<{len(files)}q")
    try:
        with sums_path.open("rb", buffering=0) as sums:
            sizes = header.unpack(sums.read(header.size))
            sums_size = sums.seek(0, 2)
    except (FileNotFoundError, struct.error):
        raise Damaged.rebuildable(sums_path) from None
    *offsets, end = accumulate((-(-size // PAGE) * SUM_BYTES for size in sizes), initial=header.size)
    if end != sums_size or min(sizes) < ABSENT:
        raise Damaged.rebuildable(sums_path)
    places = zip(files, offsets, sizes, strict=True)
    return [ShardFile(file.path, str(sums_path), offset, size, file.window) for file, offset, size in places]


def mismatch(file: ShardFile) -> Damaged:
    """Returns the error for a file that fails its checksums. One that midtrain did not write cannot be rebuilt."""
    is_ours = file.sums and Path(file.path).parent == Path(file.sums).parent
    remedy = "Delete it and run again, and it is rebuilt" if is_ours else "Restore it"
    return Damaged(f"{file.path} is damaged: it does not match its checksums. {remedy}.")


def verified_chunks(file: ShardFile) -> Iterator[bytes]:
    """Yields a file's content in chunks, each verified first if the file has checksums."""
    path = Path(file.path)
    if not file.sums:
        yield from chunks_of(path, file.window)
        return
    if file.present_size() != file.size:
        raise mismatch(file)
    with Path(file.sums).open("rb") as sums:
        sums.seek(file.sums_offset)
        for chunk in chunks_of(path, file.window):
            actual = page_sums(chunk)
            if actual != sums.read(len(actual)):
                raise mismatch(file)
            yield chunk


def verify_file(file: ShardFile) -> None:
    for _ in verified_chunks(file):
        pass
