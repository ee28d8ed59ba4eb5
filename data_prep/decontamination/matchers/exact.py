"""The matcher for statements that stand whole in a text, whatever was done to their case, spacing and punctuation."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.candidates import MIN_ANSWER_LINE_UNITS, Statement
from data_prep.decontamination.formulas import goes_on, has_its_formula
from data_prep.decontamination.items import Hit
from data_prep.decontamination.lost_bytes import has_its_bytes
from data_prep.decontamination.matchers.anchors import Anchors
from data_prep.decontamination.matchers.scanned_texts import ScannedTexts
from data_prep.decontamination.stems import names_nothing
from data_prep.decontamination.storage import Records
from data_prep.text.characters import fold_case, without_invisibles
from data_prep.text.normalize import find_units, unit_list

ANSWER_WITHIN_CHARACTERS = 400
"""How soon after a question its answer must come."""
MAX_ANSWER_LINES = 12
MAX_GARBLED_COMPARED = 300
"""A longer garbled statement has so many letters that they tell it from any other text."""
STATEMENT_ANCHORS = "anchors"
"""The prefix of the files of the `Anchors` whose phrases are the statements."""


class ExactMatcher:
    """Finds statements of which a text has all letters, in a row."""

    def __init__(self, folder: Path, statements: Records[Statement]) -> None:
        self._statement = functools.lru_cache(maxsize=1024)(statements.__getitem__)
        self._anchors = Anchors(folder / STATEMENT_ANCHORS)

    def find(self, texts: ScannedTexts) -> Iterator[Hit]:
        symbols_in = functools.cache(lambda index: bare(texts.text(index)))
        for occurrences in self._anchors.find(texts):
            for number, text_index, start, end in np.column_stack(occurrences).tolist():
                statement = self._statement(number)
                # Any table has the digits of such a question, and finding a span costs a pass over the text.
                if is_bare_calculation(statement) and symbols_of(statement.text) not in symbols_in(text_index):
                    continue
                span = texts.span(text_index, start, end)
                if method := method_of_match(statement, texts.text(text_index), span):
                    yield Hit(text_index, statement.item, method, span)


def as_stored(statement: Statement) -> tuple[int, str, str, tuple[str, ...], bool]:
    """The first fields of a statement, without the texts that `method_of_match` does not need."""
    text = statement.text
    if len(text) > MAX_GARBLED_COMPARED if statement.is_garbled else statement.role in ("answer", "support"):
        text = ""
    answers = statement.answers if statement.role == "with_answer" else ()
    return statement.item, text, statement.role, answers, statement.is_garbled


def method_of_match(statement: Statement, text: str, span: tuple[int, int]) -> str | None:
    """The method to report for a statement whose letters stand at `span`, or None if its role asks for more."""
    if statement.is_garbled and not has_its_bytes(statement.text, text[max(span[0] - 8, 0) : span[1] + 8]):
        return None
    if statement.role == "answer":
        return "answer"
    if statement.role == "question":
        return "exact" if not statement.is_garbled and statement.text.strip() in text else "canonical"
    if statement.role == "symbols":
        return "canonical" if has_its_symbols(statement.text, text, span) else None
    if statement.role == "formula":
        is_same = has_its_symbols(statement.text, text, span) or has_its_formula(statement.text, text, span)
        return "canonical" if is_same and not goes_on(statement.text, text[span[1] : span[1] + 20]) else None
    # The role is `with_answer`.
    if is_bare_calculation(statement) and not has_its_symbols(statement.text, text, span):
        return None
    stands_in = has_its_bytes if statement.is_garbled else find_units
    is_answered = any(answer_follows(answer, text, span[1], stands_in) for answer in statement.answers)
    return "question_and_answer" if is_answered else None


def is_bare_calculation(statement: Statement) -> bool:
    """Whether it is a short question of digits alone. Those stand in any calculation, so its operators must match."""
    return statement.role == "with_answer" and not statement.is_garbled and not re.search(r"[^\W\d_]", statement.text)


def bare(text: str) -> str:
    """The text without case, spacing, invisible characters and the backslashes with which Markdown escapes symbols."""
    return "".join(without_invisibles(fold_case(text)).replace("\\", "").split())


def symbols_of(question: str) -> str:
    return bare(question).rstrip("=?.")


def has_its_symbols(question: str, text: str, span: tuple[int, int]) -> bool:
    """Whether the question stands around `span` of the text, with nothing changed that `bare` leaves."""
    start, end = span
    around = text[max(start - 2 * len(question), 0) : end + 2 * len(question)]
    return symbols_of(question) in bare(around)


class AnswerLine(NamedTuple):
    """The first 100 characters of a line of an answer."""

    text: str
    letters: str
    is_distinctive: bool


@functools.lru_cache(maxsize=1024)
def lines_of(answer: str) -> tuple[list[AnswerLine], int]:
    """The lines that are looked for, and within how many characters of the question."""
    lines = [line for line in answer.strip().splitlines()[:MAX_ANSWER_LINES] if re.search(r"\w", line)]
    heads = []
    for line in lines:
        head = line if len(line) <= 100 else line[:100].rsplit(" ", 1)[0]
        units = unit_list(head)
        heads.append(AnswerLine(head, "".join(units), len(units) >= MIN_ANSWER_LINE_UNITS and not names_nothing(head)))
    return heads, ANSWER_WITHIN_CHARACTERS + sum(map(len, lines[:-1]))


def answer_follows(answer: str, text: str, question_end: int, stands_in: Callable[[str, str], object]) -> bool:
    """Whether one distinctive line of the answer, or its first two lines, stand soon after `question_end` in the text.

    Lines are matched one by one, since choices may be lettered and in another order.
    """
    lines, within = lines_of(answer)
    following = text[question_end : question_end + within]
    following_letters = "".join(unit_list(following))
    enough = [*([line] for line in lines if line.is_distinctive), lines[:2]] if lines else []
    # The test of letters is only a cheap filter before `stands_in`.
    return any(
        all(line.letters in following_letters for line in needed)
        and all(stands_in(line.text, following) for line in needed)
        for needed in enough
    )
