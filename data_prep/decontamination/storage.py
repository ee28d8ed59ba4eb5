"""The files of an index, which are flat arrays that every worker maps, and the scratch files of building one."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

ROWS_PER_PARTITION = 1 << 16
MAX_PARTITION_BITS = 10
MAX_BUFFERED_ROWS = 1 << 22


def append(path: Path, content: np.ndarray | bytes) -> None:
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else content.tobytes())


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """The read-only array in a file. All processes of a node share its pages, and read only those that they use."""
    if not path.is_file() or not path.stat().st_size:
        return np.frombuffer(b"", dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


def rows_of(dtype: np.dtype, **columns: np.ndarray) -> np.ndarray:
    """A structured array with these columns. Its other fields are zero."""
    rows = np.zeros(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        rows[name] = column
    return rows


def shifted(rows: np.ndarray, **amounts: int) -> np.ndarray:
    """A copy of a structured array, with these amounts added to the fields of those names."""
    rows = rows.copy()
    for name, amount in amounts.items():
        rows[name] += amount
    return rows


def append_records(path: Path, records: Iterable[Sequence[Any]]) -> None:
    """Appends JSON arrays to a file that `Records` reads."""
    lines = [json.dumps(record, ensure_ascii=False).encode(errors="surrogatepass") + b"\n" for record in records]
    size = path.stat().st_size if path.is_file() else 0
    append(path.with_suffix(".ends"), size + np.cumsum([len(line) for line in lines], dtype=np.int64))
    append(path, b"".join(lines))


class Records[Record]:
    """Records by their number. Each is read when it is asked for, and is made by `make` from its fields."""

    def __init__(self, path: Path, make: Callable[..., Record]) -> None:
        self._bytes = map_array(path, np.uint8)
        self._ends = map_array(path.with_suffix(".ends"), np.int64)
        self._make = make

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: int) -> Record:
        line = self._bytes[self._ends[number - 1] if number else 0 : self._ends[number]]
        return self._make(*json.loads(line.tobytes()))


class HashPartitions:
    """Rows with a field `hash`, in a scratch file for each value of its top bits, so that one file fits in memory."""

    def __init__(self, folder: Path, dtype: np.dtype, expected_rows: int) -> None:
        folder.mkdir()
        self.bits = min((expected_rows // ROWS_PER_PARTITION).bit_length(), MAX_PARTITION_BITS)
        self._paths = [folder / str(number) for number in range(1 << self.bits)]
        self._dtype = dtype
        self._buffer: list[np.ndarray] = []
        self._buffered_rows = 0
        # Each flush opens every file, so a larger index flushes more rows at a time.
        self._max_buffered_rows = min(max(expected_rows // 32, ROWS_PER_PARTITION), MAX_BUFFERED_ROWS)

    def add(self, rows: np.ndarray) -> None:
        self._buffer.append(rows)
        self._buffered_rows += len(rows)
        if self._buffered_rows >= self._max_buffered_rows:
            self._flush()

    def _flush(self) -> None:
        rows = np.concatenate([np.empty(0, self._dtype), *self._buffer])
        self._buffer = []
        self._buffered_rows = 0
        partitions = (rows["hash"] >> np.uint64(64 - self.bits)).astype(np.uint16)
        ends = np.cumsum(np.bincount(partitions, minlength=len(self._paths)))
        rows = rows.take(np.argsort(partitions, kind="stable"))
        for path, piece in zip(self._paths, np.split(rows, ends[:-1]), strict=True):
            append(path, piece)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yields each partition, by rising top bits, with its rows in the order in which they were added."""
        self._flush()
        for path in self._paths:
            yield np.fromfile(path, self._dtype)
