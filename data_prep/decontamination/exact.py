"""Statements that stand whole in a text, whatever was done to their case, spacing and punctuation."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from data_prep.decontamination.items import Hit, Item
from data_prep.decontamination.lookup import Lookup
from data_prep.decontamination.statements import Statement
from data_prep.units import Units, find_units

ANCHORS = (3, 8, 20)
"""Letters. A statement is looked for by its rarest run of the longest of these that it has."""
ANSWER_WITHIN = 400


class ExactMatcher:
    def __init__(self, items: Sequence[Item], statements: Sequence[Statement]) -> None:
        self.items, self.statements = items, [one for one in statements if one.role != "support"]
        units = Units([one.text for one in self.statements])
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

    def find(self, texts: Sequence[str], units: Units) -> Iterator[Hit]:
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
        # Its first lines one by one, since choices may have letters between them.
        lines = self.items[statement.item].answer.strip().splitlines()[:2]
        openings = [
            line if len(line) <= 100 else line[:100].rsplit(" ", 1)[0] for line in lines if re.search(r"\w", line)
        ]
        after = text[span[1] : span[1] + ANSWER_WITHIN]
        return "question_and_answer" if openings and all(find_units(one, after) for one in openings) else None
