"""The difference between two models in one metric, with a confidence interval. Either side may have several seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evals.stats.intervals import gains_in
from evals.stats.margins import Variance, item_variances, joint_margin, margin_of
from evals.stats.metric import Metric


@dataclass(frozen=True)
class Difference:
    value: float
    """The second side's mean over its seeds, less the first's."""
    margin: float | None
    """Half of the interval's width. None if no noise can be estimated, as for two totals without items."""


def has_items(metric: Metric) -> bool:
    return bool(np.bincount(metric.sets, metric.weights > 0).min() > 1)


def mean_items(seeds: Sequence[Metric]) -> np.ndarray:
    return np.mean([metric.items for metric in seeds], axis=0)


def seed_variances(*sides: Sequence[Metric]) -> list[Variance]:
    return [
        (np.array([metric.value for metric in seeds]).var(ddof=1) / len(seeds), len(seeds) - 1)
        for seeds in sides
        if len(seeds) > 1
    ]


def are_binary(*sides: Sequence[Metric]) -> bool:
    return all(np.isin(metric.items, (0, 1)).all() for seeds in sides for metric in seeds)


def sampling_variances(first: Sequence[Metric], second: Sequence[Metric], paired: bool) -> list[Variance]:
    """Returns the parts of the difference's variance that come from the choice of items."""
    if not (has_items(first[0]) and has_items(second[0])):
        return []
    is_binary = are_binary(first, second)
    if paired:
        return list(item_variances(mean_items(second) - mean_items(first), first[0], (-1, 1) if is_binary else None))
    extremes = (0, 1) if is_binary else None
    return [part for seeds in (first, second) for part in item_variances(mean_items(seeds), seeds[0], extremes)]


def difference(
    first: Sequence[Metric], second: Sequence[Metric], paired: bool, shares_seeds: bool = False
) -> Difference:
    """Returns `second` less `first`, with a t interval. Each side has one metric for each of its seeds.

    `paired` says that both sides were scored on the same items. With `shares_seeds` they also have the same seeds in
    the same order, and the interval is the one that an experiment with these two arms would have, or that of the
    items alone if it is wider.
    """
    value = float(np.mean([metric.value for metric in second]) - np.mean([metric.value for metric in first]))
    from_items = sampling_variances(first, second, paired)
    if paired and shares_seeds and len(first) > 1:
        values = np.array([[metric.items for metric in seeds] for seeds in (first, second)])
        margins = gains_in(values, first[0], comparisons=1).margin
        assert margins is not None
        return Difference(value, float(max(margins[0], margin_of(from_items))))
    from_seeds = seed_variances(first, second)
    if not (from_seeds or from_items):
        return Difference(value, None)
    return Difference(value, float(joint_margin(from_seeds, from_items)))


def own_margin(metric: Metric) -> float | None:
    """Returns half the width of the interval of one model's value, over the choice of items. None without items."""
    if not has_items(metric):
        return None
    return float(margin_of(list(item_variances(metric.items, metric, (0, 1) if are_binary([metric]) else None))))
