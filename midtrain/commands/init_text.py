"""How `init` makes a source's text of its files' fields, and what it has to remark on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruamel.yaml.scalarstring import DoubleQuotedScalarString as Quoted

from data_prep.read.documents import look_up
from data_prep.read.inputs import InputFile
from data_prep.read.readers import read_records
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

Row = dict[str, Any]
WHOLE_TEXTS = ("text", "content")
CHATS = ("messages", "conversations", "conversation")
CHOICES = ("choices", "options")
# Each in the order of a document.
CONTEXTS = ("system", "system_prompt", "context", "passage")
QUESTIONS = ("instruction", "question", "problem", "prompt", "query", "input", "inputs")
REASONS = ("reasoning", "thinking", "rationale")
ANSWERS = ("solution", "response", "completion", "output", "outputs", "target", "targets", "answer", "final_answer")
# Of a source, shared among its files.
SAMPLE_ROWS, SAMPLE_CHARACTERS = 50_000, 50_000_000
FEWEST_ROWS = 5


@dataclass(frozen=True)
class Reading:
    """Some files, and the settings with which a source reads them."""

    files: list[InputFile]
    settings: Json
    remarks: list[str]


def first_rows(file: InputFile, share: float) -> list[Row]:
    rows, characters = [], 0
    for record in read_records(file):
        rows.append({name.lower(): value for name, value in record.fields().items()})
        characters += len(str(rows[-1]))
        if len(rows) >= FEWEST_ROWS and (len(rows) >= share * SAMPLE_ROWS or characters >= share * SAMPLE_CHARACTERS):
            break
    return rows


def readings_of(files: Sequence[InputFile]) -> list[Reading]:
    """One for each group of files that hold their text in the same fields."""
    groups: dict[tuple[str, ...], tuple[list[InputFile], list[Row]]] = {}
    for file in files:
        if rows := first_rows(file, 1 / len(files)):
            own_files, own_rows = groups.setdefault(layout_of(rows, file), ([], []))
            own_files.append(file)
            own_rows.extend(rows)
    if not groups:
        raise MidtrainError(f"{files[0].url} holds no documents.")
    return [reading_of(own_files, rows, layout) for layout, (own_files, rows) in groups.items()]


def text_in(row: Row, name: str) -> str | None:
    """None where the field is absent, missing, or nothing that a template can take."""
    try:
        return look_up(row, name, "")
    except MidtrainError:
        return None


def layout_of(rows: list[Row], file: InputFile) -> tuple[str, ...]:
    """The fields that make a document, in its order."""
    shared = [name for name in rows[0] if all(name in row for row in rows)]
    names = [
        name
        for name in shared
        if re.fullmatch(r"[^{}:!]+", name)
        and all(row[name] is None or text_in(row, name) is not None for row in rows)
        and any(row[name] is not None for row in rows)
    ]
    strings = [name for name in names if name != "id" and any(isinstance(row[name], str) for row in rows)]

    def among(*known: str) -> list[str]:
        return [name for name in known if name in names]

    if whole := [name for name in WHOLE_TEXTS if name in strings]:
        return (whole[0], *among(*ANSWERS))
    if chats := [name for name in CHATS if name in shared]:
        return (chats[0],)
    if among(*QUESTIONS) and among(*ANSWERS, "code"):
        return tuple(among(*CONTEXTS, *QUESTIONS, *CHOICES, *REASONS, "code", *ANSWERS))
    if "code" in strings:
        return ("code",)
    if layout := tuple(name for name in names if name in strings or name in (*CHOICES, *ANSWERS)):
        return layout
    found = ", ".join(dict.fromkeys(name for row in rows for name in row))
    raise MidtrainError(f"{file.url}: no field holds text in every row. The rows have: {found or 'no fields'}.")


def is_blank(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def is_within(name: str, others: Sequence[str], rows: list[Row]) -> bool:
    """Whether the other fields hold this one's text in every row, as a solution holds its final answer."""

    def holds(row: Row) -> bool:
        text = text_in(row, name)
        return text is not None and any(text.strip() in (text_in(row, other) or "") for other in others)

    return all(is_blank(row[name]) or holds(row) for row in rows)


def answer_is(rows: list[Row], choices: str) -> str | None:
    """How `answer` names one of the choices, if just one way fits all rows."""

    def ways(row: Row) -> set[str]:
        count = len(row[choices])
        labels = {
            "letter": [chr(ord("a") + index) for index in range(count)],
            "index": [str(index) for index in range(count)],
            "number": [str(index + 1) for index in range(count)],
            "text": [str(choice).strip().lower() for choice in row[choices]],
        }
        return {way for way, own in labels.items() if (text_in(row, "answer") or "").strip().lower() in own}

    if not all(isinstance(row[choices], list) for row in rows):
        return None
    fitting = set.intersection(*map(ways, rows))
    return fitting.pop() if len(fitting) == 1 else None


def template_of(names: Sequence[str]) -> Quoted:
    return Quoted("\n".join(f"{{{name}}}" for name in names))


def reading_of(files: list[InputFile], rows: list[Row], layout: tuple[str, ...]) -> Reading:
    # A question often holds its answer's words, and does not thereby answer itself.
    solved = [name for name in layout if name in (*WHOLE_TEXTS, *REASONS, *ANSWERS)]
    repeats = [name for at, name in enumerate(solved) if at and is_within(name, solved[:at], rows)]
    used = [name for name in layout if name not in repeats]
    choices = next((name for name in used[1:] if name in CHOICES), None)
    remarks = []
    settings: Json
    if used[0] in CHATS:
        settings = {"steps": [{"flatten_chat": {"messages": used[0]}}]}
    elif choices and used[-2:] == [choices, "answer"] and (way := answer_is(rows, choices)):
        settings = {
            "steps": [{"render_qa": {"question": template_of(used[:-2]), "choices": choices, "answer_is": way}}]
        }
    else:
        settings = {} if used == ["text"] else {"text": template_of(used)}
        if choices:
            remarks.append(f"its '{choices}' have no letters. For multiple choice, use the step render_qa.")
    known = (*WHOLE_TEXTS, *CHATS, *CONTEXTS, *QUESTIONS, *CHOICES, *REASONS, *ANSWERS, "code")
    if not set(used) <= set(known):
        remarks.append(f"its text is a guess from the fields {', '.join(used)}. Check it.")
    for name in used:
        if missing := sum(row[name] is None for row in rows):
            remarks.append(f"'{name}' is missing in {missing:,} of {len(rows):,} sampled rows. Such rows are dropped.")
    others = dict.fromkeys(name for row in rows for name in row if name != "id" and name not in layout)
    left_out = [
        name
        for name in others
        if not all(is_blank(row.get(name)) or any(row[name] == row[own] for own in used) for row in rows)
    ]
    if left_out or repeats:
        names = ", ".join([*repeats, *left_out])
        remarks.append(f"its text leaves out the fields {names}. Add any that hold a question or an answer.")
    return Reading(files, settings, remarks)
