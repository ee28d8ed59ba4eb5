"""Streaming records out of each input format."""

import csv
import io
import itertools
import json
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, Self

import ijson
import pyarrow

from data_prep import builtin
from data_prep.inputs import InputFile
from recipes.errors import MidtrainError

Parse = Callable[[], Any]
Rows = Iterator[tuple[int, Parse]]
MOST_CHARACTERS = 100_000_000
NOT_UTF8 = "it holds zero bytes, as UTF-16 does. Save it as UTF-8"
TOO_LONG = f"a document may have up to {MOST_CHARACTERS:,} characters, and this has more. Split it"
READ_ERRORS = (OSError, EOFError, ValueError, csv.Error, tarfile.TarError, ijson.JSONError, pyarrow.ArrowException)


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
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise MidtrainError(f"{self.place}: malformed: {reason}.") from None
        if not isinstance(fields, dict):
            raise MidtrainError(f"{self.place}: expected an object with fields, found {str(fields)[:60]!r}.")
        return fields


def as_text(file: IO[bytes]) -> IO[str]:
    # Bytes that are not UTF-8 become surrogates, which are refused later, where their line is known.
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    text._CHUNK_SIZE = 1 << 18  # type: ignore[attr-defined]
    return text


def read_json_lines(file: IO[bytes], count: int | None = None) -> Rows:
    lines = iter(partial(as_text(file).readline, MOST_CHARACTERS + 1), "")
    for number, line in enumerate(itertools.islice(lines, count), 1):
        if len(line) > MOST_CHARACTERS:
            raise ValueError(TOO_LONG)
        if not line.isspace():
            yield number, partial(json.loads, line)


def read_json(file: IO[bytes]) -> Rows:
    """An array of objects, or objects one after another: much JSON Lines data is named .json."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    if buffered.peek(3).startswith(b"\xef\xbb\xbf"):
        buffered.read(3)
    while buffered.peek(1)[:1].isspace():
        buffered.read(1)
    prefix = "item" if buffered.peek(1).startswith(b"[") else ""
    items = ijson.items(buffered, prefix, multiple_values=True) if buffered.peek(1) else ()
    for number, item in enumerate(items, 1):
        yield number, partial(lambda value: value, item)


def read_parquet(file: IO[bytes], row_groups: list[int] | None = None) -> Rows:
    from pyarrow.parquet import ParquetFile

    numbers = itertools.count(1)
    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    for batch in table.iter_batches(256, row_groups, use_threads=False):
        for row in range(batch.num_rows):
            yield next(numbers), partial(lambda rows, at: rows.slice(at, 1).to_pylist()[0], batch, row)


def read_csv(file: IO[bytes], separators: str = ",;\t|") -> Rows:
    csv.field_size_limit(MOST_CHARACTERS + 1)
    lines = as_text(file)
    # Excel may start a file with a line such as sep=;
    headers = ((n, line) for n, line in enumerate(lines, 1) if line.strip(",;\t| \n") not in ("", "sep="))
    header_line, first = next(headers, (0, ""))
    if "\0" in first:
        raise ValueError(NOT_UTF8)
    delimiter = max(separators, key=first.count)
    rows = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True)
    header = [name.strip() for name in next(rows, [])]
    if len(set(filter(None, header))) < len(list(filter(None, header))):
        raise ValueError(f"the header names a column twice: {first.strip()}")
    start = header_line + rows.line_num
    for row in rows:
        if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in row):
            raise csv.Error(f"a quoted cell from line {start} holds line breaks and tabs, so it may be several rows")
        if any(cell.strip() for cell in row):
            yield start, partial(name_cells, header, row)
        start = header_line + rows.line_num


def name_cells(header: list[str], row: list[str]) -> dict[str, str]:
    if len(row) != len(header):
        raise ValueError(f"{len(row)} cells under a header of {len(header)}. Quote cells that hold the separator")
    return dict(zip(header, row, strict=True))


def read_whole_text(file: IO[bytes]) -> Rows:
    if "\0" in (text := as_text(file).read(MOST_CHARACTERS + 1)):
        raise ValueError(NOT_UTF8)
    yield 1, partial(dict, text=text)


class WholeHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, and would lose the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"the archive is cut short or damaged ({error})") from None


def read_webdataset(file: IO[bytes]) -> Rows:
    """Neighbouring members that share a name up to its first dot are one sample."""
    with tarfile.open(fileobj=file, mode="r|*", tarinfo=WholeHeader) as archive:
        samples = itertools.groupby(tar_members(archive), key=lambda member: member[0])
        for number, (key, members) in enumerate(samples, 1):
            yield number, partial(sample_fields, key, {extension: content for _, extension, content in members})
    # A compressed archive's checksum comes after tar's end mark.
    while file.read(1 << 20):
        pass


def tar_members(archive: tarfile.TarFile) -> Iterator[tuple[str, str, bytes]]:
    for member in archive:
        path = PurePosixPath(member.name)
        if member.isfile() and not path.name.startswith(".") and (content := archive.extractfile(member)):
            if member.size > 4 * MOST_CHARACTERS:
                raise ValueError(f"{member.name}: {TOO_LONG}")
            stem, _, extension = path.name.partition(".")
            yield str(path.parent / stem), extension.lower(), content.read()


def sample_fields(key: str, members: dict[str, bytes]) -> dict[str, Any]:
    texts = {extension: as_text(io.BytesIO(content)).read() for extension, content in members.items()}
    fields: dict[str, Any] = {"id": key, **texts}
    if "json" in texts:
        fields["json"] = json.loads(texts["json"])
        fields |= fields["json"] if isinstance(fields["json"], dict) else {}
    return fields | ({"text": texts["txt"]} if "txt" in texts else {})


READERS: dict[str, tuple[Callable[[IO[bytes]], Rows], str]] = {
    **dict.fromkeys([".jsonl", ".ndjson"], (read_json_lines, "line")),
    ".json": (read_json, "item"),
    ".parquet": (read_parquet, "row"),
    ".csv": (read_csv, "line"),
    ".tsv": (partial(read_csv, separators="\t,;|"), "line"),
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".tex", ".py"], (read_whole_text, "line")),
    **dict.fromkeys([".tar", ".tgz"], (read_webdataset, "sample")),
}


def read_records(file: InputFile) -> Iterator[Record]:
    if file.url.startswith(builtin.PREFIX):
        for number, document in enumerate(builtin.documents(file.url), 1):
            yield Record(file.url, "item", number, document.copy)
        return
    if file.suffix not in READERS:
        raise MidtrainError(f"{file.url}: unknown format. The name must end in one of {', '.join(READERS)}.")
    if file.compression and not file.size:
        raise MidtrainError(f"{file.url} has no bytes, which no compressed file does. Did its download fail?")
    reader, unit = READERS[file.suffix]
    number = 0
    with reading(file, lambda: f"after {unit} {number}" if number else f"at {unit} 1"), file.open() as stream:
        for number, parse in reader(stream):
            yield Record(file.url, unit, number, parse)


@contextmanager
def reading(file: InputFile, where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        detail = error.args[0].decode(errors="replace") if error.args and type(error.args[0]) is bytes else error
        hint = ". A cell that starts with a quote must be quoted whole, with inner quotes doubled"
        cause = str(detail).strip() + hint * isinstance(error, csv.Error)
        raise MidtrainError(f"{file.url}: unreadable {where()}: {cause}") from None
