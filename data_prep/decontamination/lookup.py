"""A table from hashes to rows, made for scans in which almost every hash misses."""

import numpy as np

from data_prep.shards.indexed_dataset import Ints


class Lookup:
    def __init__(self, hashes: np.ndarray) -> None:
        self.order = np.argsort(hashes, kind="stable")
        self.hashes, bits = hashes[self.order], max(len(hashes).bit_length(), 10)
        maybe = np.zeros(32 << bits, bool)
        maybe[hashes & np.uint64(len(maybe) - 1)] = True
        self.maybe = np.packbits(maybe, bitorder="little")
        slots = (self.hashes >> np.uint64(64 - bits)).astype(np.int64)
        self.directory = np.append(0, np.cumsum(np.bincount(slots, minlength=1 << bits))).astype(np.int32)

    def find(self, hashes: np.ndarray) -> tuple[Ints, Ints]:
        """Every pair of an asked hash and a row that has it, as their two numbers."""
        from data_prep.text import kernels

        asked, places = kernels.look_up(hashes, self.maybe, self.directory, self.hashes)
        return asked, self.order[places]
