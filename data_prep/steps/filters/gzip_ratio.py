"""OLMo 3's filter for long documents: the most and the least compressible are dropped."""

import gzip
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import GzipRatio, SourceStep

STEPS_TO_ONE = 100_000


class RatioRange(SourceStep):
    """What a GzipRatio comes to, once the source has been surveyed."""

    lowest: int
    highest: int


def ratio(text: str) -> int:
    """Compressed size over plain size, in whole steps so that a histogram is exact."""
    plain = text.encode()
    return len(gzip.compress(plain, compresslevel=6)) * STEPS_TO_ONE // len(plain)


def survey(document: Document, _rule: GzipRatio) -> dict[int, int]:
    return {ratio(document.text): 1}


def kept_range(histogram: Counter[int], rule: GzipRatio) -> RatioRange:
    """Documents that tie at an edge stay."""
    if not histogram:
        return RatioRange(lowest=0, highest=0)
    ratios, total = sorted(histogram), histogram.total()
    ranks = [int(total * rule.drop_low), total - 1 - int(total * rule.drop_high)]
    low, high = np.searchsorted(np.cumsum([histogram[one] for one in ratios]), ranks, side="right")
    return RatioRange(lowest=ratios[low], highest=ratios[high])


def select_by_ratio(
    items: Iterable[DocumentOrDrop], kept: RatioRange, _tokenizer: Tokenizer
) -> Iterator[DocumentOrDrop]:
    for item in items:
        if isinstance(item, Document) and not kept.lowest <= (found := ratio(item.text)) <= kept.highest:
            low, high, own = (value / STEPS_TO_ONE for value in (kept.lowest, kept.highest, found))
            yield item.dropped("gzip_ratio", f"{own}, outside {low} to {high}")
        else:
            yield item
