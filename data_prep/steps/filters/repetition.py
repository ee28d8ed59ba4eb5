"""The `repetition` step."""

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from data_prep.text.normalize import NormalizedText
from recipes.schema.steps.source_steps import Repetition

NGRAM_WORDS = 10


def repeated_share(text: str) -> float:
    """The share of the text's word 10-grams that occurred earlier in it. A digit or a Chinese character is a word."""
    _, ngrams = NormalizedText([text]).grams(NGRAM_WORDS)
    return 1 - len(np.unique(ngrams)) / len(ngrams) if len(ngrams) else 0.0


class RepetitionFilter(DocumentTransform[Repetition]):
    """Drops a document in which more than `max_share` of the word 10-grams are repeats."""

    config_type = Repetition

    def process(self, document: Document) -> DocumentOrDrop:
        share = repeated_share(document.text)
        if share > self.config.max_share:
            return document.dropped("repetition", f"{share:.0%} repeats")
        return document
