"""Counting, in arrays of 64-bit hashes, how many items share a text."""

from collections.abc import Iterable

import numpy as np
import xxhash

from data_prep.shards.indexed_dataset import Ints
from data_prep.text.hashing import mix_bits


def text_hash(text: str) -> int:
    """A hash of a text exactly as it is written."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def text_hashes(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(text_hash, texts), np.uint64)


def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[rows] uint64: a hash of each pair of a hash in `first` [rows] and any integer in `second` [rows]."""
    return first + mix_bits(second.astype(np.uint64))


def first_indices(keys: np.ndarray) -> Ints:
    """The index of the first occurrence of each distinct key, in the order of the keys' values."""
    return np.unique(keys, return_index=True)[1]


def count_holders(keys: np.ndarray, holders: np.ndarray) -> np.ndarray:
    """[rows] uint32: for each of `keys` [rows], how many different `holders` [rows] the rows with that key have."""
    order = np.argsort(keys)
    equals_next = np.diff(keys[order]) == 0
    # Most keys occur once, and need no second sort.
    repeated = order[np.append(equals_next, False)[: len(keys)] | np.append(False, equals_next)[: len(keys)]]
    counts = np.ones(len(keys), np.uint32)
    if len(repeated):
        groups = np.cumsum(np.append(False, np.diff(keys[repeated]) != 0))
        once_per_holder = first_indices(paired(keys[repeated], holders[repeated]))
        counts[repeated] = np.bincount(groups[once_per_holder], minlength=groups[-1] + 1)[groups]
    return counts
