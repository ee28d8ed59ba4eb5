"""A model's score on some items, kept item by item so that comparisons can estimate its noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from midtrain_common.files import Json


@dataclass(frozen=True)
class Metric:
    """A weighted mean of per-item values, such as a loss or an accuracy. Experiments and guards judge by these."""

    higher_is_better: bool
    items: np.ndarray
    """[items]: the value of each document or question."""
    weights: np.ndarray
    """[items], summing to one."""
    sets: np.ndarray
    """[items]: the number of the loss set or task that each item was sampled from."""

    @property
    def value(self) -> float:
        return float(self.items @ self.weights)

    @property
    def has_items(self) -> bool:
        """Whether every set has several items. One that gave only its total has unknown item noise."""
        return bool(np.bincount(self.sets).min() > 1)

    @staticmethod
    def mean_of(results: Sequence[Json], total_key: str, higher_is_better: bool = True) -> "Metric":
        """Returns the plain mean of score files' contents, each of which is one set.

        A result may have `items` and their `weights`. One without counts as a single item, `result[total_key]`.
        """
        items = []
        weights = []
        for result in results:
            set_items = np.array(result.get("items") or [result[total_key]], float)
            set_weights = np.array(result.get("weights") or np.ones(len(set_items)), float)
            items.append(set_items)
            weights.append(set_weights / set_weights.sum())
        sets = np.repeat(np.arange(len(results)), [len(set_items) for set_items in items])
        return Metric(higher_is_better, np.concatenate(items), np.concatenate(weights) / len(results), sets)

    def rise_over(self, other: "Metric") -> "Metric":
        """Returns, item by item, how far this lies above another metric of the same items."""
        return Metric(True, self.items - other.items, self.weights, self.sets)

    @staticmethod
    def blend(metrics: Sequence["Metric"], shares: Sequence[float]) -> "Metric":
        """Returns the weighted mean of metrics that all run in one direction. Their sets stay apart."""
        weights = []
        sets = []
        first_set = 0
        for metric, share in zip(metrics, shares, strict=True):
            weights.append(metric.weights * share / sum(shares))
            sets.append(metric.sets + first_set)
            first_set += metric.sets.max() + 1
        items = np.concatenate([metric.items for metric in metrics])
        return Metric(metrics[0].higher_is_better, items, np.concatenate(weights), np.concatenate(sets))
