"""Megatron's .bin/.idx files, written and read without Megatron or torch."""

import os
import struct
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from data_prep.shards import checksums
from data_prep.shards.checksums import PAGE, SUM_BYTES, Damaged
from midtrain_common.errors import MidtrainError

Ints = NDArray[np.integer]
MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type code, sequences, entries in the document index.
TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
INT32, INT64 = np.dtype("<i4"), np.dtype("<i8")
OPEN_FILES = 128
NAMES = ".names.jsonl"
PROMPTS = ".prompts"
"""Beside a shard whose documents have prompts: their lengths, as 32-bit integers."""


def beside(prefix: Path, suffix: str) -> Path:
    return prefix.with_name(prefix.name + suffix)


def narrowed(values: np.ndarray) -> np.ndarray:
    """In half the memory, where they fit. For tables that every rank holds of every source."""
    return values.astype(np.int32) if values.itemsize > 4 and values.max(initial=0) < 2**31 else values


def token_type(vocabulary: int) -> np.dtype:
    return np.dtype(np.uint16 if vocabulary <= 2**16 else np.int32)


class ShardWriter:
    """One sequence for each document."""

    def __init__(self, prefix: Path, dtype: np.dtype) -> None:
        self.prefix, self.dtype = prefix, dtype
        self.lengths = array("i")
        self.tokens = beside(prefix, ".bin").open("wb", buffering=1 << 20)

    def add(self, ids: ArrayLike) -> bytes:
        tokens = np.asarray(ids, dtype=self.dtype)
        self.lengths.append(len(tokens))
        self.tokens.write(content := tokens.tobytes())
        return content

    def copy(self, shard: "Shard", wanted: np.ndarray) -> None:
        """Some documents of another shard, each run of neighbours in one go."""
        edges, size = shard.edges(OpenFiles(), 0, shard.documents), self.dtype.itemsize
        self.lengths.extend(np.diff(edges)[wanted].tolist())
        runs = edges[np.flatnonzero(np.diff(wanted, prepend=False, append=False))].reshape(-1, 2) * size
        with beside(shard.prefix, ".bin").open("rb") as file:
            for start, end in runs.tolist():
                file.seek(start)
                self.tokens.writelines(file.read(min(end - at, 1 << 20)) for at in range(start, end, 1 << 20))

    def close(self) -> None:
        self.tokens.close()
        lengths = np.array(self.lengths, dtype="<i4")
        pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * self.dtype.itemsize
        code = next(code for code, name in TYPES.items() if name == self.dtype.name)
        with beside(self.prefix, ".idx").open("wb") as index:
            index.write(HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1))
            for table in (lengths, pointers, np.arange(len(lengths) + 1, dtype="<i8")):
                index.write(table.tobytes())


class ShardFile(NamedTuple):
    """One file of a shard, and the file of its checksums. Both are strings, which a dict finds faster than paths."""

    path: str
    sums: str | None


