"""Statements that stand whole in a text, whatever was done to their case, spacing and punctuation."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from data_prep.decontamination.candidates import TELLING_UNITS, Statement
from data_prep.decontamination.items import Hit
from data_prep.decontamination.lookup import Lookup
from data_prep.decontamination.stems import names_nothing
from data_prep.text.normalize import NormalizedText, find_units, unit_list

ANCHORS = (3, 8, 20)
"""Letters. A statement is looked for by its rarest run of the longest of these that it has."""
ANSWER_WITHIN = 400
MOST_LINES = 12


class ExactMatcher:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = [one for one in statements if one.role != "support"]
        units = NormalizedText([one.text for one in self.statements])
        firsts, ends = units.text_letters[:-1], units.text_letters[1:]
        self.lengths, self.wholes = ends - firsts, units.hashes(firsts, ends)
        self.tables = {}
        for size, above in zip(ANCHORS, (*ANCHORS[1:], np.inf), strict=True):
            owner, start = units.owner, units.starts[:-1]
            fits = (self.lengths[owner] >= size) & (self.lengths[owner] < above) & (start + size <= ends[owner])
            owner, start = owner[fits], start[fits]
            hashes = units.hashes(start, start + size)
            _, kind, counts = np.unique(hashes, return_inverse=True, return_counts=True)
            order = np.lexsort((counts[kind], owner))
            if len(best := order[np.unique(owner[order], return_index=True)[1]]):
                self.tables[size] = Lookup(hashes[best]), owner[best], start[best] - firsts[owner[best]]

    def find(self, texts: Sequence[str], units: NormalizedText) -> Iterator[Hit]:
        for size, (table, owners, offsets) in self.tables.items():
            starts = units.starts[: np.searchsorted(units.starts, len(units.places) - size, side="right")]
            unit, row = table.find(units.hashes(starts, starts + size))
            text, number, start = units.owner_of(unit), owners[row], starts[unit] - offsets[row]
            end = start + self.lengths[number]
            within = np.flatnonzero((start >= units.text_letters[text]) & (end <= units.text_letters[text + 1]))
            for at in within[units.hashes(start[within], end[within]) == self.wholes[number[within]]].tolist():
                statement, span = self.statements[number[at]], units.span(text[at], start[at], end[at])
                if method := self._method(statement, texts[text[at]], span):
                    yield Hit(int(text[at]), statement.item, method, span)

    def _method(self, statement: Statement, text: str, span: tuple[int, int]) -> str | None:
        if statement.role == "answer":
            return "answer"
        if statement.role == "question":
            return "exact" if statement.text.strip() in text else "canonical"
        if statement.role == "symbols":
            return "canonical" if has_its_symbols(statement.text, text, span) else None
        # A few digits stand in any calculation, so a short question of nothing else is known by its operators.
        if not re.search(r"[^\W\d_]", statement.text) and not has_its_symbols(statement.text, text, span):
            return None
        follows = any(answer_follows(answer, text, span[1]) for answer in statement.answers)
        return "question_and_answer" if follows else None


def has_its_symbols(question: str, text: str, span: tuple[int, int]) -> bool:
    """Whether it stands around `span` with nothing changed but case and spacing."""
    around = text[max(span[0] - 2 * len(question), 0) : span[1] + 2 * len(question)]
    return "".join(question.lower().split()).rstrip("=?.") in "".join(around.lower().split())


def answer_follows(answer: str, text: str, start: int) -> bool:
    """Line by line, since choices may have letters between them and another order."""
    lines = [line for line in answer.strip().splitlines()[:MOST_LINES] if re.search(r"\w", line)]
    openings = [line if len(line) <= 100 else line[:100].rsplit(" ", 1)[0] for line in lines]
    after = text[start : start + ANSWER_WITHIN + sum(map(len, lines[:-1]))]
    letters = "".join(unit_list(after))
    there = [one for one in openings if "".join(unit_list(one)) in letters and find_units(one, after)]
    if any(len(unit_list(one)) >= TELLING_UNITS and not names_nothing(one) for one in there):
        return True
    return bool(openings) and there[:2] == openings[:2]
