"""A mapped table from 64-bit hashes to rows, made for scans in which almost every query misses.

A hash's top bits choose a *bucket*. Each bucket has a 64-bit word of a Bloom filter, which turns away nearly all misses
with one read. A row keeps only 16 more bits of its hash, as its field `check`, so about one query in 200,000 gets a row
that is not its own. The matchers go by many rows, or compare a whole hash afterwards.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from data_prep.decontamination.storage import MAX_PARTITION_BITS, append, map_array
from data_prep.shards.indexed_dataset import Ints

ROWS_PER_BUCKET = 8
"""At most, on average."""
CACHED_BUCKETS = 1 << 15
"""A filter of so many words stays in a core's cache, so a small table takes that many."""


def write_table(
    prefix: Path, partitions: Iterable[tuple[np.ndarray, np.ndarray]], partition_bits: int, max_rows: int
) -> None:
    """Writes a table from its hashes and rows, in a partition for each value of the top `partition_bits`."""
    from data_prep.decontamination.matchers import kernels

    num_buckets = max(max_rows // ROWS_PER_BUCKET, min(4 * max_rows, CACHED_BUCKETS), 1 << MAX_PARTITION_BITS)
    bucket_bits = (num_buckets - 1).bit_length()
    buckets_per_partition = 1 << (bucket_bits - partition_bits)
    num_rows = 0
    append(prefix.with_suffix(".starts"), np.zeros(1, np.uint32))
    for hashes, rows in partitions:
        buckets = (hashes >> np.uint64(64 - bucket_bits)).astype(np.int64) % buckets_per_partition
        words = np.zeros(buckets_per_partition, np.uint64)
        np.bitwise_or.at(words, buckets, kernels.filter_bits(hashes))
        rows["check"] = kernels.check_bits(hashes)
        ends = num_rows + np.cumsum(np.bincount(buckets, minlength=buckets_per_partition))
        append(prefix.with_suffix(".filter"), words)
        append(prefix.with_suffix(".starts"), ends.astype(np.uint32))
        append(prefix.with_suffix(".rows"), rows.take(np.argsort(buckets, kind="stable")))
        num_rows += len(rows)


class HashTable:
    """A table that `write_table` wrote, with rows of type `dtype`. Several rows may have one hash."""

    def __init__(self, prefix: Path, dtype: np.dtype) -> None:
        self.rows = map_array(prefix.with_suffix(".rows"), dtype)
        self._filter = map_array(prefix.with_suffix(".filter"), np.uint64)
        self._bucket_starts = map_array(prefix.with_suffix(".starts"), np.uint32)
        self._bucket_shift = np.uint64(65 - len(self._filter).bit_length())

    def find(self, hashes: np.ndarray) -> tuple[Ints, Ints]:
        """Every match of the queries `hashes` [queries], in their order: the query's index, and the row's [matches]."""
        from data_prep.decontamination.matchers import kernels

        return kernels.find_rows(hashes, self._bucket_shift, self._filter, self._bucket_starts, self.rows["check"])
