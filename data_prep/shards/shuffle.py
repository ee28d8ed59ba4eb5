"""Keyed orders. NumPy's generators may change between releases, and a resumed run must read the same batches."""

from typing import Any

import numpy as np

from data_prep.shards.indexed_dataset import Ints
from midtrain_common.files import digest


def noise(numbers: Ints, *key: Any) -> np.ndarray:
    """A different 64-bit value for each number: SplitMix64, seeded by the key."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(int(digest(key), 16))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(multiplier)
    return mixed ^ (mixed >> np.uint64(31))


def permutation(count: int, *key: Any) -> Ints:
    return np.argsort(noise(np.arange(count), *key))
