"""Which pairs of sources conflict: the cosines between their gradients, with the noise of independent batches."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from evals.stats.margins import margin_of
from evals.stats.records import SourcePair


def inverse_norms(first_square: float, second_square: float) -> float:
    """Returns what turns an inner product into a cosine. A gradient of zero has no direction, and so gives zero."""
    squares = first_square * second_square
    return squares**-0.5 if squares > 0 else 0.0


def repeatability(products: np.ndarray) -> float:
    """Returns the cosine between the two halves of one source's batches. `products` is [batches, batches]."""
    first, second = slice(len(products) // 2), slice(len(products) // 2, None)
    squares = products[first, first].mean(), products[second, second].mean()
    return float(products[first, second].mean() * inverse_norms(*squares))


def source_pairs(names: Sequence[str], products: np.ndarray, sketch_size: int) -> list[SourcePair]:
    """Returns every pair of sources, from the inner products of their batches' sketched gradients.

    `products` is [sources, batches, sources, batches]. An interval is that of the inner product of the two sources'
    true gradients, divided like the cosine by the measured norms. Noise lengthens those, which changes no sign.
    """
    batches = products.shape[1]
    numbers = list(combinations(range(len(names)), 2))
    pairs = []
    for first, second in numbers:
        squares = products[first, :, first].mean(), products[second, :, second].mean()
        cosines = products[first, :, second] * inverse_norms(*squares)
        cosine = float(cosines.mean())
        # Products that share a batch are not independent, so each source's batches count against the other's mean.
        from_batches = [(cosines.mean(axis).var(ddof=1) / batches, batches - 1.0) for axis in (0, 1)]
        # All batches are sketched alike, so their spread does not show this part.
        from_sketch = (np.array((1 + cosine**2) / sketch_size), np.inf)
        margin = float(margin_of([*from_batches, from_sketch], len(numbers)))
        interval = (max(cosine - margin, -1.0), min(cosine + margin, 1.0))
        sources = (names[first], names[second])
        pairs.append(SourcePair(sources=sources, cosine=cosine, interval=interval, conflict=interval[1] < 0))
    return pairs
