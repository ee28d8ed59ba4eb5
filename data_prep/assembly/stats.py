"""The statistics of a source's kept documents that go into its manifest."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from data_prep.shards.manifest import Distribution
from data_prep.shards.turns import TURNS_CUT
from midtrain_common.files import Json

PERCENTILES = (0, 10, 50, 90, 99, 100)
EDIT_NOTES = ("masked", "boilerplate_lines", TURNS_CUT)
"""The notes in which source steps count their edits to a document."""


@dataclass
class SourceStats:
    """Counts of kept documents, which add up over parts."""

    lengths: Counter[int] = field(default_factory=Counter)
    """By length in tokens."""
    qualities: Counter[float] = field(default_factory=Counter)
    """By quality score to four digits."""
    languages: Counter[str] = field(default_factory=Counter)
    tiers: Counter[str] = field(default_factory=Counter)
    edits: Counter[str] = field(default_factory=Counter)
    """The number of edits, by kind."""

    def add_lengths(self, lengths: np.ndarray) -> None:
        values, counts = np.unique(lengths, return_counts=True)
        self.lengths.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def add_notes(self, notes: Iterable[Json]) -> None:
        for note in notes:
            if "quality" in note:
                self.qualities[float(f"{note['quality']:.4g}")] += 1
            if "language" in note:
                self.languages[label_of(note["language"])] += 1
            if "tier" in note:
                self.tiers[label_of(note["tier"])] += 1
            for kind in EDIT_NOTES:
                if note.get(kind):
                    self.edits[kind] += note[kind]

    def to_json(self) -> Json:
        """Returns each count's keys and values as two lists, since JSON's own keys cannot be numbers."""
        return {name: [list(counts), list(counts.values())] for name, counts in vars(self).items()}

    def add_json(self, content: Json) -> None:
        for name, (keys, counts) in content.items():
            vars(self)[name].update(dict(zip(keys, counts, strict=True)))


def label_of(value: object) -> str:
    """Returns a label as the manifest has it. A `python` step may give labels that are numbers."""
    return value if isinstance(value, str) else json.dumps(value)


def distribution(counts: Counter) -> Distribution | None:
    """Returns the mean and percentiles of counted values, or None if there are none."""
    if not counts:
        return None
    values = sorted(counts)
    weights = [counts[value] for value in values]
    percentiles = np.percentile(values, PERCENTILES, weights=weights, method="inverted_cdf").tolist()
    by_name = {f"p{percent}": value for percent, value in zip(PERCENTILES, percentiles, strict=True)}
    return Distribution(mean=float(np.average(values, weights=weights)), **by_name)
