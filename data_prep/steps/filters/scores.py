"""The `quality` and `unsafe` steps, which go by a score from a classifier or from a field of the record."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import Transform
from data_prep.steps.filters.list_files import read_list
from data_prep.steps.tokens import in_batches
from data_prep.text.classifier import classify
from data_prep.text.normalize import NormalizedText
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.source_steps import Classifier, Quality, Unsafe


def number_in(document: Document, template: str) -> float:
    """The finite number that the template gives for the document. True and False count as 1 and 0."""
    text = document.fill(template)
    try:
        number = float({"True": "1", "False": "0"}.get(text or "", text or ""))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise MidtrainError(
            f"{document.place}: {template} should be a number with a decimal point or none, and is {text!r}."
        )
    return number


def with_scores(items: Iterable[DocumentOrDrop], config: Classifier) -> Iterator[tuple[DocumentOrDrop, float]]:
    """Each item with its score. That is -inf for a drop, and where the config names neither a model nor a field."""
    for batch in in_batches(items):
        documents = [item for item in batch if isinstance(item, Document)]
        if config.model and documents:
            scores = iter(classify(config.model, config.label, [document.text for document in documents]))
        else:
            scores = (number_in(document, config.score) if config.score else -math.inf for document in documents)
        for item in batch:
            yield item, next(scores) if isinstance(item, Document) else -math.inf


class QualityFilter(Transform[Quality]):
    """Drops documents that score below `min`, and notes the score of the others as `quality`."""

    config_type = Quality

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        for item, score in with_scores(items, self.config):
            if not isinstance(item, Document):
                yield item
            elif self.config.min is not None and score < self.config.min:
                yield item.dropped("quality", f"score {score:g}")
            else:
                yield item.with_notes(quality=score)


class WordList:
    """Words and phrases that are matched as whole words, so that none is found inside an innocent word."""

    def __init__(self, entries: list[str]) -> None:
        self.entries = entries
        normalized = NormalizedText(entries)
        self.hashes = normalized.hashes(normalized.text_letter_offsets[:-1], normalized.text_letter_offsets[1:])
        self.word_counts = set(np.diff(normalized.text_unit_offsets).tolist()) - {0}

    def entries_in(self, text: str) -> list[str]:
        if not self.word_counts:
            return []
        normalized = NormalizedText([text])
        ngrams = np.concatenate([normalized.grams(count)[1] for count in self.word_counts])
        return [self.entries[index] for index in np.flatnonzero(np.isin(self.hashes, ngrams))]


class UnsafeFilter(Transform[Unsafe]):
    """Drops documents that hold more than `max_words` of the listed words, or that score above `max_score`."""

    config_type = Unsafe

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        word_list = WordList(read_list(self.config.words))
        for item, score in with_scores(items, self.config):
            if not isinstance(item, Document):
                yield item
            elif len(matches := word_list.entries_in(item.text)) > self.config.max_words:
                yield item.dropped("unsafe", f"holds {', '.join(matches[:10])}")
            elif score > self.config.max_score:
                yield item.dropped("unsafe", f"score {score:g}")
            else:
                yield item
