"""The batch of any step, as a function of the recipe and the step alone."""

from dataclasses import dataclass, field
from itertools import batched, compress
from pathlib import Path

import numpy as np

from data_prep.loader.batch import PackedBatch, filtered, is_repetitive, make_batch, mask_prompts
from data_prep.loader.epoch import DocumentSpan
from data_prep.loader.mixture import Mixture
from data_prep.loader.sampler import SamplerState, SourceSampler
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.indexed_dataset import OpenFiles
from data_prep.shards.spans import Spans
from recipes.schema.mix import MixPoint
from recipes.schema.stages import TrainStage


@dataclass(frozen=True)
class DataLoaderConfig:
    """All that decides a stage's batches, in a form that can be sent to a rank."""

    settings: TrainStage
    seed: int
    mixes: dict[int, list[MixPoint]]
    """By the number of steps taken before each came into force. Weights are by source."""
    shards: dict[str, Path]
    before: dict[str, SamplerState]
    skips: dict[str, dict[int, Spans]] = field(default_factory=dict)
    """By source, and by the number of steps taken before they came into force: documents that are left out."""
    released_order: bool = False
    """Whether the first release started the stage."""


class DataLoader:
    def __init__(self, plan: DataLoaderConfig) -> None:
        self.settings = settings = plan.settings
        self.size = settings.batch_sequences
        self.mixture = Mixture({step * self.size: mix for step, mix in plan.mixes.items()}, settings.steps * self.size)
        self.sources = self.mixture.sources
        files = OpenFiles()
        self.readings = {
            name: SourceSampler(
                TokenizedDataset(plan.shards[name], files),
                settings.seq_len,
                settings.packing,
                plan.seed,
                plan.before.get(name),
                plan.released_order,
            )
            for name in self.sources
        }
        self.skips = {
            name: [(self.counts(step)[name], spans) for step, spans in by_step.items()]
            for name, by_step in plan.skips.items()
        }
        """By source: from which of its sequences on, which documents."""

    def counts(self, step: int) -> dict[str, int]:
        """Sequences by source in steps 1 to `step`."""
        return self.mixture.counts(step * self.size)

    def draws(self, step: int) -> list[tuple[str, int]]:
        """The step's sequences, each as a source and its number in that source's order."""
        before, after = self.counts(step - 1), self.counts(step)
        return [(name, index) for name in self.sources for index in range(before[name], after[name])]

    def pieces(self, source: str, index: int) -> list[DocumentSpan]:
        """Padding takes the place of a skipped document, so that every other one stays in its batch."""
        pieces = self.readings[source].sequence(index)
        for first, spans in self.skips.get(source, ()):
            if index >= first:
                positions = np.array([piece.position for piece in pieces], np.int64)
                pieces = list(compress(pieces, ~spans.holds(positions)))
        return pieces

    def is_short(self, index: int) -> bool:
        """Under a mixed context window, an even share of every source's sequences is cut up."""
        share = self.settings.short_context.share if self.settings.short_context else 0
        return int((index + 1) * share + 0.5) > int(index * share + 0.5)

    def row(self, source: str, index: int) -> PackedBatch:
        corpus, settings = self.readings[source].corpus, self.settings
        pieces = self.pieces(source, index)
        segments = [corpus.read(piece.document, piece.start, piece.length) for piece in pieces]
        segments = segments if settings.mask_documents or not segments else [np.concatenate(segments)]
        if (short := settings.short_context) and self.is_short(index):
            segments = [one[at : at + short.seq_len] for one in segments for at in range(0, len(one), short.seq_len)]
        row = make_batch(segments, settings.seq_len, self.sources.index(source))
        if settings.mask_prompts:
            mask_prompts(row, ((piece.length, corpus.prompt_length(piece.document) - piece.offset) for piece in pieces))
        rule = settings.instance_filter
        return (
            filtered(row) if rule and segments and is_repetitive(row.tokens[: sum(map(len, segments))], rule) else row
        )

    def micro_batches(self, step: int, rank: int = 0, ranks: int = 1) -> list[PackedBatch]:
        """One data-parallel rank's part of the step."""
        groups = batched(self.draws(step)[rank::ranks], self.settings.micro_batch)
        return [PackedBatch.join([self.row(*draw) for draw in group]) for group in groups]

    def progress(self, step: int) -> dict[str, SamplerState]:
        return {name: self.readings[name].progress(count) for name, count in self.counts(step).items()}
