"""Documents, and how a template such as "{question}\\n{answer}" makes a document's text of a record's fields."""

import functools
import random
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, cast

import numpy as np
import xxhash

from data_prep.read.formats.rows import BAD_LINE, MAX_CHARACTERS, TOO_LONG, BadRecord, Skipped, Unreadable
from data_prep.read.inputs import find_inputs
from data_prep.read.readers import Entry, read_records
from data_prep.read.values import as_valid_unicode, number_as_text, value_as_text

DROPPED_CHARACTERS = 20_000
"""How much of a dropped document's text is kept."""
ID_SPELLINGS = frozenset(("id", "Id", "iD", "ID"))
ENOUGH_FAULTS = 1000
"""If so many records fail before one succeeds, the recipe or the file is wrong throughout, and reading on is no use."""
FEWEST_FAULTS = 10
"""A shorter file counts as wrong throughout if it has so many records, and all of them fail."""
EXCHANGES = "exchanges"
"""The note of a document with several answers, such as a conversation. For each it lists four positions in the text:
where its question starts and ends, and where it does itself."""
REDACTED = "[REMOVED]"
"""What AI2 has put in place of the text of documents that it withdrew from its published data."""
REDACTED_EVIDENCE = f"its publisher has replaced its text by {REDACTED}"


# Not frozen, which would make each one five times as slow to build.
@dataclass(slots=True)
class Document:
    """One document on its way through a source's steps. A step makes a changed copy, and never changes one."""

    id: str
    """The record's `id` field, or else "URL:NUMBER"."""
    place: str
    """Where the record stands, for messages: "URL, line 7"."""
    text: str
    fields: dict[str, Any] = field(repr=False)
    """The record as it was read."""
    ids: np.ndarray | None = field(default=None, repr=False)
    """[tokens]: its token ids with BOS and the end-of-document token, once a step has needed them."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What steps found out, such as a score. Notes are kept with the shards, and templates can name them as fields."""
    copies: int = 1
    """How many times one epoch holds the document."""

    @property
    def tokens(self) -> np.ndarray:
        """`ids`, of a document that is known to be tokenized."""
        assert self.ids is not None
        return self.ids

    def with_text(self, text: str) -> "Document":
        """A copy with another text, and so without token ids."""
        # Not by dataclasses.replace, which is several times as slow.
        return Document(self.id, self.place, text, self.fields, None, self.notes, self.copies)

    def with_notes(self, **notes: Any) -> "Document":
        """A copy with these notes added."""
        return Document(self.id, self.place, self.text, self.fields, self.ids, self.notes | notes, self.copies)

    def fill(self, template: str | None) -> str | None:
        """The template filled in from the fields and notes, as by `fill`. With no template, the document's text."""
        return fill(template, self.fields | self.notes, self.place) if template else self.text

    def rng(self, purpose: str) -> random.Random:
        """A random generator seeded by `purpose` and the text.

        So no draw depends on how the source is split into tasks, and copies of a document are treated alike.
        """
        return random.Random(xxhash.xxh3_64_intdigest(f"{purpose}:{self.text}".encode()))

    def dropped(self, reason: str, evidence: str) -> "Dropped":
        return Dropped(self.id, self.place, reason, evidence, self.text[:DROPPED_CHARACTERS])


@dataclass(frozen=True)
class Dropped:
    """The record of a dropped document, which takes its place in the stream. It becomes a line under `dropped/`."""

    id: str
    place: str
    reason: str
    """A short name under which drops are counted, such as "empty"."""
    evidence: str
    """What about this document led to the drop, for a person to read."""
    text: str = field(default="", compare=False, repr=False)
    """The start of its text at the time."""


DocumentOrDrop = Document | Dropped


def get_member(container: Any, key: str, place: str) -> Any:
    """An object's field, in any letter case, or a list's item. An index past the end gives None."""
    if isinstance(container, list) and key.isdecimal():
        return container[int(key)] if int(key) < len(container) else None
    if not isinstance(container, dict):
        raise BadRecord(place, f"cannot take '{key}' from {str(container)[:60]!r}.")
    if key in container:
        return container[key]
    matches = [name for name in container if name.lower() == key.lower()]
    if len(matches) != 1:
        raise BadRecord(
            place,
            f"no field '{key}'. It has: {', '.join(container) or 'no fields'}. "
            "Change the template to match, or take out any title above a header.",
        )
    return container[matches[0]]