class OpenFiles:
    """Keeps the files used last open: opening is slow on shared storage, and a source may have thousands."""

    def __init__(self) -> None:
        self.files: OrderedDict[str, BinaryIO] = OrderedDict()

    def _bytes(self, path: str, offset: int, size: int) -> bytes:
        if file := self.files.get(path):
            self.files.move_to_end(path)
        else:
            file = self.files[path] = Path(path).open("rb", buffering=0)  # noqa: SIM115 (closed below)
            if len(self.files) > OPEN_FILES:
                self.files.popitem(last=False)[1].close()
        return os.pread(file.fileno(), size, offset)

    def read(self, file: ShardFile, dtype: np.dtype, offset: int, count: int) -> NDArray:
        """`count` numbers from byte `offset` on. The pages that hold them are checked, if the file has checksums."""
        first_page, skip = divmod(offset, PAGE)
        end = skip + count * dtype.itemsize
        pages = -(-end // PAGE)
        content = self._bytes(file.path, first_page * PAGE, pages * PAGE)
        if len(content) < end:
            raise Damaged(f"{file.path} ends early. It was cut short or changed after it was prepared.")
        if file.sums and checksums.page_sums(content) != self._bytes(
            file.sums, first_page * SUM_BYTES, pages * SUM_BYTES
        ):
            raise checksums.mismatch(Path(file.path), Path(file.sums))
        return np.frombuffer(content, dtype, count, skip)

    def close(self) -> None:
        while self.files:
            self.files.popitem()[1].close()

    __del__ = close


@dataclass(frozen=True)
class Shard:
    prefix: Path
    dtype: np.dtype
    sequences: int
    documents: int
    tokens: int
    sums_prefix: Path | None = None

    @classmethod
    def open(cls, prefix: Path, sums_prefix: Path | None = None) -> "Shard":
        index, data = beside(prefix, ".idx"), beside(prefix, ".bin")
        if missing := [path for path in (index, data) if not path.is_file()]:
            raise MidtrainError(f"{missing[0]} is missing.")
        with index.open("rb") as file:
            magic, version, code, sequences, entries = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
            if (magic, version) != (MAGIC, 1) or code not in TYPES:
                raise MidtrainError(f"{index} is not a Megatron index of token ids.")
            if index.stat().st_size != HEADER.size + 12 * sequences + 8 * entries:
                raise MidtrainError(f"{index} has the wrong size for its {sequences:,} sequences. Is it cut short?")
            dtype, size = np.dtype(TYPES[code]), 0
            if sequences:
                (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, HEADER.size + 4 * sequences - 4))
                (pointer,) = struct.unpack("<q", os.pread(file.fileno(), 8, HEADER.size + 12 * sequences - 8))
                size = pointer + length * dtype.itemsize
        if data.stat().st_size != size:
            raise MidtrainError(f"{data} has {data.stat().st_size:,} bytes, and its index describes {size:,}.")
        return cls(prefix, dtype, sequences, max(entries - 1, 0), size // dtype.itemsize, sums_prefix)

    def file(self, suffix: str) -> ShardFile:
        sums = str(beside(self.sums_prefix, suffix + checksums.SUFFIX)) if self.sums_prefix else None
        return ShardFile(str(beside(self.prefix, suffix)), sums)

    @cached_property
    def index_file(self) -> ShardFile:
        return self.file(".idx")

    @cached_property
    def data_file(self) -> ShardFile:
        return self.file(".bin")

    @cached_property
    def prompts_file(self) -> ShardFile:
        return self.file(PROMPTS)

    def checked_files(self) -> list[tuple[Path, Path]]:
        """Each of its files that has checksums, with the file of those."""
        files = (self.data_file, self.index_file, self.prompts_file)
        return [(Path(path), Path(sums)) for path, sums in files if sums and Path(path).is_file()]

    def write_checksums(self) -> None:
        for path, sums in self.checked_files():
            checksums.write_sums(path, sums)

    def prompt_lengths(self, files: OpenFiles, first: int, count: int) -> Ints:
        return files.read(self.prompts_file, INT32, 4 * first, count)

    def edges(self, files: OpenFiles, first: int, last: int) -> Ints:
        """The token at which each of documents first..last-1 starts, and where the last of them ends."""
        index = self.index_file
        sequences = files.read(index, INT64, HEADER.size + 12 * self.sequences + 8 * first, last - first + 1)
        low, high = int(sequences[0]), min(int(sequences[-1]) + 1, self.sequences)
        pointers = files.read(index, INT64, HEADER.size + 4 * self.sequences + 8 * low, high - low)
        return np.append(pointers // self.dtype.itemsize, self.tokens)[sequences - low]

    def read(self, files: OpenFiles, start: int, length: int) -> NDArray:
        return files.read(self.data_file, self.dtype, start * self.dtype.itemsize, length)

    def each_document(self) -> Iterator[NDArray]:
        for path, sums in self.checked_files():
            checksums.verify_file(path, sums)
        edges = self.edges(OpenFiles(), 0, self.documents) if self.documents else np.zeros(1, np.int64)
        with beside(self.prefix, ".bin").open("rb", buffering=1 << 22) as file:
            for length in np.diff(edges).tolist():
                yield np.frombuffer(file.read(length * self.dtype.itemsize), self.dtype)
