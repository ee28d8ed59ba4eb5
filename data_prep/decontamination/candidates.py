"""The texts of one item that a leak may hold: its question, its fields, its answer, and their other spellings.

Each is a `Candidate`. `statements` then decides, from the whole benchmark, what each of them counts for.
"""

import functools
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from data_prep.decontamination.formulas import count_operators, with_braces
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.stems import is_stem, names_nothing
from data_prep.decontamination.templates import DividedText, Templates
from data_prep.text import latex
from data_prep.text.escapes import decodings
from data_prep.text.normalize import unit_list

MIN_QUESTION_UNITS = 8
"""A question counts alone from this length."""
MIN_UNITS_WITH_ANSWER = 3
"""A question counts from this length if its answer follows."""
MIN_ANSWER_UNITS = 30
"""An answer, or a passage of a long text, counts alone from this length."""
MIN_ANSWER_LINE_UNITS = 5
"""After its question, one line of an answer is enough from this length. Of shorter lines it takes the first two."""
PASSAGE_CHARACTERS = 1500
PASSAGE_OVERLAP = 40
Role = Literal["question", "answer", "with_answer", "symbols", "formula", "support"]


@dataclass(frozen=True)
class Statement:
    """A text of an item that the matchers search for."""

    item: int
    """The item's index among the detector's."""
    text: str
    role: Role
    """What a match counts for:

    - `question`, `answer`: a leak;
    - `with_answer`: a leak if one of `answers` follows it;
    - `symbols`: a leak if its punctuation matches too, since only that tells it from other items' questions;
    - `formula`: a leak if its numbers and operators match too, since it has too few words;
    - `support`: nothing alone, but a partial match of this answer confirms a partial match of its question.
    """
    answers: tuple[str, ...] = ()
    """Of a question: the texts of which one must follow, if it cannot count alone."""
    is_garbled: bool = False
    """Whether its texts are mojibake that lost bytes. It is then only matched whole."""
    has_passages: bool = False
    """Whether it is so long that other statements hold its passages. It is then only matched whole too."""
    is_passage: bool = False


@dataclass(frozen=True)
class Candidate:
    """A statement as it would be if no other item had its text. Its role is `question` or `answer`."""

    statement: Statement
    min_units: int
    """The length that it needs to count alone."""
    is_stem: bool = False
    """Whether it is made of stock words, and so never counts alone."""
    has_own_symbols: bool = False
    """Whether all that is its own, outside the template, is punctuation and symbols."""
    is_formula: bool = False
    """Whether it has the length to count alone only with its operators, or had it until its LaTeX was decoded."""


def leading_units(text: str) -> int:
    """The number of units in a text's first 200 characters. It is a cheap way to hold any text to a small minimum."""
    return len(unit_list(text[:200]))


def is_long(text: str) -> bool:
    """Whether a text is also matched in passages, since it may leak in part."""
    return len(text) > 2 * PASSAGE_CHARACTERS


def passages(text: str, own: list[str]) -> Iterator[str]:
    """A text in slices that each have about PASSAGE_CHARACTERS of its `own` stretches, and any template between those.

    They overlap, so that every n-gram lies whole in one.
    """
    own_text = "".join(own)
    own_offsets = [0, *accumulate(map(len, own))]
    places: list[int] = []
    for index, stretch in enumerate(own):
        places.append(text.index(stretch, places[-1] + len(own[index - 1]) if places else 0))

    def place_of(own_offset: int) -> int:
        index = bisect_right(own_offsets, own_offset) - 1
        return places[index] + own_offset - own_offsets[index]

    def next_space(own_offset: int) -> int:
        return max(own_text.find(" ", own_offset, own_offset + 50), own_offset)

    start = 0
    while start < len(own_text):
        cut = next_space(start + PASSAGE_CHARACTERS)
        if not is_long(own_text) or len(unit_list(own_text[cut : cut + PASSAGE_CHARACTERS])) < MIN_ANSWER_UNITS:
            cut = min(len(own_text), start + 2 * PASSAGE_CHARACTERS)
        end = min(next_space(cut + PASSAGE_OVERLAP), len(own_text))
        yield text[place_of(start) : place_of(end - 1) + 1]
        start = cut


@functools.lru_cache(maxsize=16)
def spellings(text: str) -> tuple[str, ...]:
    """The text itself, and then the other ways to write it that normalizing a document would not undo."""
    # Documents are scanned without their escapes too, which also decodes those that the item itself has. But where
    # most of an item is tags, they are what it is about.
    versions = [decoded.text for decoded in decodings(with_braces(text))]
    versions = [version for version in versions if 2 * len(version) > len(text) or "<" not in text]
    # The capital of some letters is two letters: Straße is STRASSE.
    if not text.isascii() and len(capitals := text.upper()) != len(text):
        versions.append(capitals)
    return text, *versions


