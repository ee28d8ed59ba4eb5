"""The `repetition` step."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.batches import BatchTransform
from data_prep.text.normalize import NormalizedText
from recipes.schema.steps.filters import Repetition

NGRAM_WORDS = 10


def repeated_shares(texts: Sequence[str]) -> list[float]:
    """For each text, the share of its word 10-grams that occurred earlier in it.

    A digit or a Chinese character is a word.
    """
    normalized = NormalizedText(texts)
    first_units, ngrams = normalized.grams(NGRAM_WORDS)
    offsets = np.searchsorted(first_units, normalized.text_unit_offsets)
    for start, end in pairwise(offsets.tolist()):
        ngrams[start:end].sort()
    is_new = np.ones(len(ngrams) + 1, bool)
    is_new[1:-1] = ngrams[1:] != ngrams[:-1]
    is_new[offsets] = True
    repeats = np.diff(np.searchsorted(np.flatnonzero(~is_new), offsets))
    counts = np.diff(offsets).clip(min=1)
    return (1 - (counts - repeats) / counts).tolist()


class RepetitionFilter(BatchTransform[Repetition]):
    """Drops a document in which more than `max_share` of the word 10-grams are repeats."""

    config_type = Repetition

    def process_batch(self, documents: list[Document]) -> Iterator[DocumentOrDrop]:
        shares = repeated_shares([document.text for document in documents])
        for document, share in zip(documents, shares, strict=True):
            yield document.dropped("repetition", f"{share:.0%} repeats") if share > self.config.max_share else document
