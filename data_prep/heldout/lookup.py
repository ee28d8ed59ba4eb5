"""A table from 64-bit keys to rows, made for scans in which almost every query misses."""

import numpy as np

from data_prep.shards.indexed_dataset import Ints, narrowed

BUCKETS_PER_WORD_BITS = 1
"""A word of the filter serves 2 to the power of this many buckets."""
MIN_BUCKET_BITS = 12


def window_keys(symbols: np.ndarray, size: int) -> np.ndarray:
    """[symbols] uint64: the key of the `size` symbols that start at each, as `Lookup.find_windows` computes it."""
    from data_prep.heldout import kernels

    return kernels.window_keys(symbols, size)


class Lookup:
    """Finds the rows of `keys` [rows] uint64 that equal a query. Several rows may have one key."""

    def __init__(self, keys: np.ndarray) -> None:
        from data_prep.heldout import kernels

        bucket_bits = max(len(keys).bit_length(), MIN_BUCKET_BITS)
        self.order = narrowed(np.argsort(keys, kind="stable"))
        """[rows]: the row of each of the sorted keys."""
        self.keys = keys[self.order]
        """[rows]: the keys, sorted."""
        self._bucket_shift = np.uint64(64 - bucket_bits)
        bucket_sizes = np.bincount((self.keys >> self._bucket_shift).astype(np.int64), minlength=1 << bucket_bits)
        self._bucket_starts = np.append(0, np.cumsum(bucket_sizes)).astype(np.int32)
        """[buckets + 1]: for each value of a key's high bits, where the sorted keys with that value start."""
        self._filter_shift = np.uint64(64 - bucket_bits + BUCKETS_PER_WORD_BITS)
        self._filter = kernels.make_filter(self.keys, self._filter_shift)
        """A Bloom filter, which turns away over 99 misses in 100 with one read."""

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: np.ndarray) -> tuple[Ints, Ints]:
        """Every match of the queries `keys` [queries], in their order: the query's index, and the row [matches]."""
        from data_prep.heldout import kernels

        tables = (self._filter, self._filter_shift, self._bucket_starts, self._bucket_shift, self.keys)
        found, firsts, counts = kernels.find_keys(np.ascontiguousarray(keys), *tables)
        sorted_rows = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        return np.repeat(found, counts), self.order[sorted_rows].astype(np.int64)

    def has(self, keys: np.ndarray) -> np.ndarray:
        """[queries] bool"""
        return np.bincount(self.find(keys)[0], minlength=len(keys)) > 0

    def find_windows(self, symbols: np.ndarray, offsets: Ints, size: int) -> tuple[Ints, Ints, Ints]:
        """Every match of `size` symbols in a row of one text, in their order: the text, the first symbol and the row.

        Text n is `symbols[offsets[n] : offsets[n + 1]]`, and the first starts at 0.
        """
        from data_prep.heldout import kernels

        searched = symbols[: offsets[-1] if len(self) else 0]
        starts, keys = kernels.filter_windows(searched, size, self._filter, self._filter_shift)
        hits, rows = self.find(keys)
        starts = starts[hits]
        texts = np.searchsorted(offsets, starts, side="right") - 1
        is_in_one_text = starts + size <= offsets[texts + 1]
        return texts[is_in_one_text], starts[is_in_one_text], rows[is_in_one_text]