def own_stretches(question: DividedText) -> Iterator[tuple[str, int]]:
    """The stretches of a question outside its template, each with the length that it needs to count alone.

    One that seems to be what is asked needs a question's length, and any other an answer's.
    """
    longest = max(question.own, key=len, default="")
    has_long_prompt = leading_units(question.shared_prefix) >= MIN_QUESTION_UNITS
    last_is_asked = has_long_prompt and len(longest) < 2 * PASSAGE_CHARACTERS
    for count, text in enumerate(question.own, 1):
        is_asked = text is longest or text.endswith(("?", "？")) or (last_is_asked and count == len(question.own))
        yield text, MIN_QUESTION_UNITS if is_asked else MIN_ANSWER_UNITS


def question_candidates(item_index: int, item: BenchmarkItem, question: DividedText) -> Iterator[Candidate]:
    """The whole question, each of its fields and variants, and its stretches outside the template."""
    item_answers = (item.answer, *item.other_answers)
    own_text = "\n".join(question.own)

    def candidate(
        text: str, answers: tuple[str, ...], passage: str = "", min_units: int = MIN_QUESTION_UNITS
    ) -> Candidate:
        has_passages = is_long(own_text) and is_long(text) and text not in item.variants
        statement = Statement(item_index, text, "question", answers, has_passages=has_passages)
        return Candidate(statement, min_units, is_stem(text, passage))

    has_own_symbols = len(own_text) > 1 and not re.search(r"\w", own_text)
    yield replace(candidate(item.question, item_answers), has_own_symbols=has_own_symbols)

    for index, part in enumerate(item.parts):
        field = candidate(part, item_answers, passage="\n".join(item.parts[:index]))
        if later_parts := item.parts[index + 1 :]:
            # What follows this field is the later ones, which may be its choices, and only then the answer.
            answers = ("\n".join([*later_parts, item.answer]),) if field.is_stem or index == 0 else ()
            field = replace(field, statement=replace(field.statement, answers=answers))
        yield field

    for variant in item.variants:
        yield candidate(variant, item_answers, passage="\n".join(item.parts[:-1]))

    if question.shared:
        stripped_parts = [part.strip() for part in item.parts]
        for index, (text, min_units) in enumerate(own_stretches(question)):
            if text not in stripped_parts:
                is_last = index == len(question.own) - 1
                passage = "\n".join(question.own[:index])[-PASSAGE_CHARACTERS:]
                yield candidate(text, item_answers if is_last else (), passage, min_units)
        if len(question.own) > 1:
            yield candidate(own_text, ())


def answer_candidates(item_index: int, item: BenchmarkItem, own_question: str) -> Iterator[Candidate]:
    """The whole answer, and what stands in for a missing question. `own_question` is that without its template."""
    whole_answer = Statement(item_index, item.answer, "answer", has_passages=is_long(item.answer))
    if leading_units(own_question) >= MIN_UNITS_WITH_ANSWER:
        yield Candidate(whole_answer, MIN_ANSWER_UNITS)
    else:
        # With next to no question, the answer is the item, and needs only a question's length.
        yield Candidate(whole_answer, MIN_QUESTION_UNITS, is_stem=names_nothing(item.answer))
        if own_question and len(item.answer) < PASSAGE_CHARACTERS:
            yield Candidate(Statement(item_index, f"{item.question}\n{item.answer}", "answer"), MIN_QUESTION_UNITS)
        if item.has_choices:
            # Letters may stand between the choices, so the first stands in for a question that the rest follow.
            first_choice, _, other_choices = item.answer.partition("\n")
            yield Candidate(Statement(item_index, first_choice, "question", (other_choices,)), MIN_ANSWER_UNITS)


def passage_candidates(item_index: int, role: Role, text: str, divided: DividedText) -> Iterator[Candidate]:
    for passage in passages(text, divided.own):
        yield Candidate(Statement(item_index, passage, role, is_passage=True), MIN_ANSWER_UNITS)


def is_short_formula(candidate: Candidate, spelling: str) -> bool:
    """Whether a question is too short in this spelling, but not if its operators or LaTeX commands count as words."""
    written = candidate.statement
    if written.role != "question" or len(spelling) > PASSAGE_CHARACTERS:
        return False
    if leading_units(spelling) >= candidate.min_units:
        return False
    versions = (spelling, written.text) if latex.COMMAND.search(written.text) else (spelling,)
    return any(leading_units(text) + count_operators(text) >= candidate.min_units for text in versions)


def item_candidates(
    item_index: int, item: BenchmarkItem, templates: Templates, question: DividedText
) -> Iterator[Candidate]:
    """All candidates of an item, in each of their spellings. `question` is `templates.divide(item.question)`."""
    candidates = list(question_candidates(item_index, item, question))
    own_question = "\n".join(question.own)
    if item.answer:
        candidates += answer_candidates(item_index, item, own_question)
    if is_long(own_question):
        candidates += passage_candidates(item_index, "question", item.question, question)
    if is_long(item.answer):
        candidates += passage_candidates(item_index, "answer", item.answer, templates.divide(item.answer))
    for candidate in candidates:
        statement = candidate.statement
        answers = tuple(spelling for answer in statement.answers for spelling in spellings(answer))
        for text in spellings(statement.text):
            respelled = candidate
            if text != statement.text or answers != statement.answers:
                respelled = replace(candidate, statement=replace(statement, text=text, answers=answers))
            yield respelled
            if is_short_formula(candidate, text):
                yield replace(respelled, is_formula=True)
