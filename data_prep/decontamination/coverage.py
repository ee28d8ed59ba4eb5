"""Statements of which most stands in a text, close together: the IDF-weighted share of their 5-grams."""

from collections.abc import Iterator, Sequence

import numpy as np

from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.decontamination.lookup import Lookup
from data_prep.decontamination.statements import Analysis
from data_prep.decontamination.stems import is_stem
from data_prep.decontamination.templates import many
from data_prep.text.normalize import NormalizedText, mixed

GRAM = 5
FEWEST_GRAMS = 12
"""A statement with fewer of its own is matched only whole."""
ALONE, TOGETHER = 0.75, 0.55
"""The coverage that counts: of one statement, or of both an item's question and its answer."""
LONGEST_GAP = 60
TEMPLATE_GRAMS = 3
"""So many common grams in a row are a template, and no chance."""


def grams_of(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The number of each gram's text, and its hash. The units take far more memory, and are let go."""
    units = NormalizedText(texts)
    first, grams = units.grams(GRAM)
    return units.owner[first], grams


def in_templates(common: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """The common grams, and those that reach into a template: under another one, they would be missing."""
    size = len(common) - TEMPLATE_GRAMS + 1
    starts = np.flatnonzero(
        np.logical_and.reduce([common[shift : max(size, 0) + shift] for shift in range(TEMPLATE_GRAMS)])
    )
    starts = starts[owner[starts] == owner[starts + TEMPLATE_GRAMS - 1]]
    found = common.copy()
    for shift in range(1 - GRAM, TEMPLATE_GRAMS + GRAM - 1):
        near = (starts + shift).clip(0, len(common) - 1)
        found[near[owner[near] == owner[starts]]] = True
    return found


class CoverageMatcher:
    def __init__(self, items: Sequence[BenchmarkItem], analysis: Analysis) -> None:
        self.statements = statements = analysis.statements
        owner, grams = grams_of([one.text for one in statements])
        # Copies of a question count once. Each benchmark counts for itself.
        questions: dict[tuple[str, str], int] = {}
        keys = ((item.benchmark, analysis.identities[number]) for number, item in enumerate(items))
        numbers = [questions.setdefault(key, len(questions)) for key in keys]
        question = np.array([numbers[one.item] for one in statements], np.int64)[owner]
        _, benchmark, sizes = np.unique([name for name, _ in questions], return_inverse=True, return_counts=True)
        kind = np.unique(grams + mixed(benchmark[question].astype(np.uint64)), return_inverse=True)[1]
        counts = np.bincount(kind[np.unique(kind * len(questions) + question, return_index=True)[1]])[kind]
        size = sizes[benchmark[question]]
        telling = np.flatnonzero(~in_templates(counts >= many(size), owner))
        telling = telling[np.unique(kind[telling] * len(statements) + owner[telling], return_index=True)[1]]
        kept = telling[np.bincount(owner[telling], minlength=len(statements))[owner[telling]] >= FEWEST_GRAMS]
        self.owner, idf = owner[kept], np.log((size[kept] + 1) / counts[kept])
        self.weight = idf / np.bincount(self.owner, idf)[self.owner] if len(kept) else idf
        self.table = Lookup(grams[kept])

    def find(self, texts: Sequence[str], units: NormalizedText) -> Iterator[Hit]:
        first, grams = units.grams(GRAM)
        asked, row = self.table.find(grams)
        # Most statements are met by a stray gram or two, and could not count even if those stood together.
        possible = np.bincount(self.owner[row], self.weight[row], len(self.statements)) >= TOGETHER - 1e-9
        asked, row = (column[possible[self.owner[row]]] for column in (asked, row))
        order = np.argsort(self.owner[row] * len(grams) + asked)
        unit, row = first[asked[order]], row[order]
        holders = units.owner_of(unit)
        breaks = [np.diff(column, prepend=-1) != 0 for column in (self.owner[row], holders)]
        opens = breaks[0] | breaks[1] | (np.diff(unit, prepend=0) > LONGEST_GAP)
        run, edges = np.cumsum(opens) - 1, np.append(np.flatnonzero(opens), len(unit))
        once = np.unique(run * len(self.owner) + row, return_index=True)[1]
        coverage = np.bincount(run[once], self.weight[row[once]])
        partial: dict[tuple[int, int], set[bool]] = {}
        for number in np.flatnonzero(coverage >= TOGETHER).tolist():
            low, high = unit[edges[number]], unit[edges[number + 1] - 1] + GRAM
            statement, text = self.statements[self.owner[row[edges[number]]]], int(holders[edges[number]])
            span = units.span(text, units.starts[low], units.starts[high])
            if is_stem(texts[text][slice(*span)]):
                continue
            sides = partial.setdefault((text, statement.item), set())
            sides.add(statement.role in ("answer", "support"))
            if len(sides) == 2 or (coverage[number] >= ALONE and statement.role in ("question", "answer")):
                method = "answer" if statement.role == "answer" and len(sides) == 1 else "ngrams"
                yield Hit(text, statement.item, method, span, round(float(coverage[number]), 3))
