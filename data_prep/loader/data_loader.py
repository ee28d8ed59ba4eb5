"""The data loader: the batch of any training step, as a function of the recipe and the step alone.

`Mixture` says how many sequences each source has given by a step, a `SourceSampler` says which pieces of documents
make up each of them, and `TokenizedDataset` reads the tokens. There is no state to save in a checkpoint.
"""

from dataclasses import dataclass, field
from itertools import batched, compress
from pathlib import Path

import numpy as np

from data_prep.loader.batch import PackedBatch, is_repetitive, make_batch, mask_all_but, mask_prompts, with_loss_masked
from data_prep.loader.epoch import DocumentSpan
from data_prep.loader.mixture import Mixture
from data_prep.loader.sampler import LeftOut, SamplerState, SourceSampler
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.indexed_dataset import OpenFiles
from data_prep.shards.spans import Spans
from recipes.schema.mix import MixPoint
from recipes.schema.stages import TrainStage


@dataclass(frozen=True)
class DataLoaderConfig:
    """All that decides a stage's batches. It is pickled and sent to each rank."""

    settings: TrainStage
    seed: int
    mixes: dict[int, list[MixPoint]]
    """Each mix, by the number of steps taken before it came into force. Its weights name sources, not buckets."""
    shards: dict[str, Path]
    """Each source's build folder."""
    before: dict[str, SamplerState]
    """What earlier stages of the lineage have read of each source."""
    skips: dict[str, dict[int, Spans]] = field(default_factory=dict)
    """The positions of documents that match a benchmark which was added while the stage ran, and are left out.

    The keys are the source, and then the number of steps taken before the skip came into force.
    """
    released_order: bool = False
    """Whether the first release started the stage, which then keeps that release's order."""
    mix_lengths: dict[int, int] = field(default_factory=dict)
    """For each of `mixes`, the steps that its percentages are of. Default: the stage's."""
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    """The sequences of each source that rewinds have left out. The source's next ones take their place."""


class DataLoader:
    """The batches of one stage. Steps count from 1."""

    def __init__(self, config: DataLoaderConfig) -> None:
        self.settings = config.settings
        self.global_batch_size = self.settings.batch_sequences
        self.mixture = Mixture.of_steps(config.mixes, self.settings.steps, config.mix_lengths, self.global_batch_size)
        self.sources = self.mixture.sources
        files = OpenFiles()
        self.samplers = {
            source: SourceSampler(
                TokenizedDataset(config.shards[source], files),
                self.settings.seq_len,
                self.settings.packing,
                config.seed,
                config.before.get(source),
                config.released_order,
                config.left_out.get(source, ()),
            )
            for source in self.sources
        }
        self._skips = {
            source: [(self.counts(step)[source], spans) for step, spans in spans_by_step.items()]
            for source, spans_by_step in config.skips.items()
            if source in self.sources
        }
        """For each source, pairs of the index of a sequence and the positions that are skipped from it on."""

    def counts(self, step: int) -> dict[str, int]:
        """Returns how many sequences each source gives in steps 1 to `step`."""
        return self.mixture.counts(step * self.global_batch_size)

    def draws(self, step: int) -> list[tuple[str, int]]:
        """Returns the step's sequences, each as its source and its index among those that the source gives."""
        before = self.counts(step - 1)
        after = self.counts(step)
        return [(source, index) for source in self.sources for index in range(before[source], after[source])]

    def pieces(self, source: str, index: int) -> list[DocumentSpan]:
        """Returns the pieces of documents in a sequence.

        Padding takes the place of a skipped document, so that every other document stays in its batch.
        """
        pieces = self.samplers[source].sequence(index)
        for first_index, skipped in self._skips.get(source, ()):
            if index >= first_index:
                positions = np.array([piece.position for piece in pieces], np.int64)
                pieces = list(compress(pieces, ~skipped.holds(positions)))
        return pieces

    def is_short(self, index: int) -> bool:
        """Returns whether `short_context` cuts this sequence up. It does so to an even share of each source's."""
        share = self.settings.short_context.share if self.settings.short_context else 0
        return int((index + 1) * share + 0.5) > int(index * share + 0.5)

    def sequence(self, source: str, index: int) -> PackedBatch:
        """Returns one sequence of `seq_len` tokens, with its labels and segments."""
        settings = self.settings
        dataset = self.samplers[source].dataset
        pieces = self.pieces(source, index)
        segments = [dataset.read(piece.document, piece.start, piece.length) for piece in pieces]
        if segments and not settings.mask_documents:
            segments = [np.concatenate(segments)]
        if settings.short_context and self.is_short(index):
            size = settings.short_context.seq_len
            segments = [segment[start : start + size] for segment in segments for start in range(0, len(segment), size)]
        batch = make_batch(segments, settings.seq_len, self.sources.index(source))
        if settings.mask_prompts and dataset.manifest.has_turns:
            mask_all_but(batch, [dataset.turn_mask(piece.document, piece.offset, piece.length) for piece in pieces])
        elif settings.mask_prompts:
            prompts = ((piece.length, dataset.prompt_length(piece.document) - piece.offset) for piece in pieces)
            mask_prompts(batch, prompts)
        if settings.instance_filter and segments:
            unpadded = batch.tokens[: sum(map(len, segments))]
            if is_repetitive(unpadded, settings.instance_filter):
                return with_loss_masked(batch)
        return batch

    def micro_batches(self, step: int, dp_rank: int = 0, dp_size: int = 1) -> list[PackedBatch]:
        """Returns one data-parallel rank's micro-batches of a step, each of `micro_batch * seq_len` tokens."""
        groups = batched(self.draws(step)[dp_rank::dp_size], self.settings.micro_batch_size)
        return [PackedBatch.join([self.sequence(source, index) for source, index in group]) for group in groups]

    def progress(self, step: int) -> dict[str, SamplerState]:
        """Returns what the lineage has read of each source once `step` is done."""
        return {source: self.samplers[source].progress(count) for source, count in self.counts(step).items()}
