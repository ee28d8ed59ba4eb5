"""The `sample_by_quality` and `upsample` steps, which go by the rank of a document in quality within its group."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from data_prep.steps.filters.scores import number_in
from recipes.schema.steps.filters import ByQuality, SampleByQuality, Upsample

CURVE_BUCKETS = 20
GroupAndScore = tuple[str, float]


class QualityBuckets[Config: ByQuality](DocumentTransform[Config]):
    """Sorts each group's documents into buckets of equal bytes by score, and gives each bucket a number of copies."""

    surveys = True

    @abstractmethod
    def bucket_copies(self) -> list[float]:
        """For each bucket, worst first, the mean number of copies of a document. Below 1, it is the share kept."""

    def _group_and_score(self, document: Document) -> GroupAndScore:
        """The score is rounded to four digits, which keeps the survey small."""
        group = document.fill(self.config.within) if self.config.within else ""
        return (group or "").strip().casefold(), float(f"{number_in(document, self.config.score):.4g}")

    def survey(self, document: Document) -> Mapping[Hashable, int]:
        return {self._group_and_score(document): len(document.text.encode())}

    def finish_survey(self, counts: Counter[GroupAndScore]) -> None:
        self.copies = self.bucket_copies()
        group_bytes = Counter[str]()
        for (group, _), size in counts.items():
            group_bytes[group] += size
        # For a group and a score: the share of the group's bytes below that score, and the share up to it.
        self.quantiles: dict[GroupAndScore, tuple[float, float]] = {}
        bytes_below = Counter[str]()
        for (group, score), size in sorted(counts.items()):
            start = bytes_below[group]
            self.quantiles[group, score] = (start / group_bytes[group], (start + size) / group_bytes[group])
            bytes_below[group] += size

    def process(self, document: Document) -> DocumentOrDrop:
        # The config class's name seeds the draw, so renaming the class would change which documents stay.
        rng = document.rng(type(self.config).__name__)
        # Documents with one score are spread over the quantiles that it covers.
        quantile = rng.uniform(*self.quantiles[self._group_and_score(document)])
        bucket_count = len(self.copies)
        bucket = min(int(quantile * bucket_count), bucket_count - 1)
        copies = int(self.copies[bucket] + rng.random())
        if not copies:
            return document.dropped("quality_bucket", f"bucket {bucket + 1} of {bucket_count}")
        return replace(document, copies=document.copies * copies)


class QualitySampler(QualityBuckets[SampleByQuality]):
    """Keeps the share of each bucket that the config lists."""

    config_type = SampleByQuality

    def bucket_copies(self) -> list[float]:
        return self.config.keep


class QualityUpsampler(QualityBuckets[Upsample]):
    """Repeats documents along OLMo 3's curve C (x - a)^p of the quantile x, where a is `drop_low`."""

    config_type = Upsample

    def bucket_copies(self) -> list[float]:
        """The curve's mean over each bucket, for the largest p up to 1 that keeps within `max_repeats`."""
        above_cutoff = (np.linspace(0, 1, CURVE_BUCKETS + 1) - self.config.drop_low).clip(min=0)
        for power in np.linspace(1, 0, 101):
            copies = self.config.factor * CURVE_BUCKETS * np.diff((above_cutoff / above_cutoff[-1]) ** (power + 1))
            if copies[-1] <= self.config.max_repeats:
                break
        return copies.tolist()
