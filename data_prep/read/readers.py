"""Streaming records out of a file, in whichever format its name gives."""

import csv
import itertools
import json
import lzma
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import pyarrow
from backports import zstd

from data_prep.read import builtin
from data_prep.read.formats.columnar import read_arrow, read_parquet
from data_prep.read.formats.delimited import read_delimited
from data_prep.read.formats.json_files import parse_json, read_json
from data_prep.read.formats.rows import (
    MOST_CHARACTERS,
    NOT_UTF8,
    TEXT_SUFFIXES,
    TOO_LONG,
    Parse,
    Rows,
    Skipped,
    as_text,
)
from data_prep.read.formats.tars import read_webdataset
from data_prep.read.inputs import InputFile
from midtrain_common.errors import MidtrainError

DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, zstd.ZstdError)
READ_ERRORS = (OSError, ValueError, RecursionError, csv.Error, tarfile.TarError, pyarrow.ArrowException)


@dataclass(frozen=True)
class Record:
    """One row. It is parsed on request, so that an error can name its place."""

    url: str
    unit: str
    number: int
    parse: Parse

    @property
    def place(self) -> str:
        return f"{self.url}, {self.unit} {self.number}"

    def fields(self) -> dict[str, Any]:
        try:
            fields = self.parse()
        except json.JSONDecodeError as error:
            raise MidtrainError(f"{self.place}: malformed: {why_malformed(error)}.") from None
        except (ValueError, RecursionError) as error:
            raise MidtrainError(f"{self.place}: malformed: {error}.") from None
        if not isinstance(fields, dict):
            raise MidtrainError(f"{self.place}: expected an object with fields, found {str(fields)[:60]!r}.")
        return fields


def why_malformed(error: json.JSONDecodeError) -> str:
    if "\0" in error.doc[:4]:
        return NOT_UTF8
    if error.doc.strip() in ("[", "{"):
        return "JSON Lines has a whole object on each line. If objects span lines, name the file .json"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}: {error.doc[error.pos : error.pos + 20]!a}"


Entry = Record | Skipped
"""Each entry of a file ends as one document, kept or dropped."""


def json_lines(stream: IO[bytes], count: int | None = None) -> Rows:
    lines = iter(partial(as_text(stream).readline, MOST_CHARACTERS + 1), "")
    for number, line in enumerate(itertools.islice(lines, count), 1):
        if len(line) > MOST_CHARACTERS:
            raise ValueError(TOO_LONG)
        # Files that were joined end to end have a byte-order mark at each seam.
        if (line := line.removeprefix("\ufeff")) and not line.isspace():
            yield number, partial(parse_json, line)


def read_json_lines(file: InputFile) -> Rows:
    with file.open() as stream:
        yield from json_lines(stream)


def read_whole_text(file: InputFile) -> Rows:
    with file.open() as stream:
        if "\0" in (text := as_text(stream).read(MOST_CHARACTERS + 1)):
            raise ValueError(NOT_UTF8)
    yield 1, partial(dict, text=text)


READERS: dict[str, tuple[Callable[[InputFile], Rows], str]] = {
    **dict.fromkeys([".jsonl", ".ndjson"], (read_json_lines, "line")),
    ".json": (read_json, "item"),
    ".parquet": (read_parquet, "row"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], (read_arrow, "row")),
    **dict.fromkeys([".csv", ".tsv"], (read_delimited, "line")),
    **dict.fromkeys(TEXT_SUFFIXES, (read_whole_text, "line")),
    ".tar": (read_webdataset, "sample"),
}


def reader_revision(file: InputFile) -> int:
    """Raised when a format's ordinary files come to give other documents, so that their sources are built anew."""
    return 1 if file.suffix in (".json", ".tsv", ".tar") else 0


def read_entries(file: InputFile) -> Iterator[Entry]:
    if file.url.startswith(builtin.PREFIX):
        for number, document in enumerate(builtin.documents(file.url), 1):
            yield Record(file.url, "item", number, document.copy)
        return
    if file.suffix not in READERS:
        raise MidtrainError(f"{file.url}: unknown format. The name must end in one of {', '.join(READERS)}.")
    if file.compression and not file.size:
        raise MidtrainError(f"{file.url} has no bytes, which no compressed file does. Did its download fail?")
    yield from entries_of(file, READERS[file.suffix][0](file))


def read_records(file: InputFile) -> Iterator[Record]:
    """For callers that keep no count of dropped documents."""
    return (entry for entry in read_entries(file) if isinstance(entry, Record))


def entries_of(file: InputFile, rows: Rows, first: int = 1) -> Iterator[Entry]:
    """The rows of a file, or of its piece that starts at the number `first`, with their places."""
    unit, number = READERS[file.suffix][1], first - 1
    with reading(file, lambda: f"after {unit} {number}" if number else f"at {unit} 1"):
        for row in rows:
            if isinstance(row, Skipped):
                yield row
            else:
                number = first - 1 + row[0]
                yield Record(file.url, unit, number, row[1])


@contextmanager
def reading(file: InputFile, where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (*READ_ERRORS, *DECOMPRESSION_ERRORS) as error:
        hint = ". A cell that starts with a quote must be quoted whole, with inner quotes doubled"
        cause = str(error).strip() + hint * isinstance(error, csv.Error)
        raise MidtrainError(f"{file.url}: unreadable {where()}: {cause}") from None
