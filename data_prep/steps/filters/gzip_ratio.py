"""The `gzip_ratio` step, which is the filter of OLMo 3 for long documents."""

import gzip
from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from recipes.schema.steps.filters import GzipRatio

RATIO_SCALE = 100_000
"""A ratio is an integer in units of 1 / RATIO_SCALE, so that a histogram of ratios is exact."""


def scaled_ratio(text: str) -> int:
    """The text's compressed size over its plain size, times RATIO_SCALE."""
    plain = text.encode()
    return len(gzip.compress(plain, compresslevel=6)) * RATIO_SCALE // len(plain)


class GzipRatioFilter(DocumentTransform[GzipRatio]):
    """Drops the most and the least compressible documents of the source. Those that tie at a threshold stay."""

    config_type = GzipRatio
    surveys = True

    def survey(self, document: Document) -> Mapping[Hashable, int]:
        return {scaled_ratio(document.text): 1}

    def finish_survey(self, counts: Counter[int]) -> None:
        if not counts:
            self.kept_range = (0, 0)
            return
        ratios = sorted(counts)
        total = counts.total()
        edge_ranks = [int(total * self.config.drop_low), total - 1 - int(total * self.config.drop_high)]
        low, high = np.searchsorted(np.cumsum([counts[ratio] for ratio in ratios]), edge_ranks, side="right")
        self.kept_range = (ratios[low], ratios[high])

    def process(self, document: Document) -> DocumentOrDrop:
        ratio = scaled_ratio(document.text)
        low, high = self.kept_range
        if low <= ratio <= high:
            return document
        evidence = f"{ratio / RATIO_SCALE}, outside {low / RATIO_SCALE} to {high / RATIO_SCALE}"
        return document.dropped("gzip_ratio", evidence)
