"""Sampling and upsampling by a document's rank in quality among those of its language or topic."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.filters.scores import number_in
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import ByQuality, SampleByQuality, SourceStep, Upsample

CURVE_BUCKETS = 20
Key = tuple[str, float]


class Buckets(SourceStep):
    rule: ByQuality
    copies: list[float]
    """For each bucket, lowest first, the mean number of copies of a document."""
    ranks: dict[Key, tuple[float, float]]
    """For a group and a score, the shares of the group's text below that score, and up to it."""


def key_of(document: Document, rule: ByQuality) -> Key:
    group = document.fill(rule.within) if rule.within else ""
    return (group or "").strip().casefold(), float(f"{number_in(document, rule.score):.4g}")


def survey(document: Document, rule: ByQuality) -> dict[Key, int]:
    return {key_of(document, rule): len(document.text.encode())}


def repeat_curve(rule: Upsample) -> list[float]:
    """OLMo 3's curve C (x - a)^p over quantiles, as straight as the cap on the top bucket allows."""
    above = (np.linspace(0, 1, CURVE_BUCKETS + 1) - rule.drop_low).clip(min=0)
    for power in np.linspace(1, 0, 101):
        copies = rule.factor * CURVE_BUCKETS * np.diff((above / above[-1]) ** (power + 1))
        if copies[-1] <= rule.max_repeats:
            break
    return copies.tolist()


def buckets(sizes: Counter[Key], rule: SampleByQuality | Upsample) -> Buckets:
    totals, below, ranks = Counter[str](), Counter[str](), {}
    for (group, _), size in sizes.items():
        totals[group] += size
    for (group, score), size in sorted(sizes.items()):
        ranks[group, score] = below[group] / totals[group], (below[group] + size) / totals[group]
        below[group] += size
    return Buckets(rule=rule, copies=repeat_curve(rule) if isinstance(rule, Upsample) else rule.keep, ranks=ranks)


def sample(items: Iterable[DocumentOrDrop], settled: Buckets, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    def judge(document: Document) -> DocumentOrDrop:
        chance, count = document.chance(type(settled.rule).__name__), len(settled.copies)
        # Documents with one score are spread over the ranks that it covers.
        bucket = min(int(chance.uniform(*settled.ranks[key_of(document, settled.rule)]) * count), count - 1)
        if copies := int(settled.copies[bucket] + chance.random()):
            return replace(document, copies=document.copies * copies)
        return document.dropped("quality_bucket", f"bucket {bucket + 1} of {count}")

    return each_document(judge, items)
