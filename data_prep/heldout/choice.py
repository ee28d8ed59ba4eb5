"""Choosing a source's held-out documents by content, so that no seed, order or sharding changes them."""

from collections.abc import Iterable

import numpy as np

DEFAULT_SHARE = 0.01
DEFAULT_LIMIT = 200_000


def choose_held_out(parts: Iterable[tuple[np.ndarray, np.ndarray]], total: int, wanted: int | None) -> np.ndarray:
    """The lowest content hashes that make up `wanted` tokens, within half of the source.

    Copies of a document share its hash, so they are all held out with it.
    """
    wanted = min(max(int(total * DEFAULT_SHARE), 1), DEFAULT_LIMIT) if wanted is None else wanted
    hashes, lengths, copies = np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.int64)
    for more_hashes, more_lengths in parts:
        usable = (more_lengths > 1) & (more_lengths <= total / 2)
        hashes, first, group = np.unique(np.append(hashes, more_hashes[usable]), return_index=True, return_inverse=True)
        lengths = np.append(lengths, more_lengths[usable])[first]
        copies = np.bincount(group, np.append(copies, np.ones(usable.sum()))).astype(np.int64)
        needed = np.cumsum(lengths) - lengths < wanted
        hashes, lengths, copies = hashes[needed], lengths[needed], copies[needed]
    return hashes[np.cumsum(lengths * copies) <= total / 2]
