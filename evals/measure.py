"""What every measurement is: rows to score, and a way to sum their scores up."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Protocol

import numpy as np
import xxhash

from data_prep.batches import Row
from recipes.storage import Json

Score = Callable[[list[Row]], list[np.ndarray]]
"""For rows of any lengths: each row's cross-entropy, z-loss and greedy hits, by token."""


class Measure(Protocol):
    @property
    def key(self) -> Json:
        """All that the result depends on, apart from the model."""

    def rows(self) -> list[Row]: ...

    def summarize(self, rows: list[Row], scores: list[np.ndarray]) -> Json: ...


def tokens_digest(documents: Iterable[np.ndarray]) -> str:
    content = xxhash.xxh3_64()
    for document in documents:
        content.update(document.astype(np.int32).tobytes())
    return content.hexdigest()


def take(measures: Sequence[Measure], score: Score) -> list[Json]:
    """In one go, so that the model is loaded once."""
    rows = [measure.rows() for measure in measures]
    scores = iter(score([row for own in rows for row in own]))
    return [one.summarize(own, list(islice(scores, len(own)))) for one, own in zip(measures, rows, strict=True)]
