"""The gains of arms over one shared control, with confidence intervals that hold for all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evals.stats.metric import Metric
from midtrain_common.errors import MidtrainError

CONFIDENCE = 0.95
MIN_VARIANCE = np.finfo(float).tiny ** 0.25
"""It keeps the ratios of variances defined when all models score exactly the same."""


@dataclass(frozen=True)
class Gains:
    """A comparison of arms with the control. Each array is [arms - 1], for the arms after the control."""

    gain: np.ndarray
    """Above zero is better, so for a loss it is a fall."""
    margin: np.ndarray | None
    """Half of the interval's width. None with one seed, when the noise between seeds is unknown."""
    seed_sd: float | None
    """The standard deviation of one run's value between seeds, pooled across arms. None with one seed."""
    item_se: np.ndarray
    """The gain's standard error from the choice of items."""


def seed_residuals(values: np.ndarray) -> np.ndarray:
    """Returns `values`, [arms, seeds, items], less the mean effects of each arm and each seed.

    A seed's own effect is no noise in a comparison, because its arms share a parent and the anchor's order.
    """
    values = values - values.mean(0, keepdims=True)
    return values - values.mean(1, keepdims=True)


def sampling_variance(values: np.ndarray, layout: Metric) -> np.ndarray:
    """Returns the variance, [...], of the weighted sum of `values`, [..., items], had each set drawn other items.

    `layout` gives the items' weights and sets.
    """
    variance = np.zeros(values.shape[:-1])
    for set_number in range(layout.sets.max() + 1):
        in_set = layout.sets == set_number
        weights = layout.weights[in_set]
        count = len(weights)
        if count > 1:
            set_values = values[..., in_set]
            deviations = set_values - (set_values @ weights / weights.sum())[..., None]
            variance += np.square(deviations) @ np.square(weights) * count / (count - 1)
    return variance


def gains_in(values: np.ndarray, layout: Metric, comparisons: int) -> Gains:
    """Returns the gains in `values`, [arms, seeds, items], where the control comes first and higher is better.

    The intervals are t intervals over seed noise and item noise, and hold for that many `comparisons` together.
    """
    arms, seeds, items = values.shape
    differences = (values[1:] - values[:1]).mean(1)
    gain = differences @ layout.weights
    item_variance = sampling_variance(differences, layout)
    if seeds == 1:
        return Gains(gain, margin=None, seed_sd=None, item_se=np.sqrt(item_variance))

    seed_dof = (arms - 1) * (seeds - 1)
    residuals = seed_residuals(values)
    run_variance = float(np.square(residuals @ layout.weights).sum()) / seed_dof
    seed_variance = 2 * run_variance / seeds
    # Part of the items' variance comes from the seed, and is in `seed_variance` already.
    counted_twice = 2 * sampling_variance(residuals, layout).sum() / seed_dof / seeds
    item_variance = (item_variance - counted_twice).clip(min=0)
    variance = seed_variance + item_variance + MIN_VARIANCE
    # Satterthwaite's degrees of freedom, and Bonferroni's share of the risk.
    inverse_dof = (seed_variance / variance) ** 2 / seed_dof + (item_variance / variance) ** 2 / max(items - 1, 1)
    dof = 1 / np.maximum(inverse_dof, 1e-6)
    # Imported late, since every command and every data job loads this module.
    from scipy.special import stdtrit

    margin = stdtrit(dof, 1 - (1 - CONFIDENCE) / 2 / comparisons) * np.sqrt(variance)
    return Gains(gain, margin, seed_sd=run_variance**0.5, item_se=np.sqrt(item_variance))


def compare(metrics: Sequence[Sequence[Metric]], comparisons: int) -> Gains:
    """Returns the arms' gains. `metrics` is [arms][seeds] with the control first, and all are of the same items."""
    layout = metrics[0][0]
    if any(not np.array_equal(metric.sets, layout.sets) for seeds in metrics for metric in seeds):
        raise MidtrainError("the models were scored on different numbers of items, so they cannot be compared.")
    values = np.array([[metric.items for metric in seeds] for seeds in metrics])
    return gains_in(values if layout.higher_is_better else -values, layout, comparisons)
