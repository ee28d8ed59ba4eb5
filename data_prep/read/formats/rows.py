"""What the readers of all formats share."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

MOST_CHARACTERS = 100_000_000
TOO_LONG = f"a document may have up to {MOST_CHARACTERS:,} characters, and this has more. Split it"
NOT_UTF8 = "it holds zero bytes, as UTF-16 does. Save it as UTF-8"
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".tex", ".py")


@dataclass(frozen=True)
class Skipped:
    """Something in a file that is no record, such as a link in a tar. It counts as a dropped document."""

    place: str
    reason: str
    evidence: str


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that Python cannot hold. It is an error only where a template or a step asks for it."""

    cause: str


class MapValue(dict[str, Any]):
    """A map in a Parquet or Arrow file. Unlike a struct, it has only the keys that its own row was written with."""


Parse = Callable[[], Any]
Rows = Iterator[tuple[int, Parse] | Skipped]
"""Each row's number, and a function that gives its fields."""


def parsed(value: Any) -> Parse:
    return lambda: value


def as_text(file: IO[bytes]) -> IO[str]:
    # Bytes that are not UTF-8 become surrogates, which are refused later, where their line is known.
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    text._CHUNK_SIZE = 1 << 18  # type: ignore[attr-defined]
    return text
