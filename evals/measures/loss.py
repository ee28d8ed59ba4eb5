"""`loss`: the mean cross-entropy over a set of documents, in nats per token and in bits per byte."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from data_prep.loader.batch import PackedBatch, scoring_batches
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import (
    ABSENT_BENCHMARKS,
    STAND_IN_ITEMS,
    MeasureContext,
    ScoreFiles,
    StandInMaker,
    TrainerMeasure,
)
from evals.measures.texts import Texts, tokens_digest
from evals.measures.word_order import share_moved, with_words_shuffled
from megatron_ext.curves.losses import PackedSet, SetLoss, bits_per_byte, capability_losses, set_loss
from midtrain_common.files import Json
from recipes.schema.measures import LossSet

MIN_SHARE_MOVED = 0.25
"""A set in which shuffling moves fewer of the tokens, such as one of single words, has too little order to test."""


class LossResult(SetLoss):
    bits_per_byte: float


@dataclass(frozen=True)
class MeanLoss(TrainerMeasure[LossSet, LossResult]):
    """The loss on one set. Each document is scored alone, in pieces whose first token is not predicted."""

    config_type = LossSet
    section = "loss"

    texts: Texts
    length: int
    """The largest length of a piece, in tokens."""
    tokenizer: Tokenizer

    @classmethod
    def build(cls, config: LossSet, context: MeasureContext) -> Self:
        return cls(context.read_texts(config), context.seq_len, context.tokenizer)

    @cached_property
    def key(self) -> Json:
        texts = self.texts
        return {"text": tokens_digest([*texts.documents, np.array(texts.prompts), *texts.masks]), "length": self.length}

    def rows(self) -> list[PackedBatch]:
        return scoring_batches(self.texts.documents, self.texts.prompts, self.length, self.texts.masks)

    @cached_property
    def scored_bytes(self) -> int:
        """The UTF-8 bytes of the text whose tokens are predicted. An end-of-document token costs bits, and has none."""
        total = sum(self.texts.byte_corrections)
        for index, (ids, prompt_length) in enumerate(zip(self.texts.documents, self.texts.prompts, strict=True)):
            positions = np.arange(len(ids))
            is_predicted = (positions % self.length > 0) & (positions >= prompt_length)
            if self.texts.masks:
                is_predicted &= self.texts.masks[index]
            total += self.tokenizer.count_bytes(ids, is_predicted)
        return total

    def packed(self) -> PackedSet:
        """Returns the set as the training job takes it, to score it along the way."""
        return PackedSet(self.rows(), len(self.texts.documents), self.scored_bytes)

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> LossResult:
        result = set_loss(rows, scores, len(self.texts.documents))
        return {**result, "bits_per_byte": bits_per_byte(result["loss"], result["tokens"], self.scored_bytes)}

    def brief(self, results: ScoreFiles) -> Json:
        """Bits per byte is computed anew, because a stored result may hold one from an earlier way to count bytes."""
        brief = super().brief(results)
        return brief | {"bits_per_byte": bits_per_byte(brief["loss"], brief["tokens"], self.scored_bytes)}

    @cached_property
    def word_order_contrast(self) -> "tuple[MeanLoss, MeanLoss] | None":
        """The loss on the set as written, and with its words shuffled. None if shuffling moves too few tokens."""
        # Where the answers are too short to shuffle, the prompts are scored too.
        whole_documents = Texts(self.texts.documents, [0] * len(self.texts.prompts))
        for texts in (self.texts, whole_documents):
            shuffled = with_words_shuffled(texts, self.tokenizer)
            if share_moved(texts, shuffled) >= MIN_SHARE_MOVED:
                return replace(self, texts=texts), replace(self, texts=shuffled)
        return None

    @classmethod
    def summary(cls, measures: Mapping[str, Self], results: ScoreFiles) -> Json:
        sets = {label: measure.brief(results) for label, measure in measures.items()}
        return capability_losses(sets) | {"sets": sets}

    @classmethod
    def columns(cls, summary: Json) -> dict[str, float]:
        return {"loss": summary["loss"], "bits per byte": summary["bits_per_byte"]}

    @classmethod
    def stand_in(cls, configs: Sequence[LossSet], capability: str, maker: StandInMaker) -> list[Json | str]:
        loss_sets: list[Json | str] = []
        for index, config in enumerate(configs):
            if config.source:
                loss_sets.append(config.source)
            elif maker.is_absent(config.files):
                path = maker.generated_file(f"{capability}.{index}", ABSENT_BENCHMARKS, STAND_IN_ITEMS, sentences=2)
                loss_sets.append({"files": path})
            else:
                loss_sets.append(config.model_dump(exclude_unset=True))
        return loss_sets
