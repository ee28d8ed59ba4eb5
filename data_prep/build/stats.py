"""What is measured of a source as it is built."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

import numpy as np

from midtrain_common.files import Json

PERCENTILES = (0, 10, 50, 90, 99, 100)


@dataclass(frozen=True)
class SourceStats:
    """Counts that add up over parts."""

    lengths: Counter[int] = field(default_factory=Counter)
    qualities: Counter[float] = field(default_factory=Counter)
    labels: Counter[tuple[str, str]] = field(default_factory=Counter)
    edits: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    overlap: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(lengths: np.ndarray, notes: Iterable[Json], findings: Iterable[Json]) -> "SourceStats":
        tally = SourceStats(Counter(lengths.tolist()))
        for note in notes:
            tally.qualities.update([float(f"{note['quality']:.4g}")] if "quality" in note else ())
            tally.labels.update((key, note[key]) for key in ("language", "tier") if key in note)
            tally.edits.update({key: note[key] for key in ("masked", "boilerplate_lines") if key in note})
        for finding in findings:
            tally.dropped[finding["reason"]] += 1
            if finding["reason"] == "contaminated":
                tally.overlap.update({hit["benchmark"] for hit in finding["evidence"]})
        return tally

    def __add__(self, other: "SourceStats") -> "SourceStats":
        return SourceStats(*(getattr(self, one.name) + getattr(other, one.name) for one in fields(self)))

    @property
    def documents(self) -> int:
        return self.lengths.total()

    def summary(self) -> Json:
        def labelled(kind: str) -> Json:
            return {label: count for (key, label), count in self.labels.most_common() if key == kind}

        return {
            "length": distribution(self.lengths),
            "quality": distribution(self.qualities),
            "languages": labelled("language"),
            "tiers": labelled("tier"),
            "edits": dict(self.edits),
            "benchmark_overlap": dict(self.overlap),
        }


def distribution(counts: Counter) -> Json | None:
    if not counts:
        return None
    values, weights = np.array(sorted(counts)), [counts[value] for value in sorted(counts)]
    found = np.percentile(values, PERCENTILES, weights=weights, method="inverted_cdf").tolist()
    return {
        "mean": float(np.average(values, weights=weights)),
        **{f"p{at}": one for at, one in zip(PERCENTILES, found, strict=True)},
    }
