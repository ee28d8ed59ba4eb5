"""Choosing a source's held-out documents by content, so that no seed, file order or sharding changes them.

Documents are taken in the order of their hash until the amount is reached. One that would overshoot is passed over.
"""

from typing import NamedTuple

import numpy as np

from data_prep.shards.indexed_dataset import Ints

DEFAULT_SHARE = 0.01
DEFAULT_MAX_TOKENS = 200_000
MAX_OVERSHOOT = 1.25
"""The held-out documents have at most this many times the tokens that were asked for."""
MIN_FILL = 0.75
"""If whole documents give less than this share of them, the start of a longer one makes up the rest."""
MIN_LIMIT = 512
"""A held-out part of this many tokens is never too large, however few were asked for."""


class HeldOutChoice(NamedTuple):
    """The documents that are kept out of training, each with all of its copies."""

    hashes: np.ndarray
    """[documents] uint64, sorted."""
    cut: tuple[int, int] | None = None
    """The hash of the one, if any, of which the held-out shard has only the start, and that start's tokens."""


def amount_of(holdout_tokens: int | None, source_tokens: int) -> int:
    """Returns how many tokens a source is to hold out."""
    default = min(max(int(source_tokens * DEFAULT_SHARE), 1), DEFAULT_MAX_TOKENS)
    return default if holdout_tokens is None else holdout_tokens


def may_be_chosen(
    hashes: np.ndarray, lengths: Ints, holdout_tokens: int | None, min_source_tokens: int = 0
) -> np.ndarray:
    """Returns which of some documents [documents] may be chosen, whatever other documents their source has.

    The choice among these is the choice among all, so this may be applied to each part, and again to their results.
    A document is out once those before it that are no longer make up the amount: if it fits, so did they. Far fewer
    stay if the source is known to have `min_source_tokens`, since short documents are then sure to fit.
    """
    amount = DEFAULT_MAX_TOKENS if holdout_tokens is None else holdout_tokens
    distinct, first = np.unique(hashes, return_index=True)
    lengths = lengths[first].astype(np.int64)
    sure_to_fit = min((MAX_OVERSHOOT - 1) * amount_of(holdout_tokens, min_source_tokens), min_source_tokens / 2)
    sure_tokens = lengths * ((lengths > 1) & (lengths <= sure_to_fit))
    waiting = np.flatnonzero((lengths > 1) & (np.cumsum(sure_tokens) - sure_tokens < amount))
    kept = waiting[:0]
    while len(waiting):
        count = int(np.searchsorted(np.cumsum(lengths[waiting]), amount)) + 1
        kept = np.append(kept, waiting[:count])
        waiting = waiting[count:]
        ascending = np.sort(lengths[kept])
        if len(waiting):
            waiting = waiting[lengths[waiting] < ascending[np.searchsorted(np.cumsum(ascending), amount)]]
    return np.isin(hashes, distinct[kept])


def choose(
    hashes: np.ndarray, lengths: Ints, source_tokens: int, holdout_tokens: int | None, as_released: bool = False
) -> HeldOutChoice:
    """Returns about `holdout_tokens`, but at most half of the source, from the documents that `may_be_chosen`.

    Copies of a document share its hash, and each has a row. With `as_released`, any overshoot is allowed.
    """
    holdout_tokens = amount_of(holdout_tokens, source_tokens)
    half = source_tokens / 2
    is_usable = (lengths > 1) & (lengths <= half)
    hashes, first, copies = np.unique(hashes[is_usable], return_index=True, return_counts=True)
    lengths = lengths[is_usable][first].astype(np.int64)

    limit = np.inf if as_released else max(MAX_OVERSHOOT * holdout_tokens, MIN_LIMIT)
    is_taken = np.zeros(len(hashes), bool)
    total = 0
    for index, length in enumerate(lengths.tolist()):
        if total >= holdout_tokens:
            break
        if total + length <= limit:
            is_taken[index] = True
            total += length
    order = np.flatnonzero(is_taken)
    shortest_left = None
    if total < MIN_FILL * holdout_tokens and not is_taken.all():
        # All of that document is kept from training, since the rest of a book gives its start away.
        shortest_left = np.flatnonzero(~is_taken)[np.argmin(lengths[~is_taken])]
        order = np.append(order, shortest_left)
    order = order[np.cumsum(lengths[order] * copies[order]) <= half]
    if shortest_left is None or shortest_left not in order:
        return HeldOutChoice(hashes[order])
    tokens = min(max(holdout_tokens, MIN_LIMIT) - total, int(lengths[shortest_left]))
    return HeldOutChoice(np.sort(hashes[order]), (int(hashes[shortest_left]), tokens))
