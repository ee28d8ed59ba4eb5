"""Steps that go by a score, from a model or from the data: quality and unsafe content."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.filters.heuristics import read_list
from data_prep.steps.tokens import in_batches
from data_prep.text.classifier import classify
from data_prep.text.normalize import NormalizedText
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.source_steps import Classifier, Quality, Unsafe


def number_in(document: Document, template: str) -> float:
    text = document.fill(template)
    try:
        if math.isfinite(number := float({"True": "1", "False": "0"}.get(text or "", text or ""))):
            return number
    except ValueError:
        pass
    raise MidtrainError(
        f"{document.place}: {template} should be a number with a decimal point or none, and is {text!r}."
    )


def scored(items: Iterable[DocumentOrDrop], rule: Classifier) -> Iterator[tuple[DocumentOrDrop, float]]:
    for batch in in_batches(items):
        documents = [item for item in batch if isinstance(item, Document)]
        if rule.model and documents:
            scores = iter(classify(rule.model, rule.label, [document.text for document in documents]))
        else:
            scores = (number_in(document, rule.score) if rule.score else -math.inf for document in documents)
        yield from ((item, next(scores) if isinstance(item, Document) else 0.0) for item in batch)


def select_quality(items: Iterable[DocumentOrDrop], rule: Quality, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    for item, score in scored(items, rule):
        if not isinstance(item, Document):
            yield item
        elif rule.min is not None and score < rule.min:
            yield item.dropped("quality", f"score {score:g}")
        else:
            yield item.noting(quality=score)


def select_safe(items: Iterable[DocumentOrDrop], rule: Unsafe, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    """Listed words and phrases count only as whole units, so that none is found inside an innocent word."""
    listed = NormalizedText(entries := read_list(rule.words))
    hashes, sizes = listed.hashes(listed.text_letters[:-1], listed.text_letters[1:]), np.diff(listed.text_units)
    for item, score in scored(items, rule):
        if not isinstance(item, Document):
            yield item
            continue
        units = NormalizedText([item.text] if entries else [])
        grams = [units.grams(size)[1] for size in set(sizes.tolist()) - {0}]
        found = [entries[number] for number in np.flatnonzero(np.isin(hashes, np.concatenate([hashes[:0], *grams])))]
        if len(found) > rule.max_words:
            yield item.dropped("unsafe", f"holds {', '.join(found[:10])}")
        else:
            yield item.dropped("unsafe", f"score {score:g}") if score > rule.max_score else item
