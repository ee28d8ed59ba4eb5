"""What the first release (0.1.0) knew of a lineage's reading: a fractional count of epochs for each block.

It ordered a source for a later stage by whole blocks, the least read first. A stage that it started goes on in that
order, so that its batches stay what they were.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BlockProgress:
    """How much of each block of a source a lineage has read."""

    epochs: np.ndarray
    """The tokens read of each block, divided by its size, [blocks]."""
    originals: np.ndarray
    """The `block_originals` [blocks + 1] of the build that was read."""

    def for_blocks(self, originals: np.ndarray) -> "BlockProgress":
        """Returns the progress over another build's blocks. Each takes the highest count of those that it overlaps."""
        if np.array_equal(originals, self.originals):
            return self
        edges = np.union1d(self.originals, originals)[:-1]
        old_blocks = np.searchsorted(self.originals[1:-1], edges, side="right")
        new_blocks = np.searchsorted(originals[1:-1], edges, side="right")
        epochs = np.zeros(len(originals) - 1)
        np.maximum.at(epochs, new_blocks, self.epochs[old_blocks])
        return BlockProgress(epochs, originals)

    @staticmethod
    def merged(ingredients: list["BlockProgress"]) -> "BlockProgress":
        """Returns a soup's progress: for each block, the most that any ingredient read."""
        originals = ingredients[0].originals
        epochs = [ingredient.for_blocks(originals).epochs for ingredient in ingredients]
        return BlockProgress(np.max(epochs, axis=0), originals)