def get_field(fields: dict[str, Any], name: str, place: str) -> Any:
    """The value of a field, or of a path such as meta.title or turns[0]. None if it, or a value above it, is null."""
    value: Any = fields
    for key in [name] if name in fields else re.findall(r"[^.\[\]]+", name):
        value = get_member(value, key, place)
        if value is None:
            return None
        if isinstance(value, Unreadable):
            raise BadRecord(place, f"cannot read '{name}': {value.cause}.")
    return value


def field_as_text(fields: dict[str, Any], name: str, place: str) -> str | None:
    """The text of a field, or None for a missing value. A list of texts gives one a line."""
    value = fields.get(name)
    if type(value) is str:
        return value
    value = get_field(fields, name, place)
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        lines = [item for item in value if item is not None]
        is_all_null = bool(value) and not lines
        return None if is_all_null else "\n".join(lines)
    if isinstance(value, dict | list):
        raise BadRecord(
            place,
            f"'{name}' is not text. Name a part of it, as in {{{name}.key}} or {{{name}[0]}}. "
            "If it is a whole column, save the table as JSON Lines.",
        )
    return value_as_text(value)


@functools.lru_cache(maxsize=64)
def template_parts(template: str) -> list[tuple[str, str | None]]:
    """The template as pairs of literal text and the name of the field after it. The last name may be None."""
    return [(literal, name) for literal, name, _, _ in string.Formatter().parse(template)]


@functools.lru_cache(maxsize=64)
def only_field(template: str) -> str | None:
    """The name of the field, if the template is one field and nothing else."""
    parts = template_parts(template)
    return parts[0][1] if len(parts) == 1 and not parts[0][0] and parts[0][1] else None


def fill(template: str, fields: dict[str, Any], place: str) -> str | None:
    """The template filled in, or None if one of its fields is null or all of them are blank."""
    # Most templates are one field, which holds a string.
    text = fields.get(only_field(template))  # type: ignore[arg-type]
    if type(text) is not str:
        text = joined_fields(template, fields, place)
    elif text.isspace():
        return None
    if not text:
        return None
    if len(text) > MAX_CHARACTERS:
        raise BadRecord(place, f"{TOO_LONG}.")
    return text if text.isascii() else as_valid_unicode(text, place)


def joined_fields(template: str, fields: dict[str, Any], place: str) -> str | None:
    """`fill`, for any template, without its checks of the result."""
    pieces = []
    has_null = False
    is_blank = True
    for literal, name in template_parts(template):
        value = field_as_text(fields, name, place) if name else ""
        # Empty pieces are left out, so that joining a template of one field copies nothing.
        if literal:
            pieces.append(literal)
        if value is None:
            has_null = True
        elif value:
            pieces.append(value)
            is_blank = is_blank and value.isspace()
    return None if is_blank or has_null else "".join(pieces)


def names_a_float(template: str, fields: dict[str, Any], place: str) -> bool:
    for _, name in template_parts(template):
        if name and type(fields.get(name)) is not str and type(get_field(fields, name, place)) is float:
            return True
    return False


def holds_a_float(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_a_float, value.values() if isinstance(value, dict) else value))
    return type(value) is float


def steps_may_name_a_float(step_words: frozenset[str], fields: dict[str, Any]) -> bool:
    """Whether a field with a float in it has a name that is made of these lower-case words."""
    return any(
        type(value) is not str and words_of(name) <= step_words and holds_a_float(value)
        for name, value in fields.items()
    )


@functools.lru_cache(maxsize=1024)
def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower()))


def is_redacted(document: Document, template: str) -> bool:
    """Whether a field that the text is made of has been replaced by `REDACTED`. A text that only quotes it has not."""
    if REDACTED not in document.text:
        return False
    values = (field_as_text(document.fields, name, document.place) for _, name in template_parts(template) if name)
    return any(value and value.strip() == REDACTED for value in values)


