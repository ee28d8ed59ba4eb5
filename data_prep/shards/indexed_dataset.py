"""Megatron's `IndexedDataset` files (.bin and .idx), written and read without Megatron or torch.

After its header, the .idx file has three tables: each sequence's length (int32), each sequence's byte offset in the
.bin file (int64), and each document's first sequence followed by the number of sequences (int64).

A shard of a token array has an index of its own, and its tokens are a range of the user's file. See `ArrayRange`.
"""

import io
import json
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
from data_prep.shards.checksums import PAGE, SUM_BYTES, ShardFile
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.files import Json, read_json, write_bytes, write_json

Ints = NDArray[np.integer]
MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")
"""The magic bytes, the version, the dtype's code, the number of sequences, and the length of the document table."""
DTYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
INT32 = np.dtype("<i4")
INT64 = np.dtype("<i8")
MAX_OPEN_FILES = 128
COPY_BYTES = 1 << 20

# The suffixes of the files that midtrain keeps beside a shard.
NAMES = ".names.jsonl"
"""A line for each document, with its id, its place in the input, and the notes of source steps."""
SPANS = ".spans.npy"
"""Where each document's prompt starts and ends in its text, [documents, 2], if a source step or field marks one."""
PROMPTS = ".prompts"
"""Each document's prompt length in tokens, as int32. Only a source with a `prompt` has it."""
ORIGIN = ".midtrain.json"
"""The tokenizer's fingerprint, which is checked if the shard is later given as an `indexed` source."""
ARRAY = ".array.json"
"""The `ArrayRange` of a shard whose tokens lie in a token array."""
IF_MOVED = (
    " If it was moved, run `midtrain prepare` with its new place. A stage that began before a benchmark or a source "
    "was added needs a link to it in the old place."
)
SUMMED = (".bin", ".idx", PROMPTS, SPANS, NAMES)
"""The files that have checksums, in the order in which they are stored."""


def beside(prefix: Path, suffix: str) -> Path:
    """Returns `prefix` with `suffix` appended. `Path.with_suffix` would cut a prefix that holds a dot."""
    return prefix.with_name(prefix.name + suffix)


def narrowed(values: np.ndarray) -> np.ndarray:
    """Returns int64 values as int32 if they fit. It halves the tables that every rank holds for every source."""
    if values.itemsize > 4 and values.max(initial=0) < 2**31:
        return values.astype(np.int32)
    return values


def token_type(vocab_size: int) -> np.dtype:
    """Returns the dtype in which a shard stores token ids."""
    return np.dtype(np.uint16 if vocab_size <= 2**16 else np.int32)


class ArrayRange(NamedTuple):
    """Where in a token array a shard's tokens lie. The offsets in its .idx count from the start of that file."""

    path: str
    file_size: int
    first_byte: int
    stop_byte: int
    first_token: int
    """The offset of the shard's first token among the array's."""

    @staticmethod
    def of(prefix: Path) -> "ArrayRange | None":
        """Returns a shard's range, or None if it has a .bin file of its own."""
        path = beside(prefix, ARRAY)
        if not path.is_file():
            return None
        try:
            return ArrayRange(**read_json(path))
        except (MidtrainError, TypeError):
            raise Damaged.rebuildable(path) from None

    def write(self, prefix: Path) -> None:
        write_json(beside(prefix, ARRAY), self._asdict())


def array_name(path: str, offset: int) -> Json:
    """Returns the id and place of the document that starts at this token offset of an array."""
    return {"id": f"{path}:{offset}", "place": f"{path}, token {offset}"}


