"""Loss on documents: over all of their tokens, and by position in a long window."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch, make_batch, scoring_rows
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import tokens_digest
from evals.measures.texts import Texts
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.evals import ByPosition


@dataclass(frozen=True)
class MeanLoss:
    texts: Texts
    length: int
    tokenizer: Tokenizer

    @cached_property
    def key(self) -> Json:
        return {"text": tokens_digest([*self.texts.documents, np.array(self.texts.prompts)]), "length": self.length}

    def rows(self) -> list[PackedBatch]:
        return scoring_rows(self.texts.documents, self.texts.prompts, self.length)

    @cached_property
    def scored_bytes(self) -> int:
        """Of the text whose tokens are predicted. An end-of-document token costs bits, and has no bytes."""
        total = 0
        for ids, given in zip(self.texts.documents, self.texts.prompts, strict=True):
            positions = np.arange(len(ids))
            total += self.tokenizer.count_bytes(ids, (positions % self.length > 0) & (positions >= given))
        return total

    def bits_per_byte(self, loss: float, tokens: int) -> float:
        return loss * tokens / math.log(2) / max(self.scored_bytes, 1)

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> Json:
        """Its items are the documents' losses, and their weights the documents' predicted tokens."""
        owners, size = np.concatenate([row.source_ids for row in rows]), len(self.texts.documents)
        counts = np.bincount(owners, np.concatenate([row.labels != IGNORE_INDEX for row in rows]), size)
        nats = np.bincount(owners, np.concatenate([scored[0] for scored in scores]), size)
        loss, tokens = nats.sum() / counts.sum(), int(counts.sum())
        return {
            "loss": loss,
            "bits_per_byte": self.bits_per_byte(loss, tokens),
            "tokens": tokens,
            "items": (nats / counts.clip(min=1)).tolist(),
            "weights": counts.tolist(),
        }


class LossByPosition:
    def __init__(self, documents: list[np.ndarray], settings: ByPosition) -> None:
        self.settings, length = settings, settings.length
        windows = [one[at : at + length] for one in documents for at in range(0, len(one) - length + 1, length)]
        if not windows:
            longest = max(map(len, documents))
            raise MidtrainError(f"by_position needs a document of {length:,} tokens, and the longest has {longest:,}.")
        spread = np.linspace(0, len(windows) - 1, min(settings.windows, len(windows))).astype(int)
        self.windows = [windows[number] for number in spread]
        self.key = {"text": tokens_digest(self.windows), **settings.model_dump(exclude={"text"})}

    def _cut_starts(self) -> list[int]:
        """Short windows that overlap by half, so that past the first, every token has half of one before it."""
        cut, length = self.settings.cut_to, self.settings.length
        return [*range(0, length - cut, cut // 2), length - cut] if cut else []

    def rows(self) -> list[PackedBatch]:
        cut = self.settings.cut_to or 0
        pieces = [*self.windows, *(window[at : at + cut] for window in self.windows for at in self._cut_starts())]
        return [make_batch([piece], len(piece), 0) for piece in pieces]

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> Json:
        count, starts = len(self.windows), self._cut_starts()
        edges = np.linspace(0, self.settings.length, self.settings.bins + 1).astype(int)

        def by_bin(losses: np.ndarray) -> list[float]:
            return [float(part.mean()) for part in np.split(losses[:-1], edges[1:-1])]

        whole = np.mean([scored[0] for scored in scores[:count]], axis=0, dtype=np.float64)
        summary: Json = {"edges": edges.tolist(), "loss": by_bin(whole), "windows": count}
        summary["items"] = [float(scored[0, :-1].mean(dtype=np.float64)) for scored in scores[:count]]
        if starts:
            pieces = np.reshape([scored[0] for scored in scores[count:]], (count, len(starts), -1)).mean(
                0, dtype=np.float64
            )
            cut = np.zeros_like(whole)
            # The earliest piece that predicts a token has the most context for it, so it is written last.
            for at, piece in reversed(list(zip(starts, pieces, strict=True))):
                cut[at : at + len(piece) - 1] = piece[:-1]
            summary |= {"cut_to": self.settings.cut_to, "cut_loss": by_bin(cut)}
        return summary
