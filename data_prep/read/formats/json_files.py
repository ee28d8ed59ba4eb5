"""The JSON parser of all formats, and the layouts of `.json` files."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from data_prep.read.formats.rows import MOST_CHARACTERS, NOT_UTF8, TOO_LONG, Rows, as_text, parsed
from data_prep.read.inputs import InputFile

# NaN is how Python writes pandas' missing value.
DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# An escaped backslash, a whole pair, or half of one.
ESCAPE = re.compile(r"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
# Files that were joined end to end have a byte-order mark at each seam.
SPACE = re.compile(r"[ \t\r\n\ufeff]*")
CHUNK = 1 << 20
# A literal or an escape that a chunk's end cuts short is reported at most this far before that end.
LONGEST_TOKEN = 16


def parse_json(text: str) -> Any:
    """Half a surrogate pair, which is what cutting an emoji leaves and no character, becomes U+FFFD."""
    if SURROGATE_ESCAPE.search(text):
        text = ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
    return DECODER.decode(text)


class JsonStream:
    """A text from which JSON values are taken one at a time, holding little more than the current one."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.buffer, self.position, self.lines_before = text, "", 0, 0

    def _read_more(self) -> bool:
        """Doubles what is held of the current value, so that all tries at it cost at most twice the last."""
        held = len(self.buffer) - self.position
        if held > MOST_CHARACTERS:
            raise ValueError(f"{TOO_LONG}, or save a table as JSON Lines")
        if not (more := self.text.read(max(min(held, MOST_CHARACTERS + 1 - held), CHUNK))):
            return False
        self.lines_before += self.buffer.count("\n", 0, self.position)
        self.buffer, self.position = self.buffer[self.position :] + more, 0
        return True

    def malformed(self, cause: str, position: int) -> ValueError:
        if "\0" in self.buffer[position : position + 4]:
            return ValueError(NOT_UTF8)
        line = self.lines_before + self.buffer.count("\n", 0, position) + 1
        return ValueError(f"malformed in line {line}: {cause}: {self.buffer[position : position + 20]!a}")

    def peek(self) -> str:
        """The next character that is no white space, or nothing at the end."""
        while True:
            self.position = SPACE.match(self.buffer, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self.position += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - LONGEST_TOKEN
                if not (may_go_on and self._read_more()):
                    raise self.malformed(error.msg, error.pos) from None
        start, self.position = self.position, end
        return parse_json(self.buffer[start:end]) if SURROGATE_ESCAPE.search(self.buffer, start, end) else value

    def array_items(self) -> Iterator[Any]:
        """Those of the array whose opening bracket was just taken."""
        if self.take("]"):
            return
        yield self.value()
        while self.take(","):
            yield self.value()
        if not self.take("]"):
            raise self.malformed("Expecting ',' or ']'" if self.peek() else "the array is cut short", self.position)


def read_json(file: InputFile) -> Rows:
    with file.open() as stream:
        for number, item in enumerate(json_items(JsonStream(as_text(stream))), 1):
            yield number, parsed(item)


def json_items(stream: JsonStream) -> Iterator[Any]:
    """The items of arrays, objects one after another (much JSON Lines data is named .json), or one table's rows."""
    is_first = True
    while stream.peek():
        if stream.take("["):
            yield from stream.array_items()
        else:
            value = stream.value()
            is_alone = is_first and not stream.peek()
            yield from rows_of(value) if is_alone and isinstance(value, dict) and value else [value]
        is_first = False


def all_are(kind: type, values: Iterable[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)


def are_row_numbers(keys: Iterable[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def rows_of(table: dict[str, Any]) -> Iterable[Any]:
    """The rows in a file's only object, if it is laid out as pandas or datasets write a table. Else, the object."""
    values = list(table.values())
    if table.keys() - {"index"} == {"columns", "data"} and all_are(list, values) and all_are(list, table["data"]):
        names = list(map(str, table["columns"]))
        if len(set(names)) < len(names) or any(len(row) != len(names) for row in table["data"]):
            raise ValueError("its 'columns' do not give each cell of 'data' a name of its own")
        return (dict(zip(names, row, strict=True)) for row in table["data"])
    if table.keys() == {"schema", "data"} and isinstance(table["schema"], dict) and "fields" in table["schema"]:
        return table["data"] if isinstance(table["data"], list) else [table]
    # Lists of objects alone are one chat's messages and tools, not columns.
    if all_are(list, values) and not all(all_are(dict, column) for column in values):
        if len(set(map(len, values))) > 1:
            lengths = ", ".join(f"{name} {len(column)}" for name, column in table.items())
            raise ValueError(f"its columns differ in length ({lengths}). If it is one document, put it in [ ]")
        return (dict(zip(table, row, strict=True)) for row in zip(*values, strict=True))
    if all_are(dict, values):
        if are_row_numbers(table):
            return values
        labels = dict.fromkeys(label for column in values for label in column)
        if labels and are_row_numbers(labels):
            return ({name: column.get(label) for name, column in table.items()} for label in labels)
    return [table]
