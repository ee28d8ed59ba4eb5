"""Sequences as the model takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_prep.loader.packing import best_fit
from data_prep.shards.indexed_dataset import Ints
from recipes.schema.training import InstanceFilter

IGNORE_INDEX = -1


@dataclass(frozen=True)
class PackedBatch:
    """Sequences end to end. Attention and prediction never cross an edge."""

    tokens: Ints
    labels: Ints
    """The next token, or NO_LABEL."""
    cu_seqlens: Ints
    """Where each segment starts, and the row's length."""
    source_ids: Ints
    """For each token, the number of the source, or whatever else its loss is reported under."""
    filtered_tokens: int = 0
    """Tokens that count in the loss's divisor though they have no label."""

    @staticmethod
    def join(rows: Sequence["PackedBatch"]) -> "PackedBatch":
        if len(rows) == 1:
            return rows[0]
        starts = np.cumsum([0, *(len(row.tokens) for row in rows)])
        return PackedBatch(
            np.concatenate([row.tokens for row in rows]),
            np.concatenate([row.labels for row in rows]),
            np.concatenate([[0], *(row.cu_seqlens[1:] + start for row, start in zip(rows, starts, strict=False))]),
            np.concatenate([row.source_ids for row in rows]),
            sum(row.filtered_tokens for row in rows),
        )


def make_batch(segments: Sequence[np.ndarray], length: int, source_id: int) -> PackedBatch:
    """Padding is one more segment, and has no labels."""
    cu_seqlens = np.cumsum([0, *map(len, segments)])
    tokens, labels = np.zeros(length, np.int32), np.empty(length, np.int32)
    if segments:
        np.concatenate(segments, out=tokens[: cu_seqlens[-1]], casting="unsafe")
    labels[:-1], labels[cu_seqlens[-1] :], labels[cu_seqlens[1:] - 1] = tokens[1:], IGNORE_INDEX, IGNORE_INDEX
    return PackedBatch(
        tokens,
        labels,
        cu_seqlens if cu_seqlens[-1] == length else np.append(cu_seqlens, length),
        np.broadcast_to(np.int32(source_id), length),
    )


def mask_prompts(row: PackedBatch, pieces: Iterable[tuple[int, int]]) -> PackedBatch:
    """Each piece of a document is its length, and how many of its first tokens belong to the prompt."""
    start = 0
    for length, given in pieces:
        if given > 0:
            row.labels[max(start - 1, 0) : start + min(given, length) - 1] = IGNORE_INDEX
        start += length
    return row


def is_repetitive(tokens: np.ndarray, rule: InstanceFilter) -> bool:
    """Whether some pattern of up to `max_period` tokens stands `repeats` times in a row."""
    for period in range(1, rule.max_period + 1):
        breaks = np.flatnonzero(tokens[period:] != tokens[:-period])
        longest_run = np.diff(breaks, prepend=-1, append=len(tokens) - period).max() - 1
        if longest_run >= period * (rule.repeats - 1):
            return True
    return False


def filtered(row: PackedBatch) -> PackedBatch:
    """As in OLMo-core, a filtered sequence teaches nothing, but all of its tokens stay in the divisor."""
    return PackedBatch(
        row.tokens, np.full_like(row.labels, IGNORE_INDEX), row.cu_seqlens, row.source_ids, len(row.tokens)
    )


def scoring_rows(documents: Sequence[np.ndarray], prompts: Sequence[int], length: int) -> list[PackedBatch]:
    """Each document on its own, in pieces of at most `length` tokens. A token's source id is its document's number."""
    packed, rows = best_fit(np.array([len(document) for document in documents], np.int64), length), []
    for sequence in range(packed.sequences):
        own = [(packed.document[n], packed.offset[n], packed.length[n]) for n in packed.rows_of(sequence)]
        row = make_batch([documents[number][at : at + size] for number, at, size in own], length, 0)
        numbers, _, sizes = np.transpose(own)
        row = replace(row, source_ids=np.pad(np.repeat(numbers, sizes), (0, length - sizes.sum())))
        rows.append(mask_prompts(row, ((size, prompts[number] - at) for number, at, size in own)))
    return rows