class ShardWriter:
    """Writes a shard in which each document is one sequence. `close` writes the index."""

    def __init__(self, prefix: Path, dtype: np.dtype) -> None:
        self.prefix = prefix
        self.dtype = dtype
        self.lengths = array("i")
        self.data_file = beside(prefix, ".bin").open("wb", buffering=COPY_BYTES)

    def add(self, token_ids: ArrayLike) -> bytes:
        """Appends a document, and returns its bytes as stored."""
        tokens = np.asarray(token_ids, dtype=self.dtype)
        content = tokens.tobytes()
        self.lengths.append(len(tokens))
        self.data_file.write(content)
        return content

    def copy(self, shard: "Shard", mask: np.ndarray) -> None:
        """Appends the documents of another shard that `mask` [documents] selects, each run of neighbours at once."""
        offsets = shard.document_offsets(OpenFiles(), 0, shard.documents)
        self.lengths.extend(np.diff(offsets)[mask].tolist())
        run_edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        byte_ranges = offsets[run_edges].reshape(-1, 2) * self.dtype.itemsize
        with beside(shard.prefix, ".bin").open("rb") as file:
            for start, end in byte_ranges.tolist():
                file.seek(start)
                for position in range(start, end, COPY_BYTES):
                    self.data_file.write(file.read(min(end - position, COPY_BYTES)))

    def close(self) -> None:
        self.data_file.close()
        write_index(self.prefix, np.array(self.lengths), self.dtype)


def write_index(prefix: Path, lengths: Ints, dtype: np.dtype, first_byte: int = 0) -> None:
    """Writes the .idx file of a shard in which each document is one sequence."""
    pointers = first_byte + (np.cumsum(lengths, dtype=INT64) - lengths) * dtype.itemsize
    dtype_code = next(code for code, name in DTYPE_CODES.items() if name == dtype.name)
    with beside(prefix, ".idx").open("wb") as index:
        index.write(HEADER.pack(MAGIC, 1, dtype_code, len(lengths), len(lengths) + 1))
        for table in (lengths.astype(INT32), pointers.astype(INT64), np.arange(len(lengths) + 1, dtype=INT64)):
            index.write(table.tobytes())


def shard_files(prefix: Path, sums_prefix: Path | None) -> dict[str, ShardFile]:
    """Returns the files that a shard may have, by suffix, each with the place of its checksums."""
    files = [ShardFile(f"{prefix}{suffix}") for suffix in SUMMED]
    if in_array := ArrayRange.of(prefix):
        files[SUMMED.index(".bin")] = ShardFile(in_array.path, window=range(in_array.first_byte, in_array.stop_byte))
    if sums_prefix:
        files = checksums.summed_files(files, beside(sums_prefix, checksums.SUFFIX))
    return dict(zip(SUMMED, files, strict=True))


def shard_sums(prefix: Path) -> bytes:
    """Returns the content of a shard's file of checksums."""
    return checksums.sums_of_files(list(shard_files(prefix, None).values()))


