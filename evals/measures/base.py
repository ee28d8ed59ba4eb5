"""What every measurement is, and where its results are kept."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from data_prep.loader.batch import PackedBatch
from midtrain_common.files import Json, digest, read_json, write_json

Score = Callable[[list[PackedBatch]], list[np.ndarray]]
"""For rows of any lengths: each row's cross-entropy, z-loss and greedy hits, by token."""


class Keyed(Protocol):
    @property
    def key(self) -> Json:
        """All that the result depends on, apart from the model."""


class Measure(Keyed, Protocol):
    """Rows for the trainer to score, and a way to sum their scores up."""

    def rows(self) -> list[PackedBatch]: ...

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> Json: ...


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


@dataclass(frozen=True)
class Results:
    """One model's results: a file for each, named by the weights and by all of the measure's settings."""

    folder: Path
    model: Json

    def path(self, measure: Keyed) -> Path:
        return self.folder / f"{digest([self.model, measure.key])}.json"

    def __getitem__(self, measure: Keyed) -> Json:
        return read_json(self.path(measure))

    def missing[One: Keyed](self, measures: Iterable[One]) -> list[One]:
        return [one for path, one in {self.path(one): one for one in measures}.items() if not path.is_file()]

    def put(self, measure: Keyed, result: Json) -> None:
        write_json(self.path(measure), {"model": self.model, "settings": measure.key, **result})

    def score_missing(self, measures: Iterable[Measure], score: Score) -> bool:
        if missing := self.missing(measures):
            for measure, result in zip(missing, take(missing, score), strict=True):
                self.put(measure, result)
        return bool(missing)
