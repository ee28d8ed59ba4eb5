"""A figure that experiments and guards go by, with the items that it is a weighted sum of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from midtrain_common.files import Json


@dataclass(frozen=True)
class Metric:
    higher_is_better: bool
    items: np.ndarray
    weights: np.ndarray
    """They sum to one."""
    sets: np.ndarray
    """For each item, the number of the set or task that it is a sample of."""

    @property
    def value(self) -> float:
        return float(self.items @ self.weights)

    @property
    def has_items(self) -> bool:
        """False if some set gave only its total, so that its item noise is unknown."""
        return bool(np.bincount(self.sets).min() > 1)

    @staticmethod
    def mean_of(results: Sequence[Json], key: str, higher_is_better: bool = True) -> "Metric":
        """Each result counts equally. One without `items` counts as a single item."""
        items = [np.array(one.get("items") or [one[key]], float) for one in results]
        weights = [
            np.array(one.get("weights") or [1] * len(own), float) for one, own in zip(results, items, strict=True)
        ]
        shares = np.concatenate([own / own.sum() for own in weights]) / len(results)
        sets = np.repeat(np.arange(len(results)), [len(own) for own in items])
        return Metric(higher_is_better, np.concatenate(items), shares, sets)

    def rise_over(self, other: "Metric") -> "Metric":
        """Item by item, how far it lies above another reading of the same items."""
        return Metric(True, self.items - other.items, self.weights, self.sets)

    @staticmethod
    def blend(readings: Sequence["Metric"], shares: Sequence[float]) -> "Metric":
        firsts = np.cumsum([0, *(one.sets.max() + 1 for one in readings)])
        return Metric(
            readings[0].higher_is_better,
            np.concatenate([one.items for one in readings]),
            np.concatenate([one.weights * share / sum(shares) for one, share in zip(readings, shares, strict=True)]),
            np.concatenate([one.sets + first for one, first in zip(readings, firsts, strict=False)]),
        )
