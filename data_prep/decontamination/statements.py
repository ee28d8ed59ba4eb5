"""From items to statements: runs of text that are matched as a whole."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from data_prep.decontamination.items import Item
from data_prep.units import Units

FEWEST_UNITS = 8
FEWEST_DISTINCT = 4
ANSWER_UNITS = 30
"""An answer, or a passage of a long text, counts alone from this length."""
PASSAGE_CHARACTERS = 1500
Role = Literal["question", "answer", "with_answer", "support"]


@dataclass(frozen=True)
class Statement:
    item: int
    text: str
    role: Role
    """`with_answer` is a question that tells only if its answer follows. `support` only backs a partial match."""


def passages(text: str) -> list[str]:
    """A long text leaks a part at a time, so its parts count too."""
    found, start = [], 0
    while len(text) > 2 * PASSAGE_CHARACTERS and start < len(text):
        end = max(
            text.find(" ", start + PASSAGE_CHARACTERS, start + PASSAGE_CHARACTERS + 50), start + PASSAGE_CHARACTERS
        )
        found.append(text[start:end])
        start = end
    return found


def candidates(number: int, item: Item) -> Iterator[tuple[Statement, int]]:
    """Each with the units that it needs to count alone."""
    yield Statement(number, item.question, "question"), FEWEST_UNITS
    yield from ((Statement(number, part, "question"), FEWEST_UNITS) for part in item.parts)
    yield from ((Statement(number, part, "question"), ANSWER_UNITS) for part in passages(item.question))
    if item.answer:
        yield from ((Statement(number, part, "answer"), ANSWER_UNITS) for part in (item.answer, *passages(item.answer)))


def make_statements(items: Sequence[Item]) -> list[Statement]:
    found = [pair for number, item in enumerate(items) for pair in candidates(number, item)]
    units = Units([statement.text for statement, _ in found])
    sizes, wholes = (
        np.diff(units.text_units).tolist(),
        units.hashes(units.text_letters[:-1], units.text_letters[1:]).tolist(),
    )
    words = np.split(units.grams(1)[1], units.text_units[1:-1])
    totals = Counter(item.benchmark for item in items)
    # Items that differ and share a text: copies of one item do not make it boilerplate.
    sharing = {
        (items[one.item].benchmark, whole, items[one.item].question, items[one.item].answer)
        for (one, _), whole in zip(found, wholes, strict=True)
    }
    shared = Counter((benchmark, whole) for benchmark, whole, _, _ in sharing)
    statements = []
    for (statement, needed), size, whole, own in zip(found, sizes, wholes, words, strict=True):
        item = items[statement.item]
        count = shared[item.benchmark, whole]
        boilerplate = count >= 3 and (
            size < 20 or (count >= totals[item.benchmark] / 20 and statement.text != item.question)
        )
        if size >= needed and len(set(own.tolist())) >= FEWEST_DISTINCT and not boilerplate:
            statements.append(statement)
        elif (
            statement.text in (item.question, *item.parts[-1:])
            and size >= 3
            and len(re.sub(r"\W", "", item.answer)) > 1
        ):
            statements.append(Statement(statement.item, statement.text, "with_answer"))
        elif statement.text == item.answer and size >= FEWEST_UNITS:
            statements.append(Statement(statement.item, statement.text, "support"))
    return statements
