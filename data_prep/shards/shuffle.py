"""Seeded permutations that never change.

NumPy's generators may change between releases, and a resumed run must read the same batches.
"""

from typing import Any

import numpy as np

from data_prep.shards.indexed_dataset import Ints
from midtrain_common.files import digest


def noise(numbers: Ints, *key: Any) -> np.ndarray:
    """Returns a distinct pseudo-random uint64 for each number: SplitMix64, seeded by `key`, which is any JSON."""
    state = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(int(digest(key), 16))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state ^ (state >> np.uint64(31))


def permutation(count: int, *key: Any) -> Ints:
    """Returns the permutation of `range(count)` that `key` selects."""
    return np.argsort(noise(np.arange(count), *key))
