"""Guessing a source's `text` template or steps from the fields of its files, for `midtrain init`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from data_prep.read.documents import field_as_text
from data_prep.read.inputs import InputFile
from data_prep.read.readers import read_records
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

Row = dict[str, Any]
"""One record's values, by the field's name in lower case."""

# The usual names of fields. Within a group, and from CONTEXTS to ANSWERS, they are in the order of a document.
WHOLE_TEXTS = ("text", "content")
CHATS = ("messages", "conversations", "conversation")
CONTEXTS = ("system", "system_prompt", "context", "passage")
QUESTIONS = ("instruction", "question", "problem", "prompt", "query", "input", "inputs")
CHOICES = ("choices", "options")
REASONS = ("reasoning", "thinking", "rationale")
ANSWERS = ("solution", "response", "completion", "output", "outputs", "target", "targets", "answer", "final_answer")
USUAL_FIELDS = {*WHOLE_TEXTS, *CHATS, *CONTEXTS, *QUESTIONS, *CHOICES, *REASONS, *ANSWERS, "code"}

# The size of the sample, which is shared equally among the files of one pattern.
SAMPLE_ROWS = 50_000
SAMPLE_CHARACTERS = 50_000_000
MIN_ROWS_PER_FILE = 5


@dataclass(frozen=True)
class SourceGuess:
    """Files that hold their text in the same fields, and how a source should read them."""

    files: list[InputFile]
    settings: Json
    """The source's `text` or `steps`. It is empty if the default template fits."""
    notes: list[str]
    """What the user should check."""


def guess_sources(files: Sequence[InputFile]) -> list[SourceGuess]:
    """Returns one guess for each group of files whose documents are made of the same fields."""
    files_by_fields: dict[tuple[str, ...], list[InputFile]] = {}
    rows_by_fields: dict[tuple[str, ...], list[Row]] = {}
    for file in files:
        if rows := sample_rows(file, 1 / len(files)):
            fields = document_fields(rows, file)
            files_by_fields.setdefault(fields, []).append(file)
            rows_by_fields.setdefault(fields, []).extend(rows)
    if not files_by_fields:
        raise MidtrainError(f"{files[0].url} holds no documents.")
    return [guess_source(group, rows_by_fields[fields], fields) for fields, group in files_by_fields.items()]


def guess_source(files: list[InputFile], rows: list[Row], fields: tuple[str, ...]) -> SourceGuess:
    """Returns the guess for files with these sampled rows, whose documents are made of `fields`."""
    repeated = repeated_answers(rows, fields)
    used = [name for name in fields if name not in repeated]
    choices = next((name for name in used[1:] if name in CHOICES), None)
    notes = []
    settings: Json
    if used[0] in CHATS:
        settings = {"steps": [{"flatten_chat": {"messages": used[0]}}]}
    elif choices and used[-2:] == [choices, "answer"] and (answer_is := answer_convention(rows, choices)):
        render_qa = {"question": template_of(used[:-2]), "choices": choices, "answer_is": answer_is}
        settings = {"steps": [{"render_qa": render_qa}]}
    else:
        settings = {} if used == ["text"] else {"text": template_of(used)}
        if choices:
            notes.append(f"its '{choices}' have no letters. For multiple choice, use the step render_qa.")
    if not set(used) <= USUAL_FIELDS:
        notes.append(f"its text is a guess from the fields {', '.join(used)}. Check it.")
    for name in used:
        if missing := sum(row[name] is None for row in rows):
            notes.append(f"'{name}' is missing in {missing:,} of {len(rows):,} sampled rows. Such rows are dropped.")
    other_fields = ", ".join([*repeated, *other_fields_with_content(rows, fields, used)])
    if other_fields and used[0] in CHATS:
        notes.append(
            f"it has the fields {other_fields} beside its messages. flatten_chat adds a system prompt, tools and a "
            "final reply, refuses other content, and leaves out labels. Its 'keep' and 'ignore' decide otherwise."
        )
    elif other_fields:
        notes.append(f"its text leaves out the fields {other_fields}. Add any that hold a question or an answer.")
    return SourceGuess(files, settings, notes)


def sample_rows(file: InputFile, share: float) -> list[Row]:
    """Returns the file's first rows, up to its `share` of the whole sample."""
    rows = []
    characters = 0
    for record in read_records(file):
        rows.append({name.lower(): value for name, value in record.fields().items()})
        characters += len(str(rows[-1]))
        is_full = len(rows) >= share * SAMPLE_ROWS or characters >= share * SAMPLE_CHARACTERS
        if is_full and len(rows) >= MIN_ROWS_PER_FILE:
            break
    return rows


