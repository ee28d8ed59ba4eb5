"""JSON Lines and `.json` files, and the one JSON parser that all formats use."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

from data_prep.read.formats.rows import MAX_CHARACTERS, NOT_UTF8, TOO_LONG, Rows, already_parsed, as_text
from data_prep.read.inputs import InputFile

# NaN is how Python writes pandas' missing value.
DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# An escaped backslash, a whole surrogate pair, or (in group 1) half of a pair.
ESCAPE = re.compile(r"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
# Files that were joined end to end have a byte-order mark at each seam.
SPACE = re.compile(r"[ \t\r\n\ufeff]*")
CHUNK_CHARACTERS = 1 << 20
LONGEST_TOKEN = 16
"""If the buffer ends inside a literal or an escape, the parser's error lies at most this far before that end."""


def parse_json(text: str) -> Any:
    """The value of a JSON text. NaN is None, and half a surrogate pair, as of an emoji cut in two, is U+FFFD."""
    if SURROGATE_ESCAPE.search(text):
        text = ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
    return DECODER.decode(text)


def read_json_lines(file: InputFile) -> Rows:
    with file.open_checked() as stream:
        yield from json_lines(stream)


def json_lines(stream: IO[bytes], max_lines: int | None = None) -> Rows:
    """A row for each line that is not blank, among the stream's next `max_lines` or all of them."""
    lines = iter(partial(as_text(stream).readline, MAX_CHARACTERS + 1), "")
    for number, line in enumerate(itertools.islice(lines, max_lines), 1):
        if len(line) > MAX_CHARACTERS:
            raise ValueError(TOO_LONG)
        line = line.removeprefix("\ufeff")
        if line and not line.isspace():
            yield number, partial(parse_json, line)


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
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - LONGEST_TOKEN
                if not (may_be_cut and self._read_more()):
                    raise self._malformed(error.msg, error.pos) from None
        start = self.position
        self.position = end
        return parse_json(self.buffer[start:end]) if SURROGATE_ESCAPE.search(self.buffer, start, end) else value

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
    with file.open_checked() as stream:
        for number, item in enumerate(json_items(JsonStream(as_text(stream))), 1):
            yield number, already_parsed(item)


def json_items(stream: JsonStream) -> Iterator[Any]:
    """The records of a `.json` file: the items of arrays, objects one after another, or the rows of one table.

    Objects one after another are common, since much JSON Lines data is named .json.
    """
    is_first = True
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
