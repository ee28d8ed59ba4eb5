"""A table from 64-bit hashes to rows, made for scans in which almost every query misses."""

import numpy as np

from data_prep.shards.indexed_dataset import Ints


class Lookup:
    """Finds the rows of `hashes` [rows] uint64 that equal a query. Several rows may have one hash."""

    def __init__(self, hashes: np.ndarray) -> None:
        bucket_bits = max(len(hashes).bit_length(), 10)
        self.order = np.argsort(hashes, kind="stable")
        """[rows]: the row of each of the sorted hashes."""
        self.hashes = hashes[self.order]
        """[rows]: the hashes, sorted."""
        is_present = np.zeros(32 << bucket_bits, bool)
        is_present[hashes & np.uint64(len(is_present) - 1)] = True
        self.bit_filter = np.packbits(is_present, bitorder="little")
        """A bit for each value of a hash's low bits, set if some row has it. It turns away at least 31 misses in 32."""
        buckets = (self.hashes >> np.uint64(64 - bucket_bits)).astype(np.int64)
        bucket_sizes = np.bincount(buckets, minlength=1 << bucket_bits)
        self.bucket_starts = np.append(0, np.cumsum(bucket_sizes)).astype(np.int32)
        """[buckets + 1]: for each value of a hash's high bits, where the sorted hashes with that value start."""

    def find(self, hashes: np.ndarray) -> tuple[Ints, Ints]:
        """Every match of the queries `hashes` [queries], in their order: the query's index, and the row [matches]."""
        from data_prep.text import hash_kernels

        queries, sorted_rows = hash_kernels.find_hashes(hashes, self.bit_filter, self.bucket_starts, self.hashes)
        return queries, self.order[sorted_rows]
