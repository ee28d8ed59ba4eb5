"""The difference between two models in one metric, with a confidence interval. Either side may have several seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from evals.stats.intervals import CONFIDENCE, gains_in
from evals.stats.metric import Metric

Variance = tuple[float, float]
"""An estimated variance and its degrees of freedom."""


@dataclass(frozen=True)
class Difference:
    value: float
    """The second side's mean over its seeds, less the first's."""
    margin: float | None
    """Half of the interval's width. None if no noise can be estimated, as for two totals without items."""


def mean_variance(values: np.ndarray, weights: np.ndarray) -> Variance:
    """Returns the variance of a weighted sum of sampled values. With equal weights it is that of Student's t test.

    A few long documents can carry most of a loss. So each deviation is corrected for its own pull on the mean, and
    the degrees of freedom are those of the effective number of items.
    """
    shares = weights / weights.sum()
    deviations = values - values @ shares
    variance = np.sum(np.square(weights * deviations) / (1 - shares))
    return float(variance), max(1 / float(np.square(shares).sum()) - 1, 1)


def item_variances(values: np.ndarray, layout: Metric, extremes: tuple[int, int] | None) -> Iterator[Variance]:
    """Yields each set's part of the variance of the weighted sum of `values`, [items].

    With `extremes`, the values are counts of right answers or their differences, and one item of each extreme is
    added, as in the intervals of Agresti and Caffo and of Bonett and Price. Otherwise a set on which two models
    happen to agree throughout would seem to have no noise.
    """
    for set_number in range(layout.sets.max() + 1):
        in_set = (layout.sets == set_number) & (layout.weights > 0)
        set_values = values[in_set]
        weights = layout.weights[in_set]
        if extremes:
            set_values = np.append(set_values, extremes)
            weights = np.append(weights, [weights.mean()] * len(extremes))
        yield mean_variance(set_values, weights)


def has_items(metric: Metric) -> bool:
    return bool(np.bincount(metric.sets, metric.weights > 0).min() > 1)


def mean_items(seeds: Sequence[Metric]) -> np.ndarray:
    return np.mean([metric.items for metric in seeds], axis=0)


def seed_variances(*sides: Sequence[Metric]) -> list[Variance]:
    return [
        (float(np.var([metric.value for metric in seeds], ddof=1)) / len(seeds), len(seeds) - 1)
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


def margin_of(parts: Sequence[Variance]) -> float | None:
    """Returns half of the t interval for a sum of independent errors, or None if none is known."""
    if not parts:
        return None
    variances, dofs = np.array(parts).T
    if not (total := variances.sum()):
        return 0.0
    # Imported late, since every command loads this module.
    from scipy.special import stdtrit

    satterthwaite_dof = 1 / np.sum(np.square(variances / total) / dofs)
    return float(stdtrit(satterthwaite_dof, (1 + CONFIDENCE) / 2) * np.sqrt(total))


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
    if not (paired and shares_seeds and len(first) > 1):
        return Difference(value, margin_of([*seed_variances(first, second), *from_items]))
    values = np.array([[metric.items for metric in seeds] for seeds in (first, second)])
    margins = gains_in(values, first[0], comparisons=1).margin
    assert margins is not None
    # That interval takes part of the items' noise from the seeds' totals, and has no width if those agree by chance.
    return Difference(value, max(float(margins[0]), margin_of(from_items) or 0.0))


def own_margin(metric: Metric) -> float | None:
    """Returns half the width of the interval of one model's value, over the choice of items. None without items."""
    if not has_items(metric):
        return None
    return margin_of(list(item_variances(metric.items, metric, (0, 1) if are_binary([metric]) else None)))
