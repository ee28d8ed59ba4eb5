"""The matcher for statements that stand whole in a text, whatever was done to their case, spacing and punctuation.

Each statement has an *anchor*: a short run of its letters that starts at a unit. The run of that length at every unit
of a text is looked up among the anchors. Only where one matches is the hash of the whole statement compared.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from data_prep.decontamination.candidates import MIN_ANSWER_LINE_UNITS, Statement
from data_prep.decontamination.items import Hit
from data_prep.decontamination.lookup import Lookup
from data_prep.decontamination.stems import names_nothing
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.characters import fold_case
from data_prep.text.normalize import NormalizedText, find_units, unit_list

ANCHOR_LETTERS = (3, 8, 20)
"""The lengths of anchors. A statement's anchor has the longest of these that it can."""
ANSWER_WITHIN_CHARACTERS = 400
"""How soon after a question its answer must come."""
MAX_ANSWER_LINES = 12


@dataclass(frozen=True)
class Anchors:
    """The anchors of one length, one for each statement that uses that length."""

    letters: int
    table: Lookup
    """From an anchor's hash to its row in the arrays below."""
    statements: Ints
    """[anchors]: the statement of each."""
    offsets: Ints
    """[anchors]: how many of its statement's letters come before each."""


def rarest_anchors(normalized: NormalizedText, uses_length: np.ndarray, letters: int) -> Anchors:
    """An anchor for each statement under the mask `uses_length` [statements]: its run that is rarest among them."""
    statements = normalized.owner  # [units]
    starts = normalized.starts[:-1]  # [units]
    fits = uses_length[statements] & (starts + letters <= normalized.text_letter_offsets[statements + 1])
    statements = statements[fits]  # [runs]
    starts = starts[fits]
    hashes = normalized.hashes(starts, starts + letters)
    _, hash_ids, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    by_statement_and_count = np.lexsort((counts[hash_ids], statements))
    _, first_of_each = np.unique(statements[by_statement_and_count], return_index=True)
    rarest = by_statement_and_count[first_of_each]  # [anchors]
    offsets = starts[rarest] - normalized.text_letter_offsets[statements[rarest]]
    return Anchors(letters, Lookup(hashes[rarest]), statements[rarest], offsets)


class ExactMatcher:
    """Finds statements of which a text has all letters, in a row."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = [statement for statement in statements if statement.role != "support"]
        normalized = NormalizedText([statement.text for statement in self.statements])
        self.lengths = np.diff(normalized.text_letter_offsets)
        """[statements]: the number of letters of each."""
        self.hashes = normalized.text_hashes()
        """[statements]: the hash of all letters of each."""
        self.anchors: list[Anchors] = []
        for letters, next_letters in zip(ANCHOR_LETTERS, (*ANCHOR_LETTERS[1:], np.inf), strict=True):
            uses_length = (self.lengths >= letters) & (self.lengths < next_letters)
            if uses_length.any():
                self.anchors.append(rarest_anchors(normalized, uses_length, letters))

    def find(self, texts: Sequence[str], normalized: NormalizedText) -> Iterator[Hit]:
        for anchors in self.anchors:
            last_start = len(normalized.places) - anchors.letters
            unit_starts = normalized.starts[: np.searchsorted(normalized.starts, last_start, side="right")]
            units, rows = anchors.table.find(normalized.hashes(unit_starts, unit_starts + anchors.letters))

            # [matches of an anchor]: the letters that its statement would have to cover, and in which text.
            text_indices = normalized.text_of_unit(units)
            statements = anchors.statements[rows]
            starts = unit_starts[units] - anchors.offsets[rows]
            ends = starts + self.lengths[statements]
            text_letter_offsets = normalized.text_letter_offsets
            in_text = np.flatnonzero(
                (starts >= text_letter_offsets[text_indices]) & (ends <= text_letter_offsets[text_indices + 1])
            )
            is_whole = normalized.hashes(starts[in_text], ends[in_text]) == self.hashes[statements[in_text]]

            for match in in_text[is_whole].tolist():
                text_index = int(text_indices[match])
                statement = self.statements[statements[match]]
                span = normalized.span(text_index, starts[match], ends[match])
                if method := method_of_match(statement, texts[text_index], span):
                    yield Hit(text_index, statement.item, method, span)


def method_of_match(statement: Statement, text: str, span: tuple[int, int]) -> str | None:
    """The method to report for a statement whose letters stand at `span`, or None if its role asks for more."""
    if statement.role == "answer":
        return "answer"
    if statement.role == "question":
        return "exact" if statement.text.strip() in text else "canonical"
    if statement.role == "symbols":
        return "canonical" if has_its_symbols(statement.text, text, span) else None
    # The role is `with_answer`. A few digits stand in any calculation, so a question of nothing else is known by its
    # operators.
    has_words = re.search(r"[^\W\d_]", statement.text)
    if not has_words and not has_its_symbols(statement.text, text, span):
        return None
    is_answered = any(answer_follows(answer, text, span[1]) for answer in statement.answers)
    return "question_and_answer" if is_answered else None


def has_its_symbols(question: str, text: str, span: tuple[int, int]) -> bool:
    """Whether the question stands around `span` of the text, with nothing changed but case and spacing."""
    start, end = span
    around = text[max(start - 2 * len(question), 0) : end + 2 * len(question)]
    return "".join(fold_case(question).split()).rstrip("=?.") in "".join(fold_case(around).split())


def answer_follows(answer: str, text: str, question_end: int) -> bool:
    """Whether one distinctive line of the answer, or its first two lines, stand soon after `question_end` in the text.

    Lines are matched one by one, by their first 100 characters, since choices may be lettered and in another order.
    """
    lines = [line for line in answer.strip().splitlines()[:MAX_ANSWER_LINES] if re.search(r"\w", line)]
    heads = [line if len(line) <= 100 else line[:100].rsplit(" ", 1)[0] for line in lines]
    following = text[question_end : question_end + ANSWER_WITHIN_CHARACTERS + sum(map(len, lines[:-1]))]
    following_letters = "".join(unit_list(following))
    # The test of letters is only a cheap filter before `find_units`.
    present = [head for head in heads if "".join(unit_list(head)) in following_letters and find_units(head, following)]
    if any(len(unit_list(head)) >= MIN_ANSWER_LINE_UNITS and not names_nothing(head) for head in present):
        return True
    return bool(heads) and present[:2] == heads[:2]
