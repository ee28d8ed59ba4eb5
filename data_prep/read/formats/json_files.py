"""JSON Lines and `.json` files, and the one JSON parser that all formats use."""

import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import IO, Any

import msgspec

from data_prep.read.formats.rows import (
    CUT_SHORT,
    MAX_CHARACTERS,
    NOT_UTF8,
    TOO_LONG,
    LongFloat,
    LostRows,
    Parse,
    RoundingParse,
    Rows,
    already_parsed,
    as_text,
)
from data_prep.read.inputs import InputFile

EXACT_CHARACTERS = 16
"""A number of so few characters has at most 15 digits, all of which a double holds."""


def parse_float(written: str) -> float:
    """The value of a JSON number that is no integer."""
    number = float(written)
    if len(written) <= EXACT_CHARACTERS or repr(number) == written or not number or math.isinf(number):
        return number
    # C writes the double 0.1 with 17 digits, as 0.10000000000000001.
    is_double = Decimal(written) in (Decimal(repr(number)), Decimal(f"{number:.17g}"))
    return number if is_double else LongFloat(written)


ROUNDING_DECODER = msgspec.json.Decoder()
FAST_DECODER = msgspec.json.Decoder(float_hook=parse_float)
"""It gives the same values as `DECODER`, but refuses NaN, half a surrogate pair and bytes that are not UTF-8."""
FAST_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)
# NaN is how Python writes pandas' missing value.
DECODER = json.JSONDecoder(parse_float=parse_float, parse_constant=lambda word: None if word == "NaN" else float(word))
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# An escaped backslash, a whole surrogate pair, or (in group 1) half of a pair.
ESCAPE = re.compile(r"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
# Files that were joined end to end have a byte-order mark at each seam.
SPACE = re.compile(r"[ \t\r\n\ufeff]*")
CHUNK_CHARACTERS = 1 << 20
LONGEST_TOKEN = 16
"""If the buffer ends inside a literal or an escape, the parser's error lies at most this far before that end."""
BLOCK_BYTES = 1 << 20
LOST_BLOCK = "\0" * 64
"""What a file system leaves of data that was never written."""
LINES_TO_TELL_FORMAT = 10


def parse_json(text: str) -> Any:
    """The value of a JSON text. NaN is None, and half a surrogate pair, as of an emoji cut in two, is U+FFFD."""
    try:
        return FAST_DECODER.decode(text)
    except FAST_ERRORS:
        return parse_odd_json(text)


def parse_odd_json(text: str) -> Any:
    """`parse_json` by Python's own parser, which takes more, and says where a text is malformed."""
    if SURROGATE_ESCAPE.search(text):
        text = ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
    return DECODER.decode(text)


def may_be_cut(error: json.JSONDecodeError) -> bool:
    """Whether the text might have been well formed, had it gone on."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - LONGEST_TOKEN


def line_as_text(line: bytes) -> str:
    """A line without a byte-order mark. Raises ValueError if it is too long."""
    # Decoding a line that `lines_of` has cut would only cost memory.
    if len(line) > 4 * MAX_CHARACTERS or len(text := line.decode(errors="surrogateescape")) > MAX_CHARACTERS:
        raise ValueError(TOO_LONG)
    return text.removeprefix("\ufeff")


def parse_line(line: bytes, exact: bool = False) -> Any:
    """The value of one line of JSON Lines, with its line end. See `RoundingParse` for `exact`."""
    if len(line) <= MAX_CHARACTERS:
        try:
            return (FAST_DECODER if exact else ROUNDING_DECODER).decode(line)
        except FAST_ERRORS:
            pass
    text = line_as_text(line)
    try:
        return parse_odd_json(text)
    except json.JSONDecodeError as error:
        if LOST_BLOCK in text:
            raise LostRows("it holds a run of zero bytes, where a part of the file was lost") from None
        # What is left of a literal such as `true` holds no closing brace.
        fails_at_end = may_be_cut(error) and (error.msg.startswith("Unterminated") or "}" not in text[error.pos :])
        if fails_at_end and text.startswith("{") and not text.endswith("\n"):
            raise LostRows(CUT_SHORT) from None
        raise


def is_blank(line: bytes) -> bool:
    return not line.decode(errors="surrogateescape").removeprefix("\ufeff").strip()


def lines_of(stream: IO[bytes]) -> Iterator[bytes]:
    """A stream's lines, each with LF for its line end, which may be LF, CRLF or a CR alone.

    Of a line that is longer than any document can be, only the start is held.
    """
    unfinished: list[bytes] = []
    unfinished_bytes = 0
    follows_cr = False
    # `read` would lose what it had decompressed if it met damage before it had a whole block.
    read = getattr(stream, "read1", stream.read)
    while block := read(BLOCK_BYTES):
        if follows_cr:
            block = block.removeprefix(b"\n")
        follows_cr = block.endswith(b"\r")
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = io.BytesIO(block).readlines()
        rest = b"" if block.endswith(b"\n") or not lines else lines.pop()
        if lines and unfinished:
            lines[0] = b"".join([*unfinished, lines[0]])
            unfinished = []
            unfinished_bytes = 0
        if rest and unfinished_bytes <= 4 * MAX_CHARACTERS:
            unfinished.append(rest)
            unfinished_bytes += len(rest)
        yield from lines
    if unfinished:
        yield b"".join(unfinished)


def read_json_lines(file: InputFile) -> Rows:
    with file.open_checked() as stream:
        yield from json_lines(stream)


def json_lines(stream: IO[bytes], max_lines: int | None = None) -> Rows:
    """A row for each line that is not blank, among the stream's next `max_lines` or all of them."""
    opening_brace = ord("{")
    for number, line in enumerate(itertools.islice(lines_of(stream), max_lines), 1):
        if line[0] == opening_brace or not is_blank(line):
            yield number, RoundingParse(parse_line, line)


class JsonStream:
    """A parser that takes JSON values from a text stream one at a time, holding little more than the current one."""

    def __init__(self, text: IO[str]) -> None:
        self.text = text
        self.buffer = ""
        self.position = 0
        """The index in `buffer` of the first character that has not been taken."""
        self.lines_before_buffer = 0

    def _read_more(self) -> bool:
        """Extends the buffer, and returns False at the end of the stream.

        What is held of the current value doubles, so all attempts to parse it cost at most twice the last one.
        """
        held = len(self.buffer) - self.position
        if held > MAX_CHARACTERS:
            raise ValueError(f"{TOO_LONG}, or save a table as JSON Lines")
        more = self.text.read(max(min(held, MAX_CHARACTERS + 1 - held), CHUNK_CHARACTERS))
        if not more:
            return False
        self.lines_before_buffer += self.buffer.count("\n", 0, self.position)
        self.buffer = self.buffer[self.position :] + more
        self.position = 0
        return True

    def _malformed(self, cause: str, position: int) -> ValueError:
        """The error for a fault at this index of the buffer, with its line in the file."""
        if "\0" in self.buffer[position : position + 4]:
            return ValueError(NOT_UTF8)
        line = self.lines_before_buffer + self.buffer.count("\n", 0, position) + 1
        return ValueError(f"malformed in line {line}: {cause}: {self.buffer[position : position + 20]!a}")

    def peek(self) -> str:
        """Skips white space, and returns the next character without taking it, or "" at the end."""
        while True:
            self.position = SPACE.match(self.buffer, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        """Takes the character if it comes next, and returns whether it did."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def value(self) -> Any:
        """Takes the next value."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
                break
            except json.JSONDecodeError as error:
                if not (may_be_cut(error) and self._read_more()):
                    raise self._malformed(error.msg, error.pos) from None
        start = self.position
        self.position = end
        return parse_odd_json(self.buffer[start:end]) if SURROGATE_ESCAPE.search(self.buffer, start, end) else value

    def array_items(self) -> Iterator[Any]:
        """Takes the items of the array whose opening bracket was just taken, and then its closing bracket."""
        if self.take("]"):
            return
        yield self.value()
        while self.take(","):
            yield self.value()
        if not self.take("]"):
            raise self._malformed("Expecting ',' or ']'" if self.peek() else "the array is cut short", self.position)


def read_json(file: InputFile) -> Rows:
    is_lines = has_an_object_a_line(file)
    with file.open_checked() as stream:
        if is_lines:
            yield from enumerate(items_by_line(lines_of(stream)), 1)
        else:
            yield from enumerate(map(already_parsed, json_items(JsonStream(as_text(stream)))), 1)


def object_in(line: bytes) -> dict[str, Any] | None:
    """The object that fills the line, if one does."""
    try:
        return parse_line(line) if line.startswith((b"{", b"\xef\xbb\xbf{")) else None
    except (ValueError, RecursionError):
        return None


def has_an_object_a_line(file: InputFile) -> bool:
    """Whether a `.json` file starts as JSON Lines does. Such a file is read faster, and on past a malformed line."""
    with file.open_checked() as stream:
        if not stream.peek(1).removeprefix(b"\xef\xbb\xbf").startswith(b"{"):
            return False
        objects = (line for line in itertools.islice(lines_of(stream), LINES_TO_TELL_FORMAT) if object_in(line))
        return len(list(itertools.islice(objects, 2))) == 2


def items_by_line(lines: Iterable[bytes]) -> Iterator[Parse]:
    """The items of a `.json` file in which most lines are one object."""
    others: list[bytes] = []
    others_bytes = 0
    for line in lines:
        fields = object_in(line)
        if fields is None:
            others.append(line)
            others_bytes += len(line)
        if others and (fields is not None or others_bytes > MAX_CHARACTERS):
            yield from items_among(others)
            others = []
            others_bytes = 0
        if fields is not None:
            yield RoundingParse(parse_line_again, line, fields)
    yield from items_among(others)


def parse_line_again(line: bytes, rounded: dict[str, Any], exact: bool = False) -> Any:
    return parse_line(line, exact=True) if exact else rounded


def items_among(lines: list[bytes]) -> Iterator[Parse]:
    """The items of consecutive lines, none of which is one object. They may span lines, share one, or be malformed."""
    try:
        items = list(json_items(JsonStream(io.StringIO(line_as_text(b"".join(lines)))), may_be_table=False))
    except (ValueError, RecursionError):
        if len(lines) == 1:
            yield RoundingParse(parse_line, lines[0])
        else:
            yield from (parse for line in lines for parse in items_among([line]))
    else:
        yield from map(already_parsed, items)


def json_items(stream: JsonStream, may_be_table: bool = True) -> Iterator[Any]:
    """The records of a `.json` file: the items of arrays, objects one after another, or the rows of one table.

    Objects one after another are common, since much JSON Lines data is named .json.
    """
    is_first = may_be_table
    while stream.peek():
        if stream.take("["):
            yield from stream.array_items()
        else:
            value = stream.value()
            is_only_value = is_first and not stream.peek()
            if is_only_value and isinstance(value, dict) and value:
                yield from table_rows(value)
            else:
                yield value
        is_first = False


def all_are(kind: type, values: Iterable[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)


def are_row_numbers(keys: Iterable[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def table_rows(table: dict[str, Any]) -> Iterable[Any]:
    """The rows in a file's only object, if it is laid out as pandas or `datasets` write a table. Else, the object."""
    values = list(table.values())
    # orient="split": {"columns": [...], "data": [[...], ...]}
    if table.keys() - {"index"} == {"columns", "data"} and all_are(list, values) and all_are(list, table["data"]):
        names = list(map(str, table["columns"]))
        if len(set(names)) < len(names) or any(len(row) != len(names) for row in table["data"]):
            raise ValueError("its 'columns' do not give each cell of 'data' a name of its own")
        return (dict(zip(names, row, strict=True)) for row in table["data"])
    # orient="table": {"schema": {"fields": ...}, "data": [{...}, ...]}
    if table.keys() == {"schema", "data"} and isinstance(table["schema"], dict) and "fields" in table["schema"]:
        return table["data"] if isinstance(table["data"], list) else [table]
    # A list for each column. Lists of objects alone are one chat's messages and tools, not columns.
    if all_are(list, values) and not all(all_are(dict, column) for column in values):
        if len(set(map(len, values))) > 1:
            lengths = ", ".join(f"{name} {len(column)}" for name, column in table.items())
            raise ValueError(f"its columns differ in length ({lengths}). If it is one document, put it in [ ]")
        return (dict(zip(table, row, strict=True)) for row in zip(*values, strict=True))
    if all_are(dict, values):
        # orient="index": {"0": {"text": ...}, ...}
        if are_row_numbers(table):
            return values
        # orient="columns": {"text": {"0": ..., ...}}
        labels = dict.fromkeys(label for column in values for label in column)
        if labels and are_row_numbers(labels):
            return ({name: column.get(label) for name, column in table.items()} for label in labels)
    return [table]
