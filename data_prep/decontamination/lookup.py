"""A table from hashes to rows, made for scans in which almost every hash misses."""

import numpy as np

from data_prep.indexed import Ints


class Lookup:
    def __init__(self, hashes: np.ndarray) -> None:
        self.order = np.argsort(hashes, kind="stable")
        self.hashes = hashes[self.order]
        self.shift = np.uint64(64 - min(max((16 * len(hashes)).bit_length(), 16), 28))
        self.maybe = np.zeros(1 << (64 - int(self.shift)), bool)
        self.maybe[hashes >> self.shift] = True

    def find(self, hashes: np.ndarray) -> tuple[Ints, Ints]:
        """Every pair of an asked hash and a row that has it, as their two numbers."""
        asked = np.flatnonzero(self.maybe[hashes >> self.shift])
        low = np.searchsorted(self.hashes, hashes[asked])
        counts = np.searchsorted(self.hashes, hashes[asked], side="right") - low
        rows = np.arange(counts.sum()) + np.repeat(low - (np.cumsum(counts) - counts), counts)
        return np.repeat(asked, counts), self.order[rows]
