"""A task's items as other texts would hold them: without lm-eval's wording, and as their dataset publishes them."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from data_prep.text.normalize import unit_list
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

SHORTEST_FIELD = 15
SOLUTION_FIELDS = ("canonical_solution", "code", "solution")
LETTER = r"(?m)^\W?[A-P][.):] ?"
LEAST_SHOWN = 0.6
"""The share of a field's words that a prompt must have, for the field to be what the prompt was made from."""
OPENING_CHARACTERS = 400
MOST_ROWS = 50
"""A pair of words that more rows have does not help to find a row."""


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from texts_in(inner)


def named_texts(value: Any) -> Iterator[str]:
    """The texts that have a key, at any depth. Those in a plain list are choices or answers."""
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(inner, str):
            yield from [inner.strip()] if isinstance(value, dict) else ()
        else:
            yield from named_texts(inner)


def choices_of(leaf: Any, doc: Json) -> list[str]:
    return leaf.doc_to_choice(doc) if leaf.config.doc_to_choice is not None else []


def right_answers(leaf: Any, doc: Json, choices: list[str]) -> list[str]:
    """lm-eval only logs a label that names no choice, and scores the item as wrong."""
    target = leaf.doc_to_target(doc)
    labels = target if isinstance(target, list) else [target]
    if not choices:
        return [str(target)] if isinstance(target, int | float) else list(texts_in(target))
    for label in labels:
        if not (label in range(len(choices)) or label in choices or leaf.config.process_results):
            raise MidtrainError(f"an item's answer is {label!r}, which is none of its {len(choices)} choices.")
    return [choices[int(label)] if label in range(len(choices)) else str(label) for label in labels]


def outermost(texts: list[str]) -> list[str]:
    """Those that are long enough to be a question, and no piece of another."""
    long = [text for text in dict.fromkeys(texts) if len(text) >= SHORTEST_FIELD]
    return [text for text in long if not any(text in other != text for other in long)]


def shown_fields(doc: Json, prompt: str) -> tuple[list[str], list[str]]:
    """The fields that stand in the prompt as they are, in its order: those of the question, and lettered choices."""
    places = {text.strip(): prompt.find(text.strip()) for text in texts_in(doc) if text.strip()}
    shown = sorted((text for text, place in places.items() if place >= 0), key=places.__getitem__)
    lettered = [text for text in shown if re.search(LETTER + re.escape(text[:40]), prompt)]
    fields = {value.strip() for value in doc.values() if isinstance(value, str)}
    return outermost([text for text in shown if text in fields and text not in lettered]), lettered


def share_in(units: list[str], others: set[str]) -> float:
    return sum(unit in others for unit in units) / max(len(units), 1)


def source_fields(rows: list[Json], question: str, choices: list[str]) -> list[str]:
    """The fields that the question was made from, however the task edited them."""
    in_question, in_choices = set(unit_list(question)), [set(unit_list(choice)) for choice in choices]

    def is_source(text: str) -> bool:
        share = share_in(units := unit_list(text), in_question)
        is_choice = any(share_in(units, one) >= share and 2 * len(set(units)) >= len(one) for one in in_choices)
        return share >= LEAST_SHOWN and len(text) >= SHORTEST_FIELD and not is_choice

    found = []
    for row in rows:
        texts = list(filter(is_source, named_texts(row)))
        # A small piece of another field is an answer or a quotation. A large one is that field without a label.
        found += [text for text in texts if not any(text in other and 2 * len(text) < len(other) for other in texts)]
    return list(dict.fromkeys(found))


def word_pairs(row: Json) -> set[int]:
    return {hash(pair) for text in texts_in(row) for pair in pairwise(unit_list(text[:OPENING_CHARACTERS]))}


class PublishedRows:
    """The scored split before the task's `process_docs`, which may rewrite, drop, repeat and reorder its rows."""

    def __init__(self, leaf: Any) -> None:
        split = leaf.config.test_split or leaf.config.validation_split
        self.rows = list(leaf.dataset[split]) if leaf.config.process_docs and split else []
        self.holders: dict[int, list[int]] = {}
        for number, row in enumerate(self.rows):
            for pair in word_pairs(row):
                self.holders.setdefault(pair, []).append(number)

    def source_of(self, doc: Json) -> list[Json]:
        """The row that has most of the item's rare pairs of words, if any has one."""
        votes: Counter[int] = Counter()
        for pair in word_pairs(doc) if self.rows else ():
            if 0 < len(holders := self.holders.get(pair, [])) <= MOST_ROWS:
                votes.update(dict.fromkeys(holders, MOST_ROWS // len(holders)))
        return [self.rows[min(votes, key=lambda number: (-votes[number], number))]] if votes else []


def question_and_answer(leaf: Any, doc: Json, published: list[Json]) -> tuple[list[str], str, Json]:
    """The parts of its question, its answer, and the further fields of its `Item`."""
    choices, rows = choices_of(leaf, doc), [doc, *published]
    if leaf.multiple_input:
        # Each choice is the start of a sentence, with its blank filled in, and the target is the rest.
        start, rest = choices[leaf.doc_to_text(doc)], str(leaf.doc_to_target(doc))
        sentences = [f"{choice} {rest}" for choice in choices]
        return [start], rest, {"variants": [*source_fields(rows, f"{start} {rest}", []), *sentences]}
    prompt, answers = leaf.doc_to_text(doc), right_answers(leaf, doc, choices)
    solutions = [doc[key] for key in SOLUTION_FIELDS if isinstance(doc.get(key), str) and doc[key].strip()]
    answer, *other_answers = dict.fromkeys([*solutions[:1], *answers] or [""])
    if not prompt.strip():
        return [answer], "", {"variants": [*source_fields(rows, answer, []), *choices, *other_answers]}
    parts, lettered = shown_fields(doc, prompt)
    options = [*choices, *lettered] if len(lettered) > 1 else choices
    variants = [text for text in source_fields(rows, prompt, options) if text not in parts]
    if len(lettered) > 1:
        return parts or [prompt], "\n".join(lettered), {"variants": variants, "has_choices": True}
    # Where the prompt does not show the choices, other texts still do.
    other_answers += ["\n".join(choices)] if choices else []
    return parts or [prompt], answer, {"variants": variants, "other_answers": other_answers}


def list_items(name: str, leaf: Any) -> Iterator[tuple[list, Json]]:
    """Each as its name, parts and answer, and then those of its further fields that it has."""
    published = PublishedRows(leaf)
    for number, doc in enumerate(leaf.eval_docs):
        parts, answer, details = question_and_answer(leaf, doc, published.source_of(doc))
        yield [f"{name}:{number}", parts, answer], {key: value for key, value in details.items() if value}