class OpenFiles:
    """A least-recently-used cache of open files. Opening is slow on shared storage, and a source may have thousands."""

    def __init__(self) -> None:
        self.files: OrderedDict[str, BinaryIO] = OrderedDict()

    def _read_bytes(self, path: str, offset: int, size: int) -> bytes:
        if file := self.files.get(path):
            self.files.move_to_end(path)
        else:
            file = Path(path).open("rb", buffering=0)  # noqa: SIM115 (closed on eviction, or by `close`)
            self.files[path] = file
            if len(self.files) > MAX_OPEN_FILES:
                _, oldest = self.files.popitem(last=False)
                oldest.close()
        return os.pread(file.fileno(), size, offset)

    def read(self, file: ShardFile, dtype: np.dtype, offset: int, count: int) -> NDArray:
        """Returns `count` numbers from byte `offset` on. Their pages are verified, if the file has checksums."""
        first_page, offset_in_page = divmod(offset, PAGE)
        end = offset_in_page + count * dtype.itemsize
        num_pages = -(-end // PAGE)
        start, size = first_page * PAGE, num_pages * PAGE
        if file.window is not None:
            start += file.window.start
            size = max(min(size, file.window.stop - start), 0)
        content = self._read_bytes(file.path, start, size)
        if len(content) < end:
            raise Damaged(f"{file.path} ends early. It was cut short or changed after it was prepared.")
        if file.sums:
            expected = self._read_bytes(file.sums, file.sums_offset + first_page * SUM_BYTES, num_pages * SUM_BYTES)
            if checksums.page_sums(content) != expected:
                raise checksums.mismatch(file)
        return np.frombuffer(content, dtype, count, offset_in_page)

    def close(self) -> None:
        while self.files:
            _, file = self.files.popitem()
            file.close()

    __del__ = close


@dataclass(frozen=True)
class Shard:
    """A .bin/.idx pair, with the counts from its header. It holds no open file and no table."""

    prefix: Path
    dtype: np.dtype
    sequences: int
    documents: int
    tokens: int
    sums_prefix: Path | None = None
    """The prefix of the file of its checksums. Without one, nothing is verified."""
    in_array: ArrayRange | None = None

    @classmethod
    def open(cls, prefix: Path, sums_prefix: Path | None = None) -> "Shard":
        """Reads the header, and refuses files whose sizes do not agree with it."""
        index_path = beside(prefix, ".idx")
        in_array = ArrayRange.of(prefix)
        data_path = Path(in_array.path) if in_array else beside(prefix, ".bin")
        for path in (index_path, data_path):
            if not path.is_file():
                raise MidtrainError(f"{path} is missing.{IF_MOVED if in_array and path == data_path else ''}")
        with index_path.open("rb") as file:
            magic, version, dtype_code, sequences, entries = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
            if (magic, version) != (MAGIC, 1) or dtype_code not in DTYPE_CODES:
                raise MidtrainError(f"{index_path} is not a Megatron index of token ids.")
            if index_path.stat().st_size != HEADER.size + 12 * sequences + 8 * entries:
                raise MidtrainError(
                    f"{index_path} has the wrong size for its {sequences:,} sequences. Is it cut short?"
                )
            dtype = np.dtype(DTYPE_CODES[dtype_code])
            size = 0
            if sequences:
                (last_length,) = struct.unpack("<i", os.pread(file.fileno(), 4, HEADER.size + 4 * sequences - 4))
                (last_pointer,) = struct.unpack("<q", os.pread(file.fileno(), 8, HEADER.size + 12 * sequences - 8))
                size = last_pointer + last_length * dtype.itemsize
        file_size = in_array.file_size if in_array else size
        if data_path.stat().st_size != file_size:
            raise MidtrainError(
                f"{data_path} has {data_path.stat().st_size:,} bytes, and its index describes {file_size:,}."
            )
        if in_array:
            size = in_array.stop_byte - in_array.first_byte
        return cls(prefix, dtype, sequences, max(entries - 1, 0), size // dtype.itemsize, sums_prefix, in_array)

    @property
    def data_path(self) -> Path:
        """The file that holds its tokens."""
        return Path(self.in_array.path) if self.in_array else beside(self.prefix, ".bin")

    @property
    def first_byte(self) -> int:
        """Where in that file they start. Its token offsets count from there."""
        return self.in_array.first_byte if self.in_array else 0

    @cached_property
    def _files(self) -> dict[str, ShardFile]:
        return shard_files(self.prefix, self.sums_prefix)

    def _has(self, suffix: str) -> bool:
        """Returns whether the shard has such a file, or had one when its checksums were written."""
        file = self._files[suffix]
        return file.size != checksums.ABSENT if file.sums else Path(file.path).is_file()

    def write_checksums(self) -> None:
        assert self.sums_prefix
        write_bytes(beside(self.sums_prefix, checksums.SUFFIX), shard_sums(self.prefix))

    def verify(self, *suffixes: str) -> None:
        """Reads the files with these suffixes, or else all, against their checksums."""
        for suffix in suffixes or SUMMED:
            if self.sums_prefix and self._has(suffix):
                checksums.verify_file(self._files[suffix])

    def prompt_lengths(self, files: OpenFiles, first: int, count: int) -> Ints:
        """Returns the prompt lengths [count] of the documents from `first` on."""
        return files.read(self._files[PROMPTS], INT32, 4 * first, count)

    def document_offsets(self, files: OpenFiles, first: int, stop: int) -> Ints:
        """Returns the token offsets [stop - first + 1] of documents `first` to `stop - 1`, and of their end."""
        document_table = HEADER.size + 12 * self.sequences
        sequences = files.read(self._files[".idx"], INT64, document_table + 8 * first, stop - first + 1)
        low = int(sequences[0])
        high = min(int(sequences[-1]) + 1, self.sequences)
        pointer_table = HEADER.size + 4 * self.sequences
        pointers = files.read(self._files[".idx"], INT64, pointer_table + 8 * low, high - low)
        return np.append((pointers - self.first_byte) // self.dtype.itemsize, self.tokens)[sequences - low]

    def read(self, files: OpenFiles, start: int, length: int) -> NDArray:
        """Returns the token ids [length] from token offset `start` on."""
        return files.read(self._files[".bin"], self.dtype, start * self.dtype.itemsize, length)

    def each_document(self) -> Iterator[NDArray]:
        """Yields each document's token ids, after verifying the whole shard."""
        self.verify(".bin", ".idx")
        if not self.documents:
            return
        lengths = np.diff(self.document_offsets(OpenFiles(), 0, self.documents))
        with self.data_path.open("rb", buffering=1 << 22) as file:
            file.seek(self.first_byte)
            for length in lengths.tolist():
                yield np.frombuffer(file.read(length * self.dtype.itemsize), self.dtype)

    def _content(self, suffix: str) -> bytes:
        return b"".join(checksums.verified_chunks(self._files[suffix]))

    def prompt_spans(self) -> Ints | None:
        """Returns where each document's prompt starts and ends in its text, [documents, 2], if that is recorded."""
        return np.load(io.BytesIO(self._content(SPANS))) if self._has(SPANS) else None

    @property
    def has_names(self) -> bool:
        return self._has(NAMES)

    def name_lines(self) -> list[bytes]:
        """Returns each document's line of the file of names, verified if it has checksums."""
        return self._content(NAMES).splitlines()

    @cached_property
    def _kept_name_lines(self) -> list[bytes]:
        """`name_lines`, read once, since a probe asks for the notes of every document that it trains on."""
        return self.name_lines()

    @cached_property
    def _array_offsets(self) -> Ints:
        """Where each document starts among the tokens of its array, [documents]."""
        assert self.in_array
        return self.in_array.first_token + self.document_offsets(OpenFiles(), 0, self.documents)[:-1]

    def default_name(self, row: int) -> Json:
        """Returns the id and place of a document, for a shard that has no file of names."""
        if self.in_array:
            return array_name(self.in_array.path, int(self._array_offsets[row]))
        return {"id": f"{self.prefix}:{row}", "place": f"{self.prefix}, document {row}"}

    def row_named(self, document_id: str) -> int | None:
        """Returns the row whose `default_name` has this id, if there is one."""
        path, _, number = document_id.rpartition(":")
        if path != (self.in_array.path if self.in_array else str(self.prefix)) or not number.isdecimal():
            return None
        row = int(self._array_offsets.searchsorted(int(number))) if self.in_array else int(number)
        return row if row < self.documents and self.default_name(row)["id"] == document_id else None

    def describe(self, row: int) -> Json:
        """Returns a document's id, its place in the input, and the notes of source steps."""
        if not self.has_names:
            return self.default_name(row)
        try:
            return json.loads(self._kept_name_lines[row])
        except (ValueError, IndexError):
            raise Damaged.rebuildable(beside(self.prefix, NAMES)) from None
