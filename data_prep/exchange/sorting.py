"""Sorting more records than fit in memory, and reading through sorted ones.

Records are numpy structured arrays. They come in *chunks*: an iterable of arrays that stands for their concatenation.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from data_prep.exchange.blocks import Block, append_block, read_block

Chunks = Iterable[np.ndarray]
RUN_BYTES = 16 << 20
"""About how much is sorted in memory at once."""
CHUNK_BYTES = 128 << 10
"""The most that a sorted chunk, or a block of a run on disk, holds."""
MAX_MERGED_RUNS = 128


def joined(chunks: Sequence[np.ndarray]) -> np.ndarray:
    """The concatenation of one or more chunks. `np.concatenate` would copy them field by field."""
    return np.concatenate([np.ascontiguousarray(chunk).view(np.uint8) for chunk in chunks]).view(chunks[0].dtype)


def starts_group(records: np.ndarray, fields: Sequence[str]) -> np.ndarray:
    """[records] bool: whether each differs from the one before it in any of `fields`. The first does."""
    differs = np.zeros(len(records), bool)
    differs[:1] = True
    for field in fields:
        differs[1:] |= records[field][1:] != records[field][:-1]
    return differs


def has_equal_neighbour(values: np.ndarray) -> np.ndarray:
    """[values] bool"""
    equals_next = values[1:] == values[:-1]
    is_tied = np.zeros(len(values), bool)
    is_tied[:-1] = equals_next
    is_tied[1:] |= equals_next
    return is_tied


def sort(records: np.ndarray, fields: Sequence[str]) -> np.ndarray:
    """The records in the order of `fields`, of which the first is a uint64.

    numpy sorts numbers several times as fast as it finds their order. So each record's index takes the place of the
    lowest bits of its first field, and only the ties that this leaves take the slow sort by whole fields.
    """
    index_bits = len(records).bit_length()
    leading = records[fields[0]]
    unused_bits = 64 - int(leading.max(initial=1)).bit_length()
    packed = leading >> max(index_bits - unused_bits, 0) << index_bits | np.arange(len(records), dtype=np.uint64)
    packed.sort()
    order = (packed & (1 << index_bits) - 1).view(np.int64)
    is_tied = has_equal_neighbour(packed >> index_bits)
    tied = order[is_tied]
    order[is_tied] = tied[np.lexsort([records[field][tied] for field in reversed(fields)])]
    return records.take(order)


def in_chunks(records: np.ndarray) -> Iterator[np.ndarray]:
    size = max(CHUNK_BYTES // records.itemsize, 1)
    return (records[start : start + size] for start in range(0, len(records), size))


def gathered(chunks: Chunks, min_bytes: int) -> Iterator[np.ndarray]:
    """Yields the records in arrays of at least `min_bytes`, but for the last."""
    waiting: list[np.ndarray] = []
    size = 0
    for chunk in chunks:
        waiting.append(chunk)
        size += chunk.nbytes
        if size >= min_bytes:
            # The list is emptied first, so that the records are not held twice while the caller works.
            waiting = [joined(waiting)]
            yield waiting.pop()
            size = 0
    if size:
        waiting = [joined(waiting)]
        yield waiting.pop()


def count_up_to(records: np.ndarray, fields: Sequence[str], bound: tuple[np.generic, ...]) -> int:
    """How many of the sorted records are at most `bound`, which has a value for each of `fields`."""
    start, end = 0, len(records)
    for field, value in zip(fields, bound, strict=True):
        column = np.ascontiguousarray(records[field][start:end])
        start, end = start + int(column.searchsorted(value)), start + int(column.searchsorted(value, "right"))
    return end


def merged(runs: Sequence[Iterator[np.ndarray]], fields: Sequence[str]) -> Iterator[np.ndarray]:
    """Merges sorted runs, of which it holds a chunk each. No chunk may be empty."""

    def key_of(record: np.void) -> tuple[np.generic, ...]:
        return tuple(record[field] for field in fields)

    heads = {index: next(run) for index, run in enumerate(runs)}
    while heads:
        # All that is still on disk comes after this.
        bound = min(key_of(head[-1]) for head in heads.values())
        ready = []
        for index, head in list(heads.items()):
            if key_of(head[0]) > bound:
                continue
            count = count_up_to(head, fields, bound)
            ready.append(head[:count])
            rest = head[count:] if count < len(head) else next(runs[index], None)
            if rest is None:
                del heads[index]
            else:
                heads[index] = rest
        yield sort(joined(ready), fields) if len(ready) > 1 else ready[0]


class RunFile:
    """Sorted runs in a temporary file. A run is a list of blocks."""

    def __init__(self, file: IO[bytes], dtype: np.dtype, scratch: Path) -> None:
        self._file = file
        self._dtype = dtype
        self._scratch = scratch

    def write(self, chunks: Chunks) -> list[Block]:
        pieces = chain.from_iterable(map(in_chunks, gathered(chunks, CHUNK_BYTES)))
        run = [append_block(self._file, piece.tobytes()) for piece in pieces]
        self._file.flush()
        return run

    def read(self, run: list[Block]) -> Iterator[np.ndarray]:
        return (np.frombuffer(read_block(self._file, block, self._scratch), self._dtype) for block in run)


def sorted_chunks(chunks: Chunks, fields: Sequence[str], scratch: Path) -> Iterator[np.ndarray]:
    """Yields the records in the order of `fields`, in chunks that are not empty. Ties are in no defined order.

    More than `RUN_BYTES` go through a temporary file in the folder `scratch`.
    """
    batches = gathered(chunks, RUN_BYTES)
    if (batch := next(batches, None)) is None:
        return
    if batch.nbytes < RUN_BYTES:
        batch = sort(batch, fields)
        yield from in_chunks(batch)
        return
    with tempfile.TemporaryFile(dir=scratch) as file:
        run_file = RunFile(file, batch.dtype, scratch)
        runs = []
        while batch is not None:
            runs.append(run_file.write(in_chunks(sort(batch, fields))))
            batch = next(batches, None)
        while len(runs) > MAX_MERGED_RUNS:
            oldest, runs = runs[:MAX_MERGED_RUNS], runs[MAX_MERGED_RUNS:]
            runs.append(run_file.write(merged([run_file.read(run) for run in oldest], fields)))
        for records in gathered(merged([run_file.read(run) for run in runs], fields), CHUNK_BYTES):
            yield from in_chunks(records)


def with_whole_groups(chunks: Chunks, field: str) -> Iterator[np.ndarray]:
    """Yields sorted records in chunks that part no two with the same `field`. There must be few of each value."""
    last_group = None
    for chunk in chunks:
        records = chunk if last_group is None else joined([last_group, chunk])
        start = int(records[field].searchsorted(records[field][-1]))
        last_group = records[start:]
        if start:
            yield records[:start]
    if last_group is not None:
        yield last_group


class Cursor:
    """Moves forward through records that are sorted by `field`, and reads no further than it is asked to."""

    def __init__(self, chunks: Chunks, field: str) -> None:
        self._chunks = iter(chunks)
        self._field = field
        self._head: np.ndarray | None = None

    def _next_chunk(self) -> np.ndarray | None:
        head, self._head = self._head, None
        return next(self._chunks, None) if head is None else head

    def before(self, end: int) -> Iterator[np.ndarray]:
        """Yields the next records whose field is below `end`, in chunks that are not empty."""
        while (chunk := self._next_chunk()) is not None:
            count = int(chunk[self._field].searchsorted(np.uint64(end)))
            if count:
                yield chunk[:count]
            if count < len(chunk):
                self._head = chunk[count:]
                return

    def find(self, values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Returns the record [values] that has each of the sorted `values`, and whether there is one [values].

        No two records may have the same value. A later call may ask for the last value again, but for no lower one.
        """
        records = np.zeros(len(values), dtype)
        is_found = np.zeros(len(values), bool)
        start = 0
        while start < len(values) and (chunk := self._next_chunk()) is not None:
            column = np.ascontiguousarray(chunk[self._field])
            end = int(values.searchsorted(column[-1], "right"))
            positions = column.searchsorted(values[start:end])
            records[start:end] = chunk.take(positions)
            is_found[start:end] = column[positions] == values[start:end]
            start = end
            if end == len(values):
                self._head = chunk
        return records, is_found
