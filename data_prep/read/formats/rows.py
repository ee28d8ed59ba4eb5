"""What the readers of all formats share. A reader is a function from an `InputFile` to `Rows`."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NoReturn

from midtrain_common.errors import MidtrainError

MAX_CHARACTERS = 100_000_000
"""The longest document. A longer one is most likely a whole table, and would exhaust a worker's memory."""
TOO_LONG = f"a document may have up to {MAX_CHARACTERS:,} characters, and this has more. Split it"
NOT_UTF8 = "it holds zero bytes, as UTF-16 does. Save it as UTF-8, without them"
CUT_SHORT = "the file ends in the middle of this line, so it is cut short"
BAD_LINE = "bad_line"
"""The reason for dropping a record that cannot be read. A source allows up to `max_bad_lines` of them."""
UNREADABLE_FILE = "unreadable_file"
"""The reason that stands for the rest of a file that is cut short or damaged. No source allows it."""


class BadRecord(MidtrainError):
    """A fault in one record, or in the rest of a file. The build of a source collects these and goes on."""

    def __init__(self, place: str, cause: str, reason: str = BAD_LINE) -> None:
        super().__init__(f"{place}: {cause}")
        self.place = place
        self.cause = cause
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return BadRecord, (self.place, self.cause, self.reason), {"args": self.args}


class LostRows(ValueError):
    """A row is malformed in a way that shows an unknown number of others to be missing."""


@dataclass(frozen=True)
class Skipped:
    """Something in a file that is no record, such as a link in a tar. It counts as a dropped document."""

    place: str
    reason: str
    evidence: str


@dataclass(frozen=True)
class Unreadable:
    """A placeholder for a value that Python cannot hold. It is an error only where a template or a step asks for it."""

    cause: str


class MapValue(dict[str, Any]):
    """A map in a Parquet or Arrow file. Unlike a struct, it has only the keys that its own row was written with."""


class WrittenFloat(float):
    """A whole number inside an object of a Parquet or Arrow file, in a column that holds no fraction.

    So it was written as a float, and is not an integer that another row's fraction made into one.
    """


class LongFloat(float):
    """A JSON number with digits that a double does not hold. Its text is what was `written`."""

    written: str

    def __new__(cls, written: str) -> "LongFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number


Parse = Callable[[], Any]
"""A function that returns one row's fields, or raises ValueError."""
Rows = Iterator[tuple[int, Parse] | Skipped]
"""What a reader yields: each row's number, from 1, with the function that parses it; and whatever is no row."""


class RoundingParse(partial[Any]):
    """A `Parse` that rounds fractions to doubles. With `exact=True` it gives a `LongFloat` where that loses digits.

    Looking at the digits takes many times as long as parsing them, so it is done only for a row whose text needs it.
    """


def already_parsed(fields: Any) -> Parse:
    """The `Parse` of a row whose fields are at hand."""
    return lambda: fields


def failing(error: Exception) -> Parse:
    """The `Parse` of a row that is known to be malformed."""
    return partial(throw, error)


def throw(error: Exception) -> NoReturn:
    raise error


def as_text(file: IO[bytes]) -> IO[str]:
    """The stream decoded as UTF-8, without a byte-order mark, and with every line end as LF.

    Bytes that are not UTF-8 become surrogates. They are refused later, where their line is known.
    """
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    # The default of 8 KB makes long lines slow.
    text._CHUNK_SIZE = 1 << 18  # type: ignore[attr-defined]
    return text


def bytes_as_text(content: bytes) -> str:
    """All that `as_text` gives of these bytes."""
    text = content.decode(errors="surrogateescape").removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
