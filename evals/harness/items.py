"""Extracting an lm-eval task's items for decontamination, in the form that training text would hold them.

That is without lm-eval's prompt template, and also as their dataset publishes them. As in lm-eval, a `doc` is one row
of a task's dataset after the task's `process_docs`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from data_prep.text.normalize import unit_list
from evals.harness.records import ItemDetails
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

MIN_QUESTION_CHARACTERS = 15
SOLUTION_FIELDS = ("canonical_solution", "code", "solution")
CHOICE_LETTER = r"(?m)^\W?[A-P][.):] ?"
"""The start of a lettered choice, such as "A. " or "(B) "."""
MIN_SHARE_IN_PROMPT = 0.6
"""A field counts as a source of the prompt if the prompt has at least this share of the field's words."""
INDEXED_CHARACTERS = 400
"""A published row is recognized by this many characters from the start of each of its texts."""
MAX_ROWS_PER_PAIR = 50
"""A pair of words that more rows have does not help to recognize a row."""


@dataclass(frozen=True)
class TaskItem:
    """One item's texts. The fields are those of the `BenchmarkItem` that it becomes."""

    parts: list[str]
    answer: str
    variants: list[str]
    other_answers: list[str] = field(default_factory=list)
    has_choices: bool = False

    @property
    def details(self) -> ItemDetails:
        """The optional fields that are not empty."""
        details: ItemDetails = {}
        if self.variants:
            details["variants"] = self.variants
        if self.other_answers:
            details["other_answers"] = self.other_answers
        if self.has_choices:
            details["has_choices"] = True
        return details


def children(value: Any) -> Iterable[Any]:
    """Returns the values of a dict, the items of a list, and nothing for any other JSON value."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def texts_in(value: Any) -> Iterator[str]:
    """Yields every string in a JSON value, at any depth."""
    if isinstance(value, str):
        yield value
    for child in children(value):
        yield from texts_in(child)


def keyed_texts(value: Any) -> Iterator[str]:
    """Yields the stripped strings that are values of a dict, at any depth. Those in a list are choices or answers."""
    for child in children(value):
        if not isinstance(child, str):
            yield from keyed_texts(child)
        elif isinstance(value, dict):
            yield child.strip()


def choices_of(leaf: Any, doc: Json) -> list[str]:
    return leaf.doc_to_choice(doc) if leaf.config.doc_to_choice is not None else []


def right_answers(leaf: Any, doc: Json, choices: list[str]) -> list[str]:
    """Returns an item's right answers as text. A label that names no choice is refused: lm-eval would only log it."""
    target = leaf.doc_to_target(doc)
    if not choices:
        return [str(target)] if isinstance(target, int | float) else list(texts_in(target))
    answers = []
    for label in target if isinstance(target, list) else [target]:
        if label in range(len(choices)):
            answers.append(choices[int(label)])
        elif label in choices or leaf.config.process_results:
            answers.append(str(label))
        else:
            raise MidtrainError(f"an item's answer is {label!r}, which is none of its {len(choices)} choices.")
    return answers


def outermost(texts: list[str]) -> list[str]:
    """Returns the distinct texts that are long enough to be a question, and are not contained in another."""
    long_texts = [text for text in dict.fromkeys(texts) if len(text) >= MIN_QUESTION_CHARACTERS]
    return [text for text in long_texts if not any(text in other and text != other for other in long_texts)]


def fields_in_prompt(doc: Json, prompt: str) -> tuple[list[str], list[str]]:
    """Returns the doc's texts that the prompt quotes, in its order: the question's parts, and the lettered choices."""
    offsets = {text.strip(): prompt.find(text.strip()) for text in texts_in(doc) if text.strip()}
    quoted = sorted((text for text, offset in offsets.items() if offset >= 0), key=offsets.__getitem__)
    lettered = [text for text in quoted if re.search(CHOICE_LETTER + re.escape(text[:40]), prompt)]
    top_level_texts = {value.strip() for value in doc.values() if isinstance(value, str)}
    return outermost([text for text in quoted if text in top_level_texts and text not in lettered]), lettered


def share_in(words: list[str], vocabulary: set[str]) -> float:
    return sum(word in vocabulary for word in words) / max(len(words), 1)


