"""The matcher for short statements with a typo or an error of OCR, which leaves them too few whole n-grams.

A statement is cut into one *piece* more than it may have typos, so one of them is whole in the text. From there a
compiled walk compares the other letters, and the few texts that pass it are compared word by word.

A slip that makes another word ("alkane", "alkene") may make a sibling question, so the answer must follow it.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.candidates import MIN_UNITS_WITH_ANSWER, Statement, leading_units
from data_prep.decontamination.edits import (
    changed_words,
    is_one_slip,
    keeps_numbers_and_operators,
    without_misread_digits,
)
from data_prep.decontamination.items import Hit
from data_prep.decontamination.matchers.anchors import ANCHOR_LETTERS, AnchorIndexer, Anchors, PhraseRuns, phrase_runs
from data_prep.decontamination.matchers.code import are_in
from data_prep.decontamination.matchers.exact import answer_follows
from data_prep.decontamination.matchers.scanned_texts import ScannedTexts
from data_prep.decontamination.storage import Records, append, append_records, map_array, shifted
from data_prep.text.hashing import inverse_powers
from data_prep.text.normalize import NormalizedText, find_units, unit_list

MIN_PIECE_LETTERS = ANCHOR_LETTERS[1]
MAX_LETTERS = 400
"""A longer statement keeps enough n-grams."""
LETTERS_PER_PIECE = 30
MAX_TYPOS = 3
MAX_EQUAL_PIECES = 256
"""A piece that more statements have is not looked for. It keeps the work linear."""
MIN_WORD_LETTERS = 4
"""A slip in a shorter word is taken to make another word."""
MAX_ANSWER_CHARACTERS = 1000
ABBREVIATION = re.compile(r"\w+[A-Z]\w*")
"""Such as mRNA or VIII, in which each letter counts."""
PIECE = np.dtype(
    [("statement", "<u4"), ("first_letter", "<i8"), ("offset", "<u2"), ("letters", "<u2"), ("typos", "u1")]
)
"""A piece, after `offset` letters of its statement. That has `letters` from `first_letter` on, and may have `typos`."""
# The files of the matcher.
ANCHORS = "typos-anchors"
PIECES = "typos.pieces"
LETTERS = "typos.letters"
STATEMENTS = "typos.jsonl"
WORDS = "typos.words"
"""The sorted hashes of all words of all statements. They serve as the dictionary."""


def allowed_typos(letters: int) -> int:
    return min(max(letters // LETTERS_PER_PIECE - 1, 1), MAX_TYPOS)


def pieces_of(units: list[str]) -> Iterator[tuple[int, str]]:
    """A statement's pieces, of about equal lengths, each with the number of letters before it."""
    offsets = [0, *accumulate(map(len, units))]
    count = allowed_typos(offsets[-1]) + 1
    cuts = np.abs(np.subtract.outer(np.arange(count + 1) * offsets[-1] / count, offsets)).argmin(1)
    for start, end in pairwise(cuts.tolist()):
        if offsets[end] - offsets[start] >= MIN_PIECE_LETTERS:
            yield offsets[start], " ".join(units[start:end])


class TypoRows(NamedTuple):
    """What the matcher keeps of a batch of statements. The short ones and their letters are numbered from 0."""

    words: np.ndarray
    """The different hashes of the units of all statements."""
    records: list[tuple[int, str, str, list[str]]]
    letters: bytes
    pieces: np.ndarray
    """[pieces] PIECE"""
    piece_runs: PhraseRuns


def typo_rows(statements: Sequence[Statement], normalized: NormalizedText) -> TypoRows:
    """`normalized` holds the statements' texts."""
    from data_prep.decontamination.matchers import kernels

    letters = kernels.letter_bytes(normalized.prefix_sums, inverse_powers())
    records: list[tuple[int, str, str, list[str]]] = []
    kept_letters = bytearray()
    rows = []
    pieces = []
    for statement, (start, end) in zip(statements, pairwise(normalized.text_letter_offsets.tolist()), strict=True):
        is_sought = statement.role in ("question", "answer", "with_answer") and not statement.is_garbled
        if not is_sought or not MIN_PIECE_LETTERS < end - start <= MAX_LETTERS:
            continue
        for offset, piece in pieces_of(unit_list(statement.text)):
            rows.append((len(records), len(kept_letters), offset, end - start, allowed_typos(end - start)))
            pieces.append(piece)
        answers = [answer[:MAX_ANSWER_CHARACTERS] for answer in statement.answers]
        records.append((statement.item, statement.text, statement.role, answers))
        kept_letters += letters[start:end].tobytes()
    words = np.unique(normalized.gram_hashes(1)[0])
    return TypoRows(words, records, bytes(kept_letters), np.array(rows, PIECE), phrase_runs(NormalizedText(pieces)))


