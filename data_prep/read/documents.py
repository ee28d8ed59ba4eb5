"""From a record's fields to a document's text, through a template such as "{question}\\n{answer}"."""

import functools
import math
import random
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
import xxhash

from data_prep.read.formats.rows import MOST_CHARACTERS, TOO_LONG, Skipped, Unreadable
from data_prep.read.inputs import find_inputs
from data_prep.read.readers import Entry, read_records
from midtrain_common.errors import MidtrainError

# As the readers' errors="surrogateescape" leaves them.
ESCAPED_BYTE = re.compile(r"[\udc80-\udcff]")
ENCODED_SURROGATE = re.compile(r"\udced[\udca0-\udcbf][\udc80-\udcbf]")


@dataclass(frozen=True)
class Document:
    id: str
    place: str
    text: str
    fields: dict[str, Any] = field(repr=False)
    ids: np.ndarray | None = field(default=None, repr=False)
    """Its tokens, once a step has needed them."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What steps found out. It is kept with the shards, and later steps can read it like fields."""
    copies: int = 1

    @property
    def tokens(self) -> np.ndarray:
        assert self.ids is not None
        return self.ids

    def with_text(self, text: str) -> "Document":
        return replace(self, text=text, ids=None)

    def noting(self, **notes: Any) -> "Document":
        return replace(self, notes=self.notes | notes)

    def fill(self, template: str | None) -> str | None:
        """No template means the document's text."""
        return fill(template, self.fields | self.notes, self.place) if template else self.text

    def chance(self, purpose: str) -> random.Random:
        """By content, so that no split into tasks changes a draw, and copies are treated alike."""
        return random.Random(xxhash.xxh3_64_intdigest(f"{purpose}:{self.text}".encode()))

    def dropped(self, reason: str, evidence: str) -> "Dropped":
        return Dropped(self.id, self.place, reason, evidence)


@dataclass(frozen=True)
class Dropped:
    id: str
    place: str
    reason: str
    evidence: str


DocumentOrDrop = Document | Dropped


def pick(container: Any, key: str, place: str) -> Any:
    if isinstance(container, list) and key.isdecimal():
        return container[int(key)] if int(key) < len(container) else None
    if not isinstance(container, dict):
        raise MidtrainError(f"{place}: cannot take '{key}' from {str(container)[:60]!r}.")
    if key in container:
        return container[key]
    matches = [name for name in container if name.lower() == key.lower()]
    if len(matches) != 1:
        raise MidtrainError(
            f"{place}: no field '{key}'. It has: {', '.join(container) or 'no fields'}. "
            "Change the template to match, or take out any title above a header."
        )
    return container[matches[0]]


def reach(fields: dict[str, Any], name: str, place: str) -> Any:
    """The name may reach inside a field: meta.title, turns[0]."""
    value: Any = fields
    for key in [name] if name in fields else re.findall(r"[^.\[\]]+", name):
        if (value := pick(value, key, place)) is None:
            return None
        if isinstance(value, Unreadable):
            raise MidtrainError(f"{place}: cannot read '{name}': {value.cause}.")
    return value


def number_as_text(number: float | Decimal) -> str | None:
    """As a person would write it, whichever type held it: one gap turns pandas' column of 42 into 42.0."""
    if not math.isfinite(number):
        return None
    if number and not 1e-20 < abs(float(number)) < 1e21:
        return repr(float(number))
    digits = format(Decimal(str(number or 0)), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def value_as_text(value: Any) -> str | None:
    """The text of a value that is no list or object, or None for a missing one."""
    if value is None:
        return None
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float | Decimal):
        return number_as_text(value)
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def look_up(fields: dict[str, Any], name: str, place: str) -> str | None:
    """A field as text, or None for a missing value. A list of texts gives one a line."""
    if type(value := fields.get(name)) is str:
        return value
    value = reach(fields, name, place)
    if isinstance(value, list) and all(isinstance(one, str | None) for one in value):
        texts = [one for one in value if one is not None]
        return "\n".join(texts) if texts or not value else None
    if isinstance(value, dict | list):
        raise MidtrainError(
            f"{place}: '{name}' is not text. Name a part of it, as in {{{name}.key}} or {{{name}[0]}}. "
            "If it is a whole column, save the table as JSON Lines."
        )
    return value_as_text(value)


@functools.lru_cache(maxsize=64)
def template_parts(template: str) -> list[tuple[str, str | None]]:
    return [(literal, name) for literal, name, _, _ in string.Formatter().parse(template)]


def fill(template: str, fields: dict[str, Any], place: str) -> str | None:
    """The template filled in, or None if a field is null or all are blank."""
    pieces, is_blank = [], True
    for literal, name in template_parts(template):
        value = look_up(fields, name, place) if name else ""
        is_blank &= not value or value.isspace()
        pieces += [literal, value] if literal else [value]
    if is_blank or None in pieces:
        return None
    if len(text := "".join(pieces)) > MOST_CHARACTERS:  # type: ignore[arg-type]
        raise MidtrainError(f"{place}: {TOO_LONG}.")
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return without_surrogates(text, place)
    return text


def without_surrogates(text: str, place: str) -> str:
    """Surrogates that were encoded as if they were characters pair up or become U+FFFD. Other bad bytes are refused."""
    if invalid := ESCAPED_BYTE.search(ENCODED_SURROGATE.sub("???", text)):
        near = text[max(invalid.start() - 20, 0) : invalid.end() + 20]
        raise MidtrainError(f"{place}: not valid UTF-8 near {near!a}. Save the file as UTF-8.")
    text = ENCODED_SURROGATE.sub(
        lambda found: found[0].encode(errors="surrogateescape").decode(errors="surrogatepass"), text
    )
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def to_document(record: Entry, template: str | None) -> DocumentOrDrop:
    if isinstance(record, Skipped):
        return Dropped(record.place, record.place, record.reason, record.evidence)
    fields = record.fields()
    own_id = next((value for name, value in fields.items() if name.lower() == "id"), None)
    has_id = own_id not in (None, "") and not isinstance(own_id, Unreadable)
    name = str(own_id) if has_id else f"{record.url}:{record.number}"
    text = fill(template, fields, record.place) if template else ""
    if text is None:
        return Dropped(name, record.place, "empty", f"a field of {template!r} is null, or all are blank")
    return Document(name, record.place, text, fields)


def each_document(
    function: Callable[[Document], DocumentOrDrop], items: Iterable[DocumentOrDrop]
) -> Iterator[DocumentOrDrop]:
    return (function(item) if isinstance(item, Document) else item for item in items)


def read_documents(patterns: Sequence[str], template: str) -> Iterator[Document]:
    for file in find_inputs(patterns):
        for record in read_records(file):
            if isinstance(document := to_document(record, template), Document):
                yield document


def read_texts(patterns: Sequence[str], template: str) -> Iterator[str]:
    return (document.text for document in read_documents(patterns, template))
