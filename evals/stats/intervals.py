"""The gains of arms over one shared control, with confidence intervals that hold for all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evals.stats.margins import item_variances, joint_margin, normal_margin, total_variance
from evals.stats.metric import Metric
from midtrain_common.errors import MidtrainError

MIN_MARGIN = 1e-30
"""It keeps a difference of exactly zero from being shown to lie on either side of zero."""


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


def gains_in(values: np.ndarray, layout: Metric, comparisons: int) -> Gains:
    """Returns the gains in `values`, [arms, seeds, items], where the control comes first and higher is better.

    The intervals cover seed noise and item noise, and hold for that many `comparisons` together.
    """
    arms, seeds, _ = values.shape
    differences = (values[1:] - values[:1]).mean(1)
    gain = differences @ layout.weights
    are_binary = bool(np.isin(np.abs(values), (0, 1)).all())
    from_items = list(item_variances(differences, layout, (-1, 1) if are_binary else None))
    item_variance = np.broadcast_to(total_variance(from_items), gain.shape)
    if seeds == 1:
        return Gains(gain, margin=None, seed_sd=None, item_se=np.sqrt(item_variance))

    seed_dof = (arms - 1) * (seeds - 1)
    residuals = seed_residuals(values)
    run_variance = np.square(residuals @ layout.weights).sum() / seed_dof
    from_seeds = [(2 * run_variance / seeds, seed_dof)]
    # Part of the items' variance comes from the seed, and is in theirs already.
    counted_twice = 2 * total_variance(list(item_variances(residuals, layout))).sum() / seed_dof / seeds
    own_variance = (item_variance - counted_twice).clip(min=0)
    own_share = own_variance / np.where(item_variance > 0, item_variance, 1)
    margin = joint_margin(from_seeds, [(variance * own_share, dof) for variance, dof in from_items], comparisons)
    # If the seeds' totals agree by chance, that part is missing from their variance too.
    floor = normal_margin(item_variance, comparisons).clip(min=MIN_MARGIN)
    return Gains(gain, np.maximum(margin, floor), seed_sd=float(run_variance) ** 0.5, item_se=np.sqrt(own_variance))


def compare(metrics: Sequence[Sequence[Metric]], comparisons: int) -> Gains:
    """Returns the arms' gains. `metrics` is [arms][seeds] with the control first, and all are of the same items."""
    layout = metrics[0][0]
    if any(not np.array_equal(metric.sets, layout.sets) for seeds in metrics for metric in seeds):
        raise MidtrainError("the models were scored on different numbers of items, so they cannot be compared.")
    values = np.array([[metric.items for metric in seeds] for seeds in metrics])
    return gains_in(values if layout.higher_is_better else -values, layout, comparisons)