def source_fields(rows: list[Json], question: str, choices: list[str]) -> list[str]:
    """Returns the rows' texts that the question was made from, however the task edited them."""
    question_words = set(unit_list(question))
    words_by_choice = [set(unit_list(choice)) for choice in choices]

    def is_source(text: str) -> bool:
        words = unit_list(text)
        share = share_in(words, question_words)
        is_choice = any(
            share_in(words, choice_words) >= share and 2 * len(set(words)) >= len(choice_words)
            for choice_words in words_by_choice
        )
        return share >= MIN_SHARE_IN_PROMPT and len(text) >= MIN_QUESTION_CHARACTERS and not is_choice

    sources = []
    for row in rows:
        texts = list(filter(is_source, keyed_texts(row)))
        # A small piece of another field is an answer or a quotation. A large one is that field without a label.
        sources += [text for text in texts if not any(text in other and 2 * len(text) < len(other) for other in texts)]
    return list(dict.fromkeys(sources))


def word_pair_hashes(row: Json) -> set[int]:
    return {hash(pair) for text in texts_in(row) for pair in pairwise(unit_list(text[:INDEXED_CHARACTERS]))}


class PublishedRows:
    """An index of the scored split before the task's `process_docs`, which may rewrite, drop and reorder its rows."""

    def __init__(self, leaf: Any) -> None:
        split = leaf.config.test_split or leaf.config.validation_split
        self.rows = list(leaf.dataset[split]) if leaf.config.process_docs and split else []
        self.rows_by_pair: dict[int, list[int]] = {}
        for index, row in enumerate(self.rows):
            for pair in word_pair_hashes(row):
                self.rows_by_pair.setdefault(pair, []).append(index)

    def source_of(self, doc: Json) -> Json | None:
        """Returns the row that a doc was made from: the one that has most of the doc's rare pairs of words."""
        if not self.rows:
            return None
        votes: Counter[int] = Counter()
        for pair in word_pair_hashes(doc):
            indices = self.rows_by_pair.get(pair, [])
            if 0 < len(indices) <= MAX_ROWS_PER_PAIR:
                votes.update(dict.fromkeys(indices, MAX_ROWS_PER_PAIR // len(indices)))
        return self.rows[min(votes, key=lambda index: (-votes[index], index))] if votes else None


def make_item(leaf: Any, doc: Json, published_row: Json | None) -> TaskItem:
    choices = choices_of(leaf, doc)
    rows = [doc, published_row] if published_row else [doc]
    if leaf.multiple_input:
        # As in WinoGrande: each choice is the start of a sentence with its blank filled in, and the target is the rest.
        start = choices[leaf.doc_to_text(doc)]
        rest = str(leaf.doc_to_target(doc))
        sentences = [f"{choice} {rest}" for choice in choices]
        return TaskItem([start], rest, [*source_fields(rows, f"{start} {rest}", []), *sentences])
    prompt = leaf.doc_to_text(doc)
    answers = right_answers(leaf, doc, choices)
    solutions = [doc[key] for key in SOLUTION_FIELDS if isinstance(doc.get(key), str) and doc[key].strip()]
    answer, *other_answers = dict.fromkeys([*solutions[:1], *answers] or [""])
    if not prompt.strip():
        # With no question, the answer is all that can be searched for.
        return TaskItem([answer], "", [*source_fields(rows, answer, []), *choices, *other_answers])
    parts, lettered = fields_in_prompt(doc, prompt)
    shows_choices = len(lettered) > 1
    all_choices = [*choices, *lettered] if shows_choices else choices
    variants = [text for text in source_fields(rows, prompt, all_choices) if text not in parts]
    if shows_choices:
        return TaskItem(parts or [prompt], "\n".join(lettered), variants, has_choices=True)
    if choices:
        # The prompt does not show the choices, but other texts that hold the item do.
        other_answers.append("\n".join(choices))
    return TaskItem(parts or [prompt], answer, variants, other_answers)


def list_items(leaf: Any) -> Iterator[TaskItem]:
    """Yields every item that a leaf task scores, in lm-eval's order."""
    published = PublishedRows(leaf)
    for doc in leaf.eval_docs:
        yield make_item(leaf, doc, published.source_of(doc))
