"""Choosing a source's held-out documents by content, so that no seed, file order or sharding changes them."""

from collections.abc import Iterable

import numpy as np

DEFAULT_SHARE = 0.01
DEFAULT_MAX_TOKENS = 200_000


def choose_held_out(
    parts: Iterable[tuple[np.ndarray, np.ndarray]], source_tokens: int, holdout_tokens: int | None
) -> np.ndarray:
    """Returns the lowest document hashes that make up `holdout_tokens`, but at most half of the source, sorted.

    `parts` gives each part's hashes and lengths. Copies of a document share its hash, so they are all held out with it.
    """
    if holdout_tokens is None:
        holdout_tokens = min(max(int(source_tokens * DEFAULT_SHARE), 1), DEFAULT_MAX_TOKENS)
    hashes = np.empty(0, np.uint64)
    lengths = np.empty(0, np.int64)
    copies = np.empty(0, np.int64)
    for part_hashes, part_lengths in parts:
        usable = (part_lengths > 1) & (part_lengths <= source_tokens / 2)
        hashes, first, group = np.unique(np.append(hashes, part_hashes[usable]), return_index=True, return_inverse=True)
        lengths = np.append(lengths, part_lengths[usable])[first]
        copies = np.bincount(group, np.append(copies, np.ones(usable.sum()))).astype(np.int64)
        is_needed = np.cumsum(lengths) - lengths < holdout_tokens
        hashes = hashes[is_needed]
        lengths = lengths[is_needed]
        copies = copies[is_needed]
    return hashes[np.cumsum(lengths * copies) <= source_tokens / 2]
