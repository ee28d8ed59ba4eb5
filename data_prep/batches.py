"""Sequences as the model takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from data_prep.indexed import Ints
from data_prep.packing import best_fit
from recipes.training import InstanceFilter

NO_LABEL = -1


@dataclass(frozen=True)
class Row:
    """Sequences end to end. Attention and prediction never cross an edge."""

    tokens: Ints
    labels: Ints
    """The next token, or NO_LABEL."""
    edges: Ints
    """Where each segment starts, and the row's length."""
    group: Ints
    """For each token, the number of the source, or whatever else its loss is reported under."""
    weightless: int = 0
    """Tokens that count in the loss's divisor though they have no label."""

    @staticmethod
    def join(rows: Sequence["Row"]) -> "Row":
        starts = np.cumsum([0, *(len(row.tokens) for row in rows)])
        return Row(
            np.concatenate([row.tokens for row in rows]),
            np.concatenate([row.labels for row in rows]),
            np.concatenate([[0], *(row.edges[1:] + start for row, start in zip(rows, starts, strict=False))]),
            np.concatenate([row.group for row in rows]),
            sum(row.weightless for row in rows),
        )


def make_row(segments: Sequence[np.ndarray], length: int, group: int) -> Row:
    """Padding is one more segment, and has no labels."""
    edges = np.cumsum([0, *map(len, segments)])
    tokens, labels = np.zeros(length, np.int64), np.full(length, NO_LABEL)
    for segment, start in zip(segments, edges.tolist(), strict=False):
        tokens[start : start + len(segment)] = segment
        labels[start : start + len(segment) - 1] = segment[1:]
    return Row(tokens, labels, np.union1d(edges, length), np.full(length, group))


def is_repetitive(tokens: np.ndarray, rule: InstanceFilter) -> bool:
    """Whether some pattern of up to `max_period` tokens stands `repeats` times in a row."""
    for period in range(1, rule.max_period + 1):
        breaks = np.flatnonzero(tokens[period:] != tokens[:-period])
        longest_run = np.diff(breaks, prepend=-1, append=len(tokens) - period).max() - 1
        if longest_run >= period * (rule.repeats - 1):
            return True
    return False


def filtered(row: Row) -> Row:
    """As in OLMo-core, a filtered sequence teaches nothing, but all of its tokens stay in the divisor."""
    return Row(row.tokens, np.full_like(row.labels, NO_LABEL), row.edges, row.group, len(row.tokens))


def scoring_rows(documents: Iterable[np.ndarray], length: int, group: int) -> list[Row]:
    """Each document on its own, in pieces of at most `length` tokens, packed only to save time."""
    held = list(documents)
    packed = best_fit(np.array([len(document) for document in held], np.int64), length)
    pieces = [held[d][at : at + n] for d, at, n in zip(packed.document, packed.offset, packed.length, strict=True)]
    return [make_row([pieces[row] for row in packed.rows_of(n)], length, group) for n in range(packed.sequences)]
