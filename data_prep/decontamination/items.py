"""The benchmark items to keep out of training, how they are read from a recipe's files, and a match of one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from data_prep.read.documents import Document, get_field, given_id, template_parts, to_document
from data_prep.read.inputs import find_inputs
from data_prep.read.passage_questions import read_passage_questions
from data_prep.read.readers import read_records
from data_prep.read.tool_call_items import read_tool_call_items
from midtrain_common.errors import MidtrainError
from midtrain_common.files import read_json


@dataclass(frozen=True)
class BenchmarkItem:
    """One scored question with its answer. The fields, in this order, are part of the key of every scan."""

    benchmark: str
    name: str
    """What a drop's evidence calls the item: its id, or its file and line."""
    question: str
    answer: str = ""
    parts: tuple[str, ...] = ()
    """Where the question is made of several fields, such as a passage and what is asked of it: each of them."""
    variants: tuple[str, ...] = ()
    """Other wordings of the question or of a part, such as the published one of an item that its task rewrites."""
    other_answers: tuple[str, ...] = ()
    """Other texts that may follow the question: further right answers, or all of its choices."""
    has_choices: bool = False
    """Whether `answer` starts with the choices, one a line."""
    has_telling_signatures: bool = True
    """Whether a function's signature alone identifies the item. In SFT data it does not: any code has the same."""


@dataclass(frozen=True)
class Hit:
    """One item, found in one text."""

    text: int
    """The text's index among those that were scanned."""
    item: int
    """The item's index among the detector's."""
    method: str
    """How it was found. docs/decontamination.md lists the methods."""
    span: tuple[int, int]
    """The slice of the text that matched."""
    score: float = 1.0
    """Of a partial match, its n-gram coverage or its similarity."""


def fields_in(template: str) -> list[str]:
    """The names of a template's fields, in order."""
    return [name for _, name in template_parts(template) if name]


def field_text(document: Document, field: str) -> str:
    """The text of one field, or "" if it is null or blank."""
    return document.fill(f"{{{field}}}") or ""


def fill_despite_nulls(document: Document, template: str) -> str:
    """The template filled in. If one of its fields is null, the others a line each, to protect those still."""
    texts = (field_text(document, field) for field in fields_in(template))
    return document.fill(template) or "\n".join(filter(None, texts))


def make_item(
    benchmark: str, name: str, document: Document, question_fields: list[str], answer_template: str | None
) -> BenchmarkItem:
    """The item of one record.

    A later field of the question that holds a list is its choices. Other texts letter choices as they like, so these
    are no part of the question, and go before the answer instead.
    """
    texts = {field: field_text(document, field) for field in question_fields}
    choice_fields = [
        field for field in question_fields[1:] if isinstance(get_field(document.fields, field, document.place), list)
    ]
    parts = tuple(text for field, text in texts.items() if text and field not in choice_fields)
    answer_texts = [texts[field] for field in choice_fields]
    if answer_template:
        answer_texts.append(fill_despite_nulls(document, answer_template))
    return BenchmarkItem(
        benchmark,
        name,
        question="\n\n".join(parts),
        answer="\n".join(filter(None, answer_texts)),
        parts=parts if len(parts) > 1 else (),
        has_choices=bool(choice_fields),
    )


def read_items(
    benchmark: str, patterns: list[str], question_fields: list[str], answer_template: str | None
) -> Iterator[BenchmarkItem]:
    """An item for each record of the files that has any text in its question or its answer."""
    has_items = False
    for file in find_inputs(patterns):
        for record in read_records(file):
            document = to_document(record, None)
            assert isinstance(document, Document), "only a template can drop a record"
            name = given_id(document.fields) or f"{PurePosixPath(record.url).name}:{record.number}"
            item = make_item(benchmark, name, document, question_fields, answer_template)
            if item.question or item.answer:
                has_items = True
                yield item
    if not has_items:
        raise MidtrainError(f"{', '.join(patterns)} holds no items.")


def passage_question_items(benchmark: str, patterns: list[str]) -> Iterator[BenchmarkItem]:
    """An item for each question with an answer, in files of SQuAD's or HotpotQA's kind."""
    for each in read_passage_questions(patterns):
        if each.answers:
            parts = (*each.passages, each.question)
            yield BenchmarkItem(
                benchmark, each.name, "\n\n".join(parts), each.answers[0], parts, other_answers=each.answers[1:]
            )


def tool_call_items(benchmark: str, patterns: list[str], answer_patterns: list[str]) -> Iterator[BenchmarkItem]:
    """An item for each request in files of BFCL's kind. Its answer is the right calls, in plain text."""
    for item in read_tool_call_items(patterns, answer_patterns):
        calls = (f"{name}({json.dumps(arguments, ensure_ascii=False)})" for name, arguments in item.right_calls())
        yield BenchmarkItem(benchmark, item.id, item.request, "\n\n".join(calls))


def described_items(benchmark: str, path: Path) -> Iterator[BenchmarkItem]:
    """The items of an lm-eval task, from the file of its `TaskDescription`."""
    description = read_json(path)
    for name, parts, answer in description["items"]:
        # Descriptions of the first release have no details.
        details = description.get("details", {}).get(name, {})
        yield BenchmarkItem(
            benchmark,
            name,
            "\n\n".join(parts),
            answer,
            tuple(parts) if len(parts) > 1 else (),
            tuple(details.get("variants", ())),
            tuple(details.get("other_answers", ())),
            details.get("has_choices", False),
        )


def question_and_answer(template: str) -> tuple[list[str], str | None]:
    """The question's fields and the answer's template, for a scored text. Of several fields, the last is the answer."""
    *earlier_fields, last_field = fields_in(template)
    if not earlier_fields:
        return [last_field], None
    return earlier_fields, f"{{{last_field}}}"
