"""The statistics of a source that go into its manifest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from data_prep.parts.drop_list import Drop, hits_of
from data_prep.shards.manifest import Distribution
from midtrain_common.files import Json

PERCENTILES = (0, 10, 50, 90, 99, 100)
EDIT_NOTES = ("masked", "boilerplate_lines")
"""The notes in which source steps count their edits to a document."""


@dataclass
class SourceStats:
    """Counts of documents, which add up over parts."""

    lengths: Counter[int] = field(default_factory=Counter)
    """Kept documents, by length in tokens."""
    qualities: Counter[float] = field(default_factory=Counter)
    """Kept documents, by quality score to four digits."""
    languages: Counter[str] = field(default_factory=Counter)
    tiers: Counter[str] = field(default_factory=Counter)
    edits: Counter[str] = field(default_factory=Counter)
    """Edits to kept documents, by kind."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Dropped documents, by reason."""
    benchmark_overlap: Counter[str] = field(default_factory=Counter)
    """Documents dropped as contaminated, by benchmark."""

    def add_kept(self, lengths: np.ndarray, notes: Iterable[Json]) -> None:
        """Counts kept documents. `notes` are those of the documents that have any."""
        self.lengths.update(lengths.tolist())
        for note in notes:
            if "quality" in note:
                self.qualities[float(f"{note['quality']:.4g}")] += 1
            if "language" in note:
                self.languages[note["language"]] += 1
            if "tier" in note:
                self.tiers[note["tier"]] += 1
            for kind in EDIT_NOTES:
                if note.get(kind):
                    self.edits[kind] += note[kind]

    def add_drops(self, drops: Iterable[Drop]) -> None:
        for drop in drops:
            self.dropped[drop["reason"]] += 1
            if drop["reason"] == "contaminated":
                self.benchmark_overlap.update({hit["benchmark"] for hit in hits_of(drop)})

    def add(self, other: "SourceStats") -> None:
        for name, counts in vars(other).items():
            vars(self)[name].update(counts)


def distribution(counts: Counter) -> Distribution | None:
    """Returns the mean and percentiles of counted values, or None if there are none."""
    if not counts:
        return None
    values = sorted(counts)
    weights = [counts[value] for value in values]
    percentiles = np.percentile(values, PERCENTILES, weights=weights, method="inverted_cdf").tolist()
    by_name = {f"p{percent}": value for percent, value in zip(PERCENTILES, percentiles, strict=True)}
    return Distribution(mean=float(np.average(values, weights=weights)), **by_name)
