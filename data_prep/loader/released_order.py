"""How the first release ordered a source for a later stage: by whole blocks, the least read first.

A stage that it started goes on in that order, so that its batches stay what they were.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BlockProgress:
    """How much of each block of a source a lineage has read."""

    epochs: np.ndarray
    originals: np.ndarray
    """Where each of those blocks starts in the source, and where the last ends."""

    def over(self, originals: np.ndarray) -> "BlockProgress":
        """For another build of the source, with other documents taken out. A block counts as its most read part."""
        if np.array_equal(originals, self.originals):
            return self
        edges = np.union1d(self.originals, originals)[:-1]
        old, new = (np.searchsorted(own[1:-1], edges, side="right") for own in (self.originals, originals))
        epochs = np.zeros(len(originals) - 1)
        np.maximum.at(epochs, new, self.epochs[old])
        return BlockProgress(epochs, originals)

    @staticmethod
    def merged(lineages: list["BlockProgress"]) -> "BlockProgress":
        originals = lineages[0].originals
        return BlockProgress(np.max([one.over(originals).epochs for one in lineages], axis=0), originals)
