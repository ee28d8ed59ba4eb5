"""The matcher for statements that stand whole in a text, whatever was done to their case, spacing and punctuation.

Each statement has an *anchor*: a short run of its letters that starts at a unit. The run of that length at every unit
of a text is looked up among the anchors. Only where one matches is the hash of the whole statement compared.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.candidates import MIN_ANSWER_LINE_UNITS, Statement
from data_prep.decontamination.counting import count_holders
from data_prep.decontamination.formulas import goes_on, has_its_formula
from data_prep.decontamination.items import Hit
from data_prep.decontamination.lost_bytes import has_its_bytes
from data_prep.decontamination.matchers.hash_table import HashTable, write_table
from data_prep.decontamination.matchers.scanned_texts import ScannedTexts
from data_prep.decontamination.stems import names_nothing
from data_prep.decontamination.storage import HashPartitions, Records, rows_of
from data_prep.text.characters import fold_case
from data_prep.text.normalize import NormalizedText, find_units, unit_list

ANCHOR_LETTERS = (3, 8, 20)
"""The lengths of anchors. A statement's anchor has the longest of these that it can."""
ANSWER_WITHIN_CHARACTERS = 400
"""How soon after a question its answer must come."""
MAX_ANSWER_LINES = 12
MAX_GARBLED_COMPARED = 300
"""A longer garbled statement has so many letters that they tell it from any other text."""
RUN = np.dtype([("hash", "<u8"), ("statement", "<u4"), ("offset", "<u4")])
"""A run of a statement's letters that could be its anchor. `offset` of its letters come before the run."""
ANCHOR = np.dtype([("check", "<u2"), ("statement", "<u4"), ("offset", "<u4"), ("letters", "<u4"), ("hash", "<u8")])
"""A row of a table of anchors. `letters` and `hash` are of the whole statement."""


class ExactIndexer:
    """Gives each statement an anchor: of its runs, the first that is rarest among those of all statements."""

    def __init__(self, folder: Path, scratch: Path, expected_units: int) -> None:
        self._folder = folder
        self._runs = HashPartitions(scratch / "runs", RUN, expected_units)
        self._anchors = [np.empty(0, ANCHOR)]
        self._anchor_letters = [np.empty(0, np.uint8)]

    def add(self, statements: Sequence[Statement], numbers: np.ndarray, normalized: NormalizedText) -> None:
        """Adds the next statements, with their `numbers` [statements] and their normalized texts."""
        first_letters = normalized.text_letter_offsets[:-1]
        lengths = np.diff(normalized.text_letter_offsets)
        # In mojibake, the punctuation before a statement ends in a letter, so its first unit may not start one.
        first_unit_letters = np.append(np.diff(normalized.starts), 0)[normalized.text_unit_offsets[:-1]]
        is_garbled = np.array([statement.is_garbled for statement in statements], bool)
        skipped = np.where(is_garbled & (lengths - first_unit_letters >= ANCHOR_LETTERS[0]), first_unit_letters, 0)
        letters = np.array([0, *ANCHOR_LETTERS])[np.searchsorted(ANCHOR_LETTERS, lengths - skipped, side="right")]
        letters[np.array([statement.role == "support" for statement in statements], bool)] = 0
        self._anchors.append(rows_of(ANCHOR, statement=numbers, letters=lengths, hash=normalized.text_hashes()))
        self._anchor_letters.append(letters.astype(np.uint8))

        owners = normalized.owner  # [units]
        offsets = normalized.starts[:-1] - first_letters[owners]
        fits = (letters[owners] > 0) & (offsets >= skipped[owners]) & (offsets + letters[owners] <= lengths[owners])
        owners = owners[fits]  # [runs]
        starts = normalized.starts[:-1][fits]
        hashes = normalized.hashes(starts, starts + letters[owners])
        self._runs.add(hash=hashes, statement=numbers[owners], offset=offsets[fits])

    def finish(self) -> None:
        anchors = np.concatenate(self._anchors)
        anchor_letters = np.concatenate(self._anchor_letters)
        # A run's rank has its count in the high half, and its offset in the low one.
        best_ranks = np.full(len(anchors), np.iinfo(np.uint64).max, np.uint64)
        best_hashes = np.zeros(len(anchors), np.uint64)
        for runs in self._runs:
            counts = count_holders(runs["hash"], np.arange(len(runs)))
            ranks = counts.astype(np.uint64) << np.uint64(32) | runs["offset"]
            np.minimum.at(best_ranks, runs["statement"], ranks)
            best_runs = runs[ranks == best_ranks[runs["statement"]]]
            best_hashes[best_runs["statement"]] = best_runs["hash"]
        anchors["offset"] = best_ranks.astype(np.uint32)
        for letters in ANCHOR_LETTERS:
            chosen = np.flatnonzero(anchor_letters == letters)
            write_table(self._folder / f"anchors-{letters}", [(best_hashes[chosen], anchors[chosen])], 0, len(chosen))


class ExactMatcher:
    """Finds statements of which a text has all letters, in a row."""

    def __init__(self, folder: Path, statements: Records[Statement]) -> None:
        self._statement = functools.lru_cache(maxsize=1024)(statements.__getitem__)
        tables = {letters: HashTable(folder / f"anchors-{letters}", ANCHOR) for letters in ANCHOR_LETTERS}
        self._tables = {letters: table for letters, table in tables.items() if len(table.rows)}

    def find(self, texts: ScannedTexts) -> Iterator[Hit]:
        normalized = texts.normalized
        text_letter_offsets = normalized.text_letter_offsets
        may_have_symbols = functools.cache(lambda question, index: may_have_its_symbols(question, texts.text(index)))
        for letters, table in self._tables.items():
            last_start = text_letter_offsets[-1] - letters
            unit_starts = normalized.starts[: np.searchsorted(normalized.starts, last_start, side="right")]
            units, rows = table.find(normalized.hashes(unit_starts, unit_starts + letters))

            if not len(units):
                continue

            # [matches of an anchor]: the letters that its statement would have to cover, and in which text.
            text_indices = normalized.text_of_unit(units)
            anchors = table.rows.take(rows)
            starts = unit_starts[units] - anchors["offset"]
            ends = starts + anchors["letters"]
            in_text = np.flatnonzero(
                (starts >= text_letter_offsets[text_indices]) & (ends <= text_letter_offsets[text_indices + 1])
            )
            is_whole = normalized.hashes(starts[in_text], ends[in_text]) == anchors["hash"][in_text]

            for match in in_text[is_whole].tolist():
                text_index = int(text_indices[match])
                statement = self._statement(int(anchors["statement"][match]))
                # Any table has the digits of such a question, and finding a span costs a pass over the text.
                if is_bare_calculation(statement) and not may_have_symbols(statement.text, text_index):
                    continue
                span = texts.span(text_index, starts[match], ends[match])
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


def symbols_of(question: str) -> str:
    return "".join(fold_case(question).split()).rstrip("=?.")


def may_have_its_symbols(question: str, text: str) -> bool:
    """Whether `has_its_symbols` may hold anywhere in the text, for a question without letters."""
    return bool(re.search(r"\s*+".join(map(re.escape, symbols_of(question))), text))


def has_its_symbols(question: str, text: str, span: tuple[int, int]) -> bool:
    """Whether the question stands around `span` of the text, with nothing changed but case and spacing."""
    start, end = span
    around = text[max(start - 2 * len(question), 0) : end + 2 * len(question)]
    return symbols_of(question) in "".join(fold_case(around).split())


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
