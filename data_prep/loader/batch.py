"""Packed sequences as the model takes them: tokens, labels and `cu_seqlens`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_prep.loader.packing import best_fit
from data_prep.shards.indexed_dataset import Ints
from recipes.schema.training import InstanceFilter

IGNORE_INDEX = -1
"""The label of a token whose loss is masked."""


@dataclass(frozen=True)
class PackedBatch:
    """One or more sequences end to end, made of segments. Attention and prediction never cross a segment's boundary."""

    tokens: Ints
    """Token ids, [T]."""
    labels: Ints
    """The next token's id, or `IGNORE_INDEX`, [T]."""
    cu_seqlens: Ints
    """Where each segment starts, and then T, [segments + 1]."""
    source_ids: Ints
    """The group that each token's loss is reported under, [T]. In training it is the index of the source."""
    unpadded: tuple[tuple[int, int], ...]
    """For each sequence, where it starts and where its tokens end. The rest of it is padding."""
    filtered_tokens: int = 0
    """The number of tokens that the instance filter masked. They still count in the loss's divisor."""
    loss_weights: np.ndarray | None = None
    """What each token's loss is multiplied by, [T] in fp32. None stands for 1. The loss's divisor does not change."""

    def padding_mask(self) -> np.ndarray:
        """Returns whether each token is padding, [T]."""
        is_padding = np.ones(len(self.tokens), bool)
        for start, end in self.unpadded:
            is_padding[start:end] = False
        return is_padding

    @staticmethod
    def join(batches: Sequence["PackedBatch"]) -> "PackedBatch":
        """Returns the batches end to end."""
        if len(batches) == 1:
            return batches[0]
        starts = np.cumsum([0, *(len(batch.tokens) for batch in batches[:-1])])
        segment_ends = (batch.cu_seqlens[1:] + start for batch, start in zip(batches, starts, strict=True))
        is_weighted = any(batch.loss_weights is not None for batch in batches)
        return PackedBatch(
            tokens=np.concatenate([batch.tokens for batch in batches]),
            labels=np.concatenate([batch.labels for batch in batches]),
            cu_seqlens=np.concatenate([[0], *segment_ends]),
            source_ids=np.concatenate([batch.source_ids for batch in batches]),
            unpadded=tuple(
                (offset + start, offset + end)
                for batch, offset in zip(batches, starts.tolist(), strict=True)
                for start, end in batch.unpadded
            ),
            filtered_tokens=sum(batch.filtered_tokens for batch in batches),
            loss_weights=np.concatenate([batch._weights_or_ones() for batch in batches]) if is_weighted else None,
        )

    def _weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self.tokens), np.float32) if self.loss_weights is None else self.loss_weights


def make_batch(segments: Sequence[np.ndarray], length: int, source_id: int = 0) -> PackedBatch:
    """Returns the segments as one sequence of `length` tokens. Padding is one more segment, whose loss is masked.

    `source_id` is the group that the sequence's loss is reported under.
    """
    cu_seqlens = np.cumsum([0, *map(len, segments)])
    unpadded_length = cu_seqlens[-1]
    tokens = np.zeros(length, np.int32)
    if segments:
        np.concatenate(segments, out=tokens[:unpadded_length], casting="unsafe")
    labels = np.empty(length, np.int32)
    labels[:-1] = tokens[1:]
    labels[unpadded_length:] = IGNORE_INDEX
    labels[cu_seqlens[1:] - 1] = IGNORE_INDEX
    if unpadded_length < length:
        cu_seqlens = np.append(cu_seqlens, length)
    source_ids = np.broadcast_to(np.int32(source_id), length)
    return PackedBatch(tokens, labels, cu_seqlens, source_ids, unpadded=((0, int(unpadded_length)),))


def mask_prompts(batch: PackedBatch, pieces: Iterable[tuple[int, int]]) -> None:
    """Masks the loss on prompt tokens, in place.

    `pieces` has a pair for each piece of a document in the sequence: its length, and how many of its first tokens
    belong to the prompt. That count may be negative or exceed the length.
    """
    start = 0
    for length, prompt_length in pieces:
        if prompt_length > 0:
            batch.labels[max(start - 1, 0) : start + min(prompt_length, length) - 1] = IGNORE_INDEX
        start += length


def mask_all_but(batch: PackedBatch, is_trained: Sequence[np.ndarray]) -> None:
    """Masks the loss in place, but on the tokens that `is_trained` marks. It has an array for each piece in turn."""
    if is_trained:
        # A label is the next token.
        batch.labels[np.flatnonzero(~np.concatenate(is_trained)[1:])] = IGNORE_INDEX


def is_repetitive(tokens: np.ndarray, config: InstanceFilter) -> bool:
    """Returns whether some pattern of up to `max_period` tokens occurs `repeats` times in a row."""
    for period in range(1, config.max_period + 1):
        breaks = np.flatnonzero(tokens[period:] != tokens[:-period])
        longest_run = np.diff(breaks, prepend=-1, append=len(tokens) - period).max() - 1
        if longest_run >= period * (config.repeats - 1):
            return True
    return False


def with_loss_masked(batch: PackedBatch) -> PackedBatch:
    """Returns a filtered sequence. As in OLMo-core, its loss is masked, but its tokens stay in the loss's divisor."""
    return replace(batch, labels=np.full_like(batch.labels, IGNORE_INDEX), filtered_tokens=len(batch.tokens))


def scoring_batches(
    documents: Sequence[np.ndarray], prompts: Sequence[int], length: int, masks: Sequence[np.ndarray] = ()
) -> list[PackedBatch]:
    """Returns documents packed by best fit into sequences of `length` tokens, for scoring.

    `prompts` holds each document's prompt length, whose loss is masked. A token's source id is its document's index.
    For conversations, `masks` says of each document which of its tokens have a loss.
    """
    packing = best_fit(np.array([len(document) for document in documents], np.int64), length)
    batches = []
    for sequence in range(packing.sequences):
        rows = packing.rows_of(sequence)
        pieces = list(zip(packing.document[rows], packing.offset[rows], packing.length[rows], strict=True))
        batch = make_batch([documents[index][offset : offset + size] for index, offset, size in pieces], length)
        mask_prompts(batch, ((size, prompts[index] - offset) for index, offset, size in pieces))
        if masks:
            mask_all_but(batch, [masks[index][offset : offset + size] for index, offset, size in pieces])
        document_ids = np.repeat(packing.document[rows], packing.length[rows])
        batches.append(replace(batch, source_ids=np.pad(document_ids, (0, length - len(document_ids)))))
    return batches
