"""Cutting a large file into pieces that tasks can read side by side, none reading past another's."""

import io
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import pyarrow

from data_prep.read.formats.columnar import read_parquet, refuse_compressed
from data_prep.read.formats.rows import MOST_CHARACTERS, Rows, Skipped, parsed
from data_prep.read.inputs import InputFile
from data_prep.read.readers import READERS, Entry, entries_of, json_lines, read_entries, read_json_lines, reading
from midtrain_common.files import Json, new_folder, read_json, write_json

BLOCK = 1 << 22
# About how much text a compressed byte stands for.
INFLATION = 3


def in_spool(path: Path) -> IO[bytes]:
    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"), 1 << 20)


@dataclass(frozen=True)
class FileSplit:
    file: InputFile
    first: int
    """The number of its first line or row."""
    offset: int = 0
    lines: int | None = None
    row_groups: list[int] | None = None
    spool: Path | None = None
    """Its copy, for a file that can only be read from its start."""

    def records(self) -> Iterator[Entry]:
        return entries_of(self.file, self._rows(), self.first)

    def _rows(self) -> Rows:
        if self.row_groups:
            yield from read_parquet(self.file, self.row_groups)
            return
        with in_spool(self.spool) if self.spool else self.file.open() as stream:
            if self.offset:
                stream.seek(self.offset)
            is_json_lines = READERS[self.file.suffix][0] is read_json_lines
            yield from json_lines(stream, self.lines) if is_json_lines else spooled_rows(stream)


def spooled_rows(stream: IO[bytes]) -> Rows:
    while stream.peek(1):  # type: ignore[attr-defined]
        row = pickle.load(stream)
        yield row if isinstance(row, Skipped) else (row[0], parsed(row[1]))


def blocks_of_lines(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """About `size` bytes, to the end of a line."""
    while size > 0 and (block := stream.read(min(size, BLOCK))):
        size -= len(block)
        yield block + stream.readline(4 * MOST_CHARACTERS) if size <= 0 and not block.endswith(b"\n") else block


def line_ends(blocks: Iterator[bytes]) -> int:
    """As Python's text files count them: a carriage return alone is one too."""
    count, last = 0, b""
    for block in blocks:
        count += block.count(b"\n") - (last + block[:1] == b"\r\n")
        count += block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0
        last = block[-1:]
    return count


def cut_lines(file: InputFile, size: int, folder: Path) -> Iterator[Json]:
    def copied(blocks: Iterator[bytes], path: Path) -> Iterator[bytes]:
        with pyarrow.output_stream(path, compression="zstd") as spool:
            for block in blocks:
                spool.write(block)
                yield block

    first = 1
    with reading(file, lambda: f"after line {first - 1}"), file.open() as stream:
        for number in itertools.count():
            offset = 0 if file.compression else stream.tell()
            blocks = blocks_of_lines(stream, size * INFLATION if file.compression else size)
            if not (head := next(blocks, b"")):
                return
            blocks = itertools.chain([head], blocks)
            lines = line_ends(copied(blocks, folder / str(number)) if file.compression else blocks)
            is_last = not file.compression and stream.tell() >= file.size
            yield {"first": first} | (
                {"spool": str(number)} if file.compression else {"offset": offset, "lines": None if is_last else lines}
            )
            first += lines


def cut_parquet(file: InputFile, size: int, _folder: Path) -> Iterator[Json]:
    from pyarrow.parquet import ParquetFile

    with reading(file, lambda: "at row 1"), file.open() as stream:
        refuse_compressed(file)
        metadata = ParquetFile(stream).metadata
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    firsts, sizes = (
        list(itertools.accumulate((getattr(one, key) for one in groups), initial=0))
        for key in ("num_rows", "total_byte_size")
    )
    for _, own in itertools.groupby(range(len(groups)), lambda number: sizes[number] // (size * INFLATION)):
        numbers = list(own)
        yield {"first": firsts[numbers[0]] + 1, "row_groups": numbers}


def cut_records(file: InputFile, size: int, folder: Path) -> Iterator[Json]:
    entries = read_entries(file)
    for number, head in enumerate(entries):
        with pyarrow.output_stream(folder / str(number), compression="zstd", buffer_size=1 << 20) as spool:
            written = 0
            for entry in itertools.chain([head], entries):
                row = entry if isinstance(entry, Skipped) else (entry.number, entry.fields())
                if (written := written + spool.write(pickle.dumps(row))) >= size:
                    break
        yield {"first": 1, "spool": str(number)}


@dataclass(frozen=True)
class SplitFileTask:
    output: Path
    file: InputFile
    size: int

    def do(self) -> None:
        reader = READERS.get(self.file.suffix, (None,))[0]
        cut = {read_json_lines: cut_lines, read_parquet: cut_parquet}.get(reader, cut_records)  # type: ignore[arg-type]
        with new_folder(self.output) as draft:
            write_json(draft / "pieces.json", {"pieces": list(cut(self.file, self.size, draft))})

    def pieces(self) -> list[FileSplit]:
        listed = [FileSplit(self.file, **one) for one in read_json(self.output / "pieces.json")["pieces"]]
        return [replace(one, spool=self.output / one.spool) if one.spool else one for one in listed]
