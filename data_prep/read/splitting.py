"""Dividing a large file into splits that tasks can read in parallel, none reading past another's.

Uncompressed JSON Lines is divided at byte offsets, and Parquet at row groups. Any other file can be read only from its
start, so it is read once, and each split is copied to a zstd file in the workdir: its "spool".
"""

import io
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict

import pyarrow

from data_prep.read.formats.columnar import open_parquet, read_parquet
from data_prep.read.formats.json_files import json_lines
from data_prep.read.formats.rows import MAX_CHARACTERS, Rows, Skipped, already_parsed
from data_prep.read.inputs import InputFile
from data_prep.read.readers import Entry, explaining_errors, format_of, read_entries, rows_as_entries
from midtrain_common.files import new_folder, read_json, write_json

SPLITS_FILE = "pieces.json"
BLOCK_BYTES = 1 << 22
COMPRESSION_RATIO = 3
"""About how many bytes of text a compressed byte stands for."""


class SavedSplit(TypedDict):
    """A `FileSplit` as `SPLITS_FILE` lists it. The spool is named relative to that file's folder."""

    first: int
    offset: NotRequired[int]
    lines: NotRequired[int | None]
    row_groups: NotRequired[list[int]]
    spool: NotRequired[str]


@dataclass(frozen=True)
class FileSplit:
    """The consecutive records of a large file that one task reads. They keep their numbers in the whole file."""

    file: InputFile
    first_number: int
    """The number of its first line or row in the file."""
    offset: int = 0
    """Of uncompressed JSON Lines: the byte at which it starts."""
    lines: int | None = None
    """Of uncompressed JSON Lines: how many lines it has, or None for all to the end of the file."""
    row_groups: list[int] | None = None
    """Of Parquet: its row groups."""
    spool: Path | None = None
    """Of any other file: its copy."""

    def records(self) -> Iterator[Entry]:
        return rows_as_entries(self.file, self._rows(), self.first_number)

    def _rows(self) -> Rows:
        if self.row_groups:
            yield from read_parquet(self.file, self.row_groups)
        elif self.spool:
            with io.BufferedReader(pyarrow.input_stream(self.spool, compression="zstd"), 1 << 20) as spool:
                holds_lines = format_of(self.file).split_by == "lines"
                yield from json_lines(spool) if holds_lines else unpickle_rows(spool)
        else:
            with self.file.open() as stream:
                if self.offset:
                    stream.seek(self.offset)
                yield from json_lines(stream, self.lines)


def unpickle_rows(spool: "io.BufferedReader[Any]") -> Rows:
    """The rows that `split_by_records` wrote."""
    while spool.peek(1):
        row = pickle.load(spool)
        if isinstance(row, Skipped):
            yield row
        else:
            number, fields = row
            yield number, already_parsed(fields)


def blocks_of_lines(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """The stream's next `size` bytes and the rest of the line that they end in, a block at a time."""
    while size > 0 and (block := stream.read(min(size, BLOCK_BYTES))):
        size -= len(block)
        if size <= 0 and not block.endswith(b"\n"):
            block += stream.readline(4 * MAX_CHARACTERS)
        yield block


def count_line_ends(blocks: Iterator[bytes]) -> int:
    """The number of line ends, as Python's text files count them: LF, CRLF, or a CR alone."""
    count = 0
    last_byte = b""
    for block in blocks:
        count += block.count(b"\n")
        if b"\r" in block:
            count += block.count(b"\r") - block.count(b"\r\n")
        if last_byte == b"\r" and block.startswith(b"\n"):
            count -= 1
        last_byte = block[-1:]
    return count


def copied_to_spool(blocks: Iterator[bytes], path: Path) -> Iterator[bytes]:
    """Passes the blocks through, and writes them to a spool on the way."""
    with pyarrow.output_stream(path, compression="zstd") as spool:
        for block in blocks:
            spool.write(block)
            yield block


def split_by_lines(file: InputFile, size: int, folder: Path) -> Iterator[SavedSplit]:
    """Splits of JSON Lines. Lines are counted but not parsed."""
    first_line = 1
    with explaining_errors(file, lambda: f"after line {first_line - 1}"), file.open_checked() as stream:
        for index in itertools.count():
            if not stream.peek(1):
                return
            if file.compression:
                blocks = blocks_of_lines(stream, size * COMPRESSION_RATIO)
                lines = count_line_ends(copied_to_spool(blocks, folder / str(index)))
                yield SavedSplit(first=first_line, spool=str(index))
            else:
                offset = stream.tell()
                lines = count_line_ends(blocks_of_lines(stream, size))
                # The file's last line may have no line end, and so is not among those counted.
                is_last = stream.tell() >= file.size
                yield SavedSplit(first=first_line, offset=offset, lines=None if is_last else lines)
            first_line += lines


def split_by_row_groups(file: InputFile, size: int, _folder: Path) -> Iterator[SavedSplit]:
    """Splits of Parquet, from its metadata alone."""
    with explaining_errors(file, lambda: "at row 1"), open_parquet(file) as parquet:
        groups = [parquet.metadata.row_group(index) for index in range(parquet.metadata.num_row_groups)]
    rows_before = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
    bytes_before = list(itertools.accumulate((group.total_byte_size for group in groups), initial=0))
    for _, run in itertools.groupby(
        range(len(groups)), lambda index: bytes_before[index] // (size * COMPRESSION_RATIO)
    ):
        indices = list(run)
        yield SavedSplit(first=rows_before[indices[0]] + 1, row_groups=indices)


def split_by_records(file: InputFile, size: int, folder: Path) -> Iterator[SavedSplit]:
    """Splits of any format. Each record is parsed, and pickled to a spool with its number in the whole file."""
    entries = read_entries(file)
    # Both loops draw from `entries`: the outer one takes the first entry of each split, and the inner one the rest.
    for index, first_entry in enumerate(entries):
        with pyarrow.output_stream(folder / str(index), compression="zstd", buffer_size=1 << 20) as spool:
            written = 0
            for entry in itertools.chain([first_entry], entries):
                row = entry if isinstance(entry, Skipped) else (entry.number, entry.fields())
                written += spool.write(pickle.dumps(row))
                if written >= size:
                    break
        yield SavedSplit(first=1, spool=str(index))


SPLITTERS = {"lines": split_by_lines, "row_groups": split_by_row_groups, "records": split_by_records}


@dataclass(frozen=True)
class SplitFileTask:
    """The task that divides one file. Its output is a folder with the list of splits and their spools."""

    output: Path
    file: InputFile
    size: int
    """About how many of the file's stored bytes go into one split."""

    def do(self) -> None:
        split = SPLITTERS[format_of(self.file).split_by]
        with new_folder(self.output) as tmp_dir:
            write_json(tmp_dir / SPLITS_FILE, {"pieces": list(split(self.file, self.size, tmp_dir))})

    def pieces(self) -> list[FileSplit]:
        """The file's splits, in order, once the task is done."""
        saved_splits: list[SavedSplit] = read_json(self.output / SPLITS_FILE)["pieces"]
        return [
            FileSplit(
                self.file,
                saved["first"],
                offset=saved.get("offset", 0),
                lines=saved.get("lines"),
                row_groups=saved.get("row_groups"),
                spool=self.output / saved["spool"] if "spool" in saved else None,
            )
            for saved in saved_splits
        ]
