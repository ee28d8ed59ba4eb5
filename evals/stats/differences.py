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


def variances_of(first: Sequence[Metric], second: Sequence[Metric], paired: bool) -> Iterator[Variance]:
    """Yields the independent parts of the difference's variance: from the seeds, and from the choice of items."""
    sides = (first, second)
    for seeds in sides:
        if len(seeds) > 1:
            yield float(np.var([metric.value for metric in seeds], ddof=1)) / len(seeds), len(seeds) - 1
    if not all(has_items(seeds[0]) for seeds in sides):
        return
    is_binary = all(np.isin(metric.items, (0, 1)).all() for seeds in sides for metric in seeds)
    if paired:
        yield from item_variances(mean_items(second) - mean_items(first), first[0], (-1, 1) if is_binary else None)
    else:
        for seeds in sides:
            yield from item_variances(mean_items(seeds), seeds[0], (0, 1) if is_binary else None)


def difference(
    first: Sequence[Metric], second: Sequence[Metric], paired: bool, shares_seeds: bool = False
) -> Difference:
    """Returns `second` less `first`, with a t interval. Each side has one metric for each of its seeds.

    `paired` says that both sides were scored on the same items. With `shares_seeds` they also have the same seeds in
    the same order, and the interval is the one that an experiment with these two arms would have.
    """
    value = float(np.mean([metric.value for metric in second]) - np.mean([metric.value for metric in first]))
    if paired and shares_seeds and len(first) > 1:
        values = np.array([[metric.items for metric in seeds] for seeds in (first, second)])
        margins = gains_in(values, first[0], comparisons=1).margin
        assert margins is not None
        return Difference(value, float(margins[0]))
    return Difference(value, margin_from(list(variances_of(first, second, paired))))


def own_margin(metric: Metric) -> float | None:
    """Returns half the width of the interval of one model's value, over the choice of items. None without items."""
    if not has_items(metric):
        return None
    is_binary = np.isin(metric.items, (0, 1)).all()
    return margin_from(list(item_variances(metric.items, metric, (0, 1) if is_binary else None)))


def margin_from(parts: Sequence[Variance]) -> float | None:
    """Returns half the width of the t interval of a sum of independent parts."""
    if not parts:
        return None
    variances, dofs = np.array(parts).T
    if not (total := variances.sum()):
        return 0.0
    # Imported late, since every command loads this module.
    from scipy.special import stdtrit

    satterthwaite_dof = 1 / np.sum(np.square(variances / total) / dofs)
    return float(stdtrit(satterthwaite_dof, (1 + CONFIDENCE) / 2) * np.sqrt(total))
