"""Dividing a large file into splits that tasks can read in parallel, none reading past another's.

Uncompressed JSON Lines is divided at byte offsets, and Parquet at row groups. Any other file can be read only from its
start, so it is read once, and each split is copied to a zstd file in the workdir: its "spool". Compressed JSON Lines of
a few splits needs no spools, since it costs less for each task to decompress it up to its own offset.
"""

import io
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict

import numpy as np
import pyarrow

from data_prep.read.formats.columnar import open_parquet, read_parquet
from data_prep.read.formats.json_files import json_lines
from data_prep.read.formats.rows import UNREADABLE_FILE, Rows, Skipped, already_parsed, failing
from data_prep.read.inputs import InputFile
from data_prep.read.readers import READ_ERRORS, Entry, format_of, read_entries, rows_as_entries, why_unreadable
from midtrain_common.files import new_folder, read_json_of_folder, write_json

SPLITS_FILE = "pieces.json"
BLOCK_BYTES = 1 << 20
COMPRESSION_RATIO = 3
"""About how many bytes of text a compressed byte stands for."""
MOST_SPLITS_IN_PLACE = {"zstd": 6, "gzip": 3}
"""Up to how many splits a local file with this compression is read without spools."""


class SavedSplit(TypedDict):
    """A `FileSplit` as `SPLITS_FILE` lists it. The spool is named relative to that file's folder."""

    first: int
    offset: NotRequired[int]
    lines: NotRequired[int | None]
    row_groups: NotRequired[list[int]]
    spool: NotRequired[str]
    fault: NotRequired[str]


@dataclass(frozen=True)
class FileSplit:
    """The consecutive records of a large file that one task reads. They keep their numbers in the whole file."""

    file: InputFile
    first_number: int
    """The number of its first line or row in the file."""
    offset: int = 0
    """Of JSON Lines without a spool: the byte of the content at which it starts."""
    lines: int | None = None
    """Of JSON Lines without a spool: how many lines it has, or None for all to the end of the file."""
    row_groups: list[int] | None = None
    """Of Parquet: its row groups."""
    spool: Path | None = None
    """Of any other file: its copy."""
    fault: str | None = None
    """Of a damaged file's last split, which has no records: why the rest cannot be read."""

    def records(self) -> Iterator[Entry]:
        if self.fault:
            return iter([Skipped(self.file.url, UNREADABLE_FILE, self.fault)])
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
                skip_to(stream, self.offset, self.file.compression is None)
                yield from json_lines(stream, self.lines)


def skip_to(stream: IO[bytes], offset: int, can_seek: bool) -> None:
    if can_seek and offset:
        stream.seek(offset)
    # A decompressor's own `seek` reads a few kilobytes at a time.
    while not can_seek and (block := stream.read(min(offset, BLOCK_BYTES))):
        offset -= len(block)


def unpickle_rows(spool: "io.BufferedReader[Any]") -> Rows:
    """The rows that `split_by_records` wrote."""
    while spool.peek(1):
        row = pickle.load(spool)
        if isinstance(row, Skipped):
            yield row
        else:
            number, fields = row
            yield number, failing(fields) if isinstance(fields, Exception) else already_parsed(fields)


def blocks_of_lines(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """The stream's next `size` bytes and the rest of the line that they end in, a block at a time."""
    while size > 0 and (block := stream.read(min(size, BLOCK_BYTES))):
        size -= len(block)
        if size <= 0 and not block.endswith(b"\n"):
            yield block
            while (block := stream.readline(BLOCK_BYTES)) and not block.endswith(b"\n"):
                yield block
        if block:
            yield block


def count_line_ends(blocks: Iterator[bytes]) -> int:
    """The number of line ends, as Python's text files count them: LF, CRLF, or a CR alone."""
    count = 0
    last_byte = b""
    for block in blocks:
        count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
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


def fault_split(file: InputFile, last_number: int, error: BaseException) -> SavedSplit:
    return SavedSplit(first=last_number + 1, fault=why_unreadable(file, last_number, error))


def split_by_lines(file: InputFile, size: int, folder: Path) -> Iterator[SavedSplit]:
    """Splits of JSON Lines. Lines are counted but not parsed."""
    most_in_place = MOST_SPLITS_IN_PLACE.get(file.compression or "", 0) if file.is_on_disk else 0
    needs_spools = file.compression and file.size > most_in_place * size
    first_line = 1
    try:
        with file.open_checked() as stream:
            for index in itertools.count():
                if not stream.peek(1):
                    return
                blocks = blocks_of_lines(stream, size * COMPRESSION_RATIO if file.compression else size)
                if needs_spools:
                    lines = count_line_ends(copied_to_spool(blocks, folder / str(index)))
                    yield SavedSplit(first=first_line, spool=str(index))
                else:
                    offset = stream.tell()
                    lines = count_line_ends(blocks)
                    # The file's last line may have no line end, and so is not among those counted.
                    yield SavedSplit(first=first_line, offset=offset, lines=lines if stream.peek(1) else None)
                first_line += lines
    except READ_ERRORS as error:
        yield fault_split(file, first_line - 1, error)


def split_by_row_groups(file: InputFile, size: int, _folder: Path) -> Iterator[SavedSplit]:
    """Splits of Parquet, from its metadata alone."""
    try:
        with open_parquet(file) as parquet:
            groups = [parquet.metadata.row_group(index) for index in range(parquet.metadata.num_row_groups)]
    except READ_ERRORS as error:
        yield fault_split(file, 0, error)
        return
    rows_before = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
    bytes_before = list(itertools.accumulate((group.total_byte_size for group in groups), initial=0))
    for _, run in itertools.groupby(
        range(len(groups)), lambda index: bytes_before[index] // (size * COMPRESSION_RATIO)
    ):
        indices = list(run)
        yield SavedSplit(first=rows_before[indices[0]] + 1, row_groups=indices)


def pickled_row(entry: Entry) -> bytes:
    """A record as its number with its fields, or with the error of parsing them. `unpickle_rows` reads it."""
    if isinstance(entry, Skipped):
        return pickle.dumps(entry)
    try:
        return pickle.dumps((entry.number, entry.parsed(exact=True)))
    except (ValueError, RecursionError) as error:
        return pickle.dumps((entry.number, error))


def split_by_records(file: InputFile, size: int, folder: Path) -> Iterator[SavedSplit]:
    """Splits of any format. Each record is parsed, and pickled to a spool with its number in the whole file."""
    entries = read_entries(file)
    # Both loops draw from `entries`: the outer one takes the first entry of each split, and the inner one the rest.
    for index, first_entry in enumerate(entries):
        with pyarrow.output_stream(folder / str(index), compression="zstd", buffer_size=1 << 20) as spool:
            written = 0
            for entry in itertools.chain([first_entry], entries):
                written += spool.write(pickled_row(entry))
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
        saved_splits: list[SavedSplit] = read_json_of_folder(self.output / SPLITS_FILE)["pieces"]
        return [
            FileSplit(
                self.file,
                saved["first"],
                offset=saved.get("offset", 0),
                lines=saved.get("lines"),
                row_groups=saved.get("row_groups"),
                spool=self.output / saved["spool"] if "spool" in saved else None,
                fault=saved.get("fault"),
            )
            for saved in saved_splits
        ]
