"""Probes: runs of words that are found in a text even after a few edits, by way of seeds that no edit has touched."""

from typing import NamedTuple

import numpy as np

from data_prep.heldout.lookup import Lookup, window_keys
from data_prep.shards.indexed_dataset import Ints

SEED = 4
"""The number of words in a seed."""


class ProbeHits(NamedTuple):
    """Where probes stand in texts. A probe may be found once by each of its seeds. Each column has shape [hits]."""

    texts: Ints
    seeds: Ints
    seed_starts: Ints
    """The text's symbol at which the seed starts."""
    starts: Ints
    """The text's symbol at which the probe starts."""
    ends: Ints


class Probes:
    """Runs of an array of symbols, which are words' hashes or a sketch of them. There is a row for each seed."""

    def __init__(self, symbols: np.ndarray, bounds: Ints, max_edits: Ints) -> None:
        self.symbols = symbols
        self.bounds = bounds
        """[seeds, 3]: the first symbol of the seed's probe, the seed's own first symbol, and the probe's end."""
        self.max_edits = max_edits
        """[seeds]: how many edits the seed's probe may have."""
        self.table = Lookup(window_keys(symbols, SEED)[bounds[:, 1]])

    def find(self, symbols: np.ndarray, offsets: Ints) -> ProbeHits:
        """Searches the texts `symbols[offsets[n] : offsets[n + 1]]`."""
        from data_prep.heldout import kernels

        texts, seed_starts, seeds = self.table.find_windows(symbols, offsets, SEED)
        bounds = np.column_stack([offsets[texts], seed_starts, offsets[texts + 1]])
        spans = kernels.align_probes(symbols, bounds, self.symbols, self.bounds[seeds], self.max_edits[seeds], SEED)
        found = np.flatnonzero(spans[:, 0] >= 0)
        return ProbeHits(texts[found], seeds[found], seed_starts[found], spans[found, 0], spans[found, 1])
