"""The texts of one item that a leak may hold: its question, its fields, its answer, and their other spellings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.stems import is_stem, names_nothing
from data_prep.decontamination.templates import Divided, Templates
from data_prep.text.escapes import decodings
from data_prep.text.normalize import unit_list

FEWEST_UNITS = 8
FEWEST_WITH_ANSWER = 3
TELLING_UNITS = 5
"""After its question, one line of an answer is enough from this length. Of shorter ones it takes the first two."""
ANSWER_UNITS = 30
"""An answer, or a passage of a long text, counts alone from this length."""
PASSAGE_CHARACTERS = 1500
Role = Literal["question", "answer", "with_answer", "symbols", "support"]


@dataclass(frozen=True)
class Statement:
    """A run of text that is matched as a whole."""

    item: int
    text: str
    role: Role
    """`with_answer` is a question that tells only if its answer follows. `symbols` is one that differs from other
    items' in its symbols alone. `support` only backs a partial match."""
    answers: tuple[str, ...] = ()
    """Of a question: the texts of which one must follow, if it cannot count alone."""


@dataclass(frozen=True)
class Candidate:
    """A text of an item, before it is known how many other items have it too."""

    statement: Statement
    needs: int
    """The units that it needs to count alone."""
    is_stem: bool = False
    has_own_symbols: bool = False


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


def spellings(text: str) -> list[str]:
    """Texts are scanned without their escapes too, which also decodes those that the item itself has."""
    # Where most of it is tags, they are what it is about.
    return [text, *(one.text for one in decodings(text) if 2 * len(one.text) > len(text) or "<" not in text)]


def own_questions(divided: Divided) -> Iterator[tuple[str, int]]:
    """What stands between the stretches of a template, each with the units that it needs to count alone."""
    longest = max(divided.own, key=len, default="")
    ends_a_prompt = len(unit_list(divided.opening[:200])) >= FEWEST_UNITS and len(longest) < 2 * PASSAGE_CHARACTERS
    for number, text in enumerate(divided.own, 1):
        is_asked = text is longest or text.endswith(("?", "？")) or (ends_a_prompt and number == len(divided.own))
        yield text, FEWEST_UNITS if is_asked else ANSWER_UNITS


def question_candidates(number: int, item: BenchmarkItem, divided: Divided) -> Iterator[Candidate]:
    answers = (item.answer, *item.other_answers)

    def asking(text: str, answers: tuple[str, ...], passage: str = "", needs: int = FEWEST_UNITS) -> Candidate:
        return Candidate(Statement(number, text, "question", answers), needs, is_stem(text, passage))

    own, fields = "\n".join(divided.own), [part.strip() for part in item.parts]
    yield replace(asking(item.question, answers), has_own_symbols=len(own) > 1 and not re.search(r"\w", own))
    for place, part in enumerate(item.parts):
        # Choices may be fields of their own, after the question.
        rest = item.parts[place + 1 :]
        candidate = asking(part, answers, "\n".join(item.parts[:place]))
        if rest:
            following = ("\n".join([*rest, item.answer]),) if candidate.is_stem or not place else ()
            candidate = replace(candidate, statement=Statement(number, part, "question", following))
        yield candidate
    for variant in item.variants:
        yield asking(variant, answers, "\n".join(item.parts[:-1]))
    if divided.shared:
        for place, (text, needs) in enumerate(own_questions(divided)):
            if text not in fields:
                before = "\n".join(divided.own[:place])[-PASSAGE_CHARACTERS:]
                yield asking(text, answers if place == len(divided.own) - 1 else (), before, needs)
        if len(divided.own) > 1:
            yield asking(own, ())
    yield from (Candidate(Statement(number, part, "question"), ANSWER_UNITS) for part in passages(own))


def answer_candidates(number: int, item: BenchmarkItem, templates: Templates, own_question: str) -> Iterator[Candidate]:
    if len(unit_list(own_question[:200])) >= FEWEST_WITH_ANSWER:
        yield Candidate(Statement(number, item.answer, "answer"), ANSWER_UNITS)
    else:
        # With next to no question, the answer is the item. If it is a list of choices, letters may stand between them.
        yield Candidate(Statement(number, item.answer, "answer"), FEWEST_UNITS, names_nothing(item.answer))
        if own_question and len(item.answer) < PASSAGE_CHARACTERS:
            yield Candidate(Statement(number, f"{item.question}\n{item.answer}", "answer"), FEWEST_UNITS)
        if item.has_choices:
            first, _, rest = item.answer.partition("\n")
            yield Candidate(Statement(number, first, "question", (rest,)), ANSWER_UNITS)
    if len(item.answer) > 2 * PASSAGE_CHARACTERS:
        own = "\n".join(templates.divide(item.answer).own)
        yield from (Candidate(Statement(number, part, "answer"), ANSWER_UNITS) for part in passages(own) or [own])


def candidates(number: int, item: BenchmarkItem, templates: Templates, divided: Divided) -> Iterator[Candidate]:
    found = list(question_candidates(number, item, divided))
    found += answer_candidates(number, item, templates, "\n".join(divided.own)) if item.answer else ()
    for candidate in found:
        statement = candidate.statement
        answers = tuple(spelling for answer in statement.answers for spelling in spellings(answer))
        for text in spellings(statement.text):
            is_plain = text is statement.text and answers == statement.answers
            yield (
                candidate if is_plain else replace(candidate, statement=replace(statement, text=text, answers=answers))
            )