def document_fields(rows: list[Row], file: InputFile) -> tuple[str, ...]:
    """Returns the fields that make up a document, in the order in which they stand in it."""
    in_every_row = [name for name in rows[0] if all(name in row for row in rows)]
    usable = [name for name in in_every_row if fits_a_template(name, rows)]
    strings = [name for name in usable if name != "id" and any(isinstance(row[name], str) for row in rows)]

    def present(*names: str) -> list[str]:
        return [name for name in names if name in usable]

    if whole_texts := [name for name in WHOLE_TEXTS if name in strings]:
        return (whole_texts[0], *present(*ANSWERS))
    if chats := [name for name in CHATS if name in in_every_row]:
        return (chats[0],)
    if present(*QUESTIONS) and present(*ANSWERS, "code"):
        return tuple(present(*CONTEXTS, *QUESTIONS, *CHOICES, *REASONS, "code", *ANSWERS))
    if "code" in strings:
        return ("code",)
    if fields := tuple(name for name in usable if name in strings or name in (*CHOICES, *ANSWERS)):
        return fields
    all_names = ", ".join(dict.fromkeys(name for row in rows for name in row))
    raise MidtrainError(f"{file.url}: no field holds text in every row. The rows have: {all_names or 'no fields'}.")


def fits_a_template(name: str, rows: list[Row]) -> bool:
    """Returns whether a template can name this field, and render each of its values. It must have at least one."""
    rows_with_value = [row for row in rows if row[name] is not None]
    if not rows_with_value or not re.fullmatch(r"[^{}:!]+", name):
        return False
    return all(text_in(row, name) is not None for row in rows_with_value)


def text_in(row: Row, name: str) -> str | None:
    """Returns the field as a template would render it, or None if it is absent, null or cannot be rendered."""
    try:
        return field_as_text(row, name, "")
    except MidtrainError:
        return None


def is_blank(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def repeated_answers(rows: list[Row], fields: tuple[str, ...]) -> list[str]:
    """Returns the fields whose text an earlier one holds in every row, as a solution holds its final answer."""
    # Questions are left out: one often holds its answer's words, and does not thereby answer itself.
    answers = [name for name in fields if name in (*WHOLE_TEXTS, *REASONS, *ANSWERS)]
    return [
        answers[index]
        for index in range(1, len(answers))
        if all(is_contained(row, answers[index], answers[:index]) for row in rows)
    ]


def is_contained(row: Row, name: str, others: Sequence[str]) -> bool:
    """Returns whether the field `name` is blank, or its text is part of one of the other fields."""
    if is_blank(row[name]):
        return True
    text = text_in(row, name)
    return text is not None and any(text.strip() in (text_in(row, other) or "") for other in others)


def other_fields_with_content(rows: list[Row], fields: tuple[str, ...], used: list[str]) -> list[str]:
    """Returns the fields besides `fields` and `id` that in some row are neither blank nor a copy of a used one."""

    def has_content(row: Row, name: str) -> bool:
        return not is_blank(row.get(name)) and all(row[name] != row[used_name] for used_name in used)

    others = dict.fromkeys(name for row in rows for name in row if name != "id" and name not in fields)
    return [name for name in others if any(has_content(row, name) for row in rows)]


def answer_convention(rows: list[Row], choices: str) -> str | None:
    """Returns how `answer` names one of the choices, as a value for `answer_is`, if just one way fits all rows."""

    def fitting_conventions(row: Row) -> set[str]:
        count = len(row[choices])
        labels_by_convention = {
            "letter": [chr(ord("a") + index) for index in range(count)],
            "index": [str(index) for index in range(count)],
            "number": [str(index + 1) for index in range(count)],
            "text": [str(choice).strip().lower() for choice in row[choices]],
        }
        answer = (text_in(row, "answer") or "").strip().lower()
        return {convention for convention, labels in labels_by_convention.items() if answer in labels}

    if not all(isinstance(row[choices], list) for row in rows):
        return None
    fitting = set.intersection(*map(fitting_conventions, rows))
    return fitting.pop() if len(fitting) == 1 else None


def template_of(names: Sequence[str]) -> DoubleQuotedScalarString:
    """Returns a template with each field on a line of its own. YAML reads its line breaks only in double quotes."""
    return DoubleQuotedScalarString("\n".join(f"{{{name}}}" for name in names))
