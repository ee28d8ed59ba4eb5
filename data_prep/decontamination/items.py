"""The items to protect, and a match of one."""

import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from data_prep.read.documents import Document, reach, to_document
from data_prep.read.inputs import find_inputs
from data_prep.read.readers import read_records
from midtrain_common.errors import MidtrainError, error_context
from recipes.schema.recipe import Recipe


@dataclass(frozen=True)
class BenchmarkItem:
    benchmark: str
    name: str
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
    """A benchmark's functions were named for it. Those in SFT data have the signatures that any code has."""


@dataclass(frozen=True)
class Hit:
    text: int
    """Which of the scanned texts."""
    item: int
    method: str
    span: tuple[int, int]
    score: float = 1.0


def fields_in(template: str) -> list[str]:
    return [name for _, name, _, _ in string.Formatter().parse(template) if name]


def filled(document: Document, template: str) -> str:
    """Where a field of the template is null, the others are still protected."""
    fields = (document.fill(f"{{{field}}}") for field in fields_in(template))
    return document.fill(template) or "\n".join(filter(None, fields))


def make_item(benchmark: str, name: str, document: Document, question: list[str], answer: str | None) -> BenchmarkItem:
    """A list in the question is its choices. Other texts letter those as they like, so they join the answer."""
    texts = {field: document.fill(f"{{{field}}}") or "" for field in question}
    choices = [field for field in question[1:] if isinstance(reach(document.fields, field, document.place), list)]
    parts = tuple(text for field, text in texts.items() if text and field not in choices)
    ending = "\n".join(filter(None, [*(texts[field] for field in choices), answer and filled(document, answer)]))
    return BenchmarkItem(
        benchmark, name, "\n\n".join(parts), ending, parts if len(parts) > 1 else (), has_choices=bool(choices)
    )


def read_items(benchmark: str, files: list[str], question: list[str], answer: str | None) -> list[BenchmarkItem]:
    """One for each record that has any text in those fields."""
    items = []
    for file in find_inputs(files):
        for record in read_records(file):
            if isinstance(document := to_document(record, None), Document):
                own_name = document.id != f"{record.url}:{record.number}"
                name = document.id if own_name else f"{PurePosixPath(record.url).name}:{record.number}"
                if (item := make_item(benchmark, name, document, question, answer)).question or item.answer:
                    items.append(item)
    if not items:
        raise MidtrainError(f"{', '.join(files)} holds no items.")
    return items


def question_and_answer(template: str) -> tuple[list[str], str | None]:
    """Of a scored text, the last field is taken for the answer, and those before it for the question."""
    *rest, last = fields_in(template)
    return (rest, f"{{{last}}}") if rest else ([last], None)


def protected_items(recipe: Recipe) -> Iterator[BenchmarkItem]:
    for number, protected in enumerate(recipe.data.decontaminate):
        with error_context(f"data.decontaminate.{number}"):
            yield from read_items(protected.name, protected.files, fields_in(protected.question), protected.answer)
    for name, capability in recipe.evals.items():
        for texts in (texts for texts in capability.texts if texts.files):
            with error_context(f"evals.{name}"):
                label = f"{name}/{PurePosixPath(find_inputs(texts.files)[0].url).name.split('.')[0]}"
                yield from read_items(label, texts.files, *question_and_answer(texts.template))
        if sampled := capability.pass_at_k:
            with error_context(f"evals.{name}.pass_at_k"):
                yield from read_items(f"{name}/pass_at_k", sampled.files, fields_in(sampled.prompt), sampled.reference)