def write_typo_tables(batches: Iterable[TypoRows], folder: Path, scratch: Path, expected_units: int) -> None:
    """Writes the short statements with their letters, and the anchors of their pieces."""
    anchors = AnchorIndexer(folder / ANCHORS, scratch, expected_units)
    words = [np.empty(0, np.uint64)]
    num_statements = 0
    num_letters = 0
    for batch in batches:
        words.append(batch.words)
        if sum(map(len, words[1:])) > len(words[0]):
            words = [np.unique(np.concatenate(words))]
        append_records(folder / STATEMENTS, batch.records)
        append(folder / LETTERS, batch.letters)
        append(folder / PIECES, shifted(batch.pieces, statement=num_statements, first_letter=num_letters))
        anchors.add(batch.piece_runs)
        num_statements += len(batch.records)
        num_letters += len(batch.letters)
    anchors.finish(MAX_EQUAL_PIECES)
    append(folder / WORDS, np.unique(np.concatenate(words)))


def slips_in(question: str, written: str) -> list[tuple[str, str]] | None:
    """Each word of a question that `written` misspells, with its spelling there. None if they differ in more."""
    written = without_misread_digits(question, written)
    if not keeps_numbers_and_operators(question, written):
        return None
    slips: list[tuple[str, str]] = []
    for old, new in changed_words(unit_list(question), unit_list(written)):
        slips += zip(old, new, strict=True) if len(old) == len(new) else [("".join(old), "".join(new))]
    slips = [(old, new) for old, new in slips if old != new]
    # A single Latin letter is a variable or a label.
    has_letter = any(len(old) <= 1 and len(new) <= 1 and (old + new).isascii() for old, new in slips)
    return slips if not has_letter and all(is_one_slip(old, new) for old, new in slips) else None


class TypoMatcher:
    """Finds short statements that a text has with a few misspelled words."""

    def __init__(self, folder: Path) -> None:
        self._anchors = Anchors(folder / ANCHORS)
        self._pieces = map_array(folder / PIECES, PIECE)
        self._letters = map_array(folder / LETTERS, np.uint8)
        self._words = map_array(folder / WORDS, np.uint64)
        self._statement = functools.lru_cache(maxsize=1024)(Records(folder / STATEMENTS, Statement).__getitem__)

    def _may_be_sibling(self, question: str, slips: list[tuple[str, str]]) -> bool:
        """Whether any of the slips may give another word."""
        abbreviations = unit_list(" ".join(ABBREVIATION.findall(question)))
        if any(len(old) < MIN_WORD_LETTERS or old in abbreviations or new == f"{old}s" for old, new in slips):
            return True
        return bool(are_in(NormalizedText([new for _, new in slips]).text_hashes(), self._words).any())

    def _is_leak(self, statement: Statement, text: str, span: tuple[int, int]) -> bool:
        slips = slips_in(statement.text, text[slice(*span)])
        if not slips:
            return False
        answers = statement.answers
        if self._may_be_sibling(statement.text, slips):
            # A sibling may well have the same answer of a word or two.
            answers = tuple(answer for answer in answers if leading_units(answer) >= MIN_UNITS_WITH_ANSWER)
        elif statement.role != "with_answer":
            return True
        return any(answer_follows(answer, text, span[1], find_units) for answer in answers)

    def find(self, texts: ScannedTexts) -> Iterator[Hit]:
        from data_prep.decontamination.matchers import kernels

        normalized = texts.normalized
        for numbers, text_indices, starts, ends in self._anchors.find(texts):
            pieces = self._pieces.take(numbers)
            edges = normalized.text_letter_offsets
            bounds = np.column_stack([edges[text_indices], starts, ends, edges[text_indices + 1]]).astype(np.int64)
            spans = kernels.misspelled_spans(normalized.prefix_sums, inverse_powers(), bounds, pieces, self._letters)
            near = np.flatnonzero(spans[:, 1])
            # A slip in the first or last letter leaves a part of that word outside the span.
            first_letters = normalized.starts[normalized.starts.searchsorted(spans[near, 0], "right") - 1]
            end_letters = normalized.starts[normalized.starts.searchsorted(spans[near, 1])]
            rows = np.column_stack([text_indices[near], pieces["statement"][near], first_letters, end_letters])
            # A whole statement is the exact matcher's, unless a letter was put in before its first.
            rows = rows[(spans[near, 2] > 0) | (first_letters < spans[near, 0])]
            for text_index, number, start, end in dict.fromkeys(map(tuple, rows.tolist())):
                statement = self._statement(number)
                span = texts.span(text_index, start, end)
                if self._is_leak(statement, texts.text(text_index), span):
                    yield Hit(text_index, statement.item, "typos", span)
