"""Statements of which most stands in a text, close together: the IDF-weighted share of their 5-grams."""

from collections.abc import Iterator, Sequence

import numpy as np

from data_prep.decontamination.items import Hit, Item
from data_prep.decontamination.lookup import Lookup
from data_prep.decontamination.statements import Statement
from data_prep.units import Units, mixed

GRAM = 5
FEWEST_GRAMS = 12
"""A statement with fewer of its own is matched only whole."""
ALONE, TOGETHER = 0.75, 0.55
"""The coverage that counts: of one statement, or of both an item's question and its answer."""
LONGEST_GAP = 60
COMMON = 50
"""A gram in more of a benchmark's statements than this is its template, and has no weight."""


class CoverageMatcher:
    def __init__(self, items: Sequence[Item], statements: Sequence[Statement]) -> None:
        self.statements = statements
        units = Units([one.text for one in statements])
        first, grams = units.grams(GRAM)
        distinct = np.unique(grams + mixed(units.owner[first].astype(np.uint64)), return_index=True)[1]
        owner, grams = units.owner[first[distinct]], grams[distinct]
        _, benchmark, sizes = np.unique(
            [items[one.item].benchmark for one in statements], return_inverse=True, return_counts=True
        )
        _, kind, counts = np.unique(
            grams + mixed(benchmark[owner].astype(np.uint64)), return_inverse=True, return_counts=True
        )
        telling = counts[kind] <= np.minimum(COMMON, np.maximum(sizes[benchmark[owner]] // 4, 2))
        kept = telling & (np.bincount(owner[telling], minlength=len(statements)) >= FEWEST_GRAMS)[owner]
        self.owner, idf = owner[kept], np.log((sizes[benchmark[owner]] + 1) / counts[kind])[kept]
        self.weight = idf / np.bincount(self.owner, idf)[self.owner] if kept.any() else idf
        self.table = Lookup(grams[kept])

    def find(self, _texts: Sequence[str], units: Units) -> Iterator[Hit]:
        first, grams = units.grams(GRAM)
        asked, row = self.table.find(grams)
        # Most statements are met by a stray gram or two, and could not count even if those stood together.
        possible = np.bincount(self.owner[row], self.weight[row], len(self.statements)) >= TOGETHER - 1e-9
        asked, row = (column[possible[self.owner[row]]] for column in (asked, row))
        order = np.argsort(self.owner[row] * len(grams) + asked)
        unit, row = first[asked[order]], row[order]
        texts = units.owner_of(unit)
        breaks = [np.diff(column, prepend=-1) != 0 for column in (self.owner[row], texts)]
        opens = breaks[0] | breaks[1] | (np.diff(unit, prepend=0) > LONGEST_GAP)
        run, edges = np.cumsum(opens) - 1, np.append(np.flatnonzero(opens), len(unit))
        once = np.unique(run * len(self.owner) + row, return_index=True)[1]
        coverage = np.bincount(run[once], self.weight[row[once]])
        partial: dict[tuple[int, int], set[bool]] = {}
        for number in np.flatnonzero(coverage >= TOGETHER).tolist():
            low, high = unit[edges[number]], unit[edges[number + 1] - 1] + GRAM
            statement, text = self.statements[self.owner[row[edges[number]]]], int(texts[edges[number]])
            sides = partial.setdefault((text, statement.item), set())
            sides.add(statement.role in ("answer", "support"))
            if len(sides) == 2 or (coverage[number] >= ALONE and statement.role in ("question", "answer")):
                method = "answer" if statement.role == "answer" and len(sides) == 1 else "ngrams"
                span = units.span(text, units.starts[low], units.starts[high])
                yield Hit(text, statement.item, method, span, round(float(coverage[number]), 3))