def dropped_as_redacted(document: Document) -> Dropped:
    return document.dropped("redacted", REDACTED_EVIDENCE)


def given_id(fields: dict[str, Any]) -> str | None:
    """The text of the record's `id` field, in any letter case, if it has one that is not empty."""
    for name in fields:
        if name in ID_SPELLINGS:
            value = fields[name]
            if type(value) is str:
                return value
            if value is None or isinstance(value, Unreadable):
                return None
            return number_as_text(value) if isinstance(value, float | Decimal) else str(value)
    return None


def to_document(entry: Entry, template: str | None, step_words: frozenset[str] = frozenset()) -> DocumentOrDrop:
    """The document of one entry of a file. With no template its text is empty, for a step to fill in.

    `step_words` are the `words_of` the steps' settings. A number in a field that those may name keeps all its digits.
    """
    if isinstance(entry, Skipped):
        return Dropped(entry.place, entry.place, entry.reason, entry.evidence)
    fields = entry.fields(exact=not template)
    place = entry.place
    if template and (
        names_a_float(template, fields, place) or (step_words and steps_may_name_a_float(step_words, fields))
    ):
        fields = entry.fields(exact=True)
    document_id = given_id(fields) or f"{entry.url}:{entry.number}"
    text = fill(template, fields, place) if template else ""
    if text is None:
        return Dropped(document_id, place, "empty", f"a field of {template!r} is null, or all are blank")
    document = Document(document_id, place, text, fields)
    if template and is_redacted(document, template):
        return dropped_as_redacted(document)
    return document


class Faults:
    """The faults of a file or a step that has had no success yet. Too many of them raise the first."""

    def __init__(self, fewest: int) -> None:
        self._fewest = fewest
        self._errors: list[BadRecord] = []

    def add(self, error: BadRecord) -> None:
        self._errors.append(error)
        if len(self._errors) >= ENOUGH_FAULTS:
            raise self._errors[0] from None

    def end(self) -> None:
        """Says that there are no more records, and still no success."""
        if len(self._errors) >= self._fewest:
            raise self._errors[0] from None


def documents_of(
    entries: Iterable[Entry], template: str | None, step_words: frozenset[str] = frozenset()
) -> Iterator[DocumentOrDrop]:
    """The documents of one task's entries. A bad record becomes a drop, unless its file is wrong throughout."""
    url = None
    faults = None
    for entry in entries:
        if isinstance(entry, Skipped):
            yield to_document(entry, template)
            continue
        if entry.url != url:
            if faults:
                faults.end()
            url = entry.url
            # A split from the middle of a file may start in a run of bad lines.
            faults = Faults(FEWEST_FAULTS) if entry.number < FEWEST_FAULTS else None
        try:
            item = to_document(entry, template, step_words)
            faults = None
        except BadRecord as error:
            item = Dropped(f"{entry.url}:{entry.number}", entry.place, error.reason, error.cause)
            if faults and error.reason == BAD_LINE:
                faults.add(error)
        yield item
    if faults:
        faults.end()


def each_document(
    function: Callable[[Document], DocumentOrDrop], items: Iterable[DocumentOrDrop]
) -> Iterator[DocumentOrDrop]:
    """Lazily applies a function to each document of a stream, and passes the drops through.

    A document for which it raises `BadRecord` is dropped as a bad line, unless it does so for all.
    """
    faults: Faults | None = Faults(fewest=1)
    for item in items:
        if isinstance(item, Document):
            try:
                item = function(item)
                faults = None
            except BadRecord as error:
                if faults:
                    faults.add(error)
                item = cast(Document, item).dropped(error.reason, error.cause)
        yield item
    if faults:
        faults.end()


def read_documents(patterns: Sequence[str], template: str) -> Iterator[Document]:
    """The documents of all files that the patterns match. Empty ones are left out, and not counted."""
    for file in find_inputs(patterns):
        for record in read_records(file):
            document = to_document(record, template)
            if isinstance(document, Document):
                yield document


def read_texts(patterns: Sequence[str], template: str) -> Iterator[str]:
    """The texts of `read_documents`."""
    return (document.text for document in read_documents(patterns, template))
