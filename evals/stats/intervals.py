"""Arms against one shared control: their gains, with intervals that hold for all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from evals.stats.metric import Metric
from midtrain_common.errors import MidtrainError

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Gains:
    """For each arm after the control. Above zero is better, whichever way the reading runs."""

    gain: np.ndarray
    margin: np.ndarray | None
    """Half of the interval's width. None with one seed, when noise is unknown."""
    seed_sd: float | None
    """Of one run's reading, pooled across arms."""
    item_se: np.ndarray


def without_arm_and_seed(values: np.ndarray) -> np.ndarray:
    """A seed's own effect is no noise in a comparison: its arms share a parent and the anchor's order."""
    values = values - values.mean(0, keepdims=True)
    return values - values.mean(1, keepdims=True)


def sampling_variance(values: np.ndarray, like: Metric) -> np.ndarray:
    """Of the weighted sum along the last axis, had each set held another sample of its items."""
    total = np.zeros(values.shape[:-1])
    for number in range(like.sets.max() + 1):
        own, weights = values[..., like.sets == number], like.weights[like.sets == number]
        if len(weights) > 1:
            apart = own - (own @ weights / weights.sum())[..., None]
            total += np.square(apart) @ np.square(weights) * len(weights) / (len(weights) - 1)
    return total


def gains_in(values: np.ndarray, like: Metric, comparisons: int) -> Gains:
    """`values` is [arms, seeds, items], with the control first and higher better."""
    arms, seeds, items = values.shape
    differences = (values[1:] - values[:1]).mean(1)
    gain, by_items = differences @ like.weights, sampling_variance(differences, like)
    if seeds == 1:
        return Gains(gain, None, None, np.sqrt(by_items))
    freedom, residuals = (arms - 1) * (seeds - 1), without_arm_and_seed(values)
    run_variance = float(np.square(residuals @ like.weights).sum()) / freedom
    by_seeds = 2 * run_variance / seeds
    # Part of what items vary by is a matter of the seed, and is in the seed noise already.
    by_items = (by_items - 2 * sampling_variance(residuals, like).sum() / freedom / seeds).clip(min=0)
    variance = by_seeds + by_items + np.finfo(float).tiny ** 0.25
    # Satterthwaite's degrees of freedom, and Bonferroni's share of the risk.
    degrees = 1 / np.maximum(
        (by_seeds / variance) ** 2 / freedom + (by_items / variance) ** 2 / max(items - 1, 1), 1e-6
    )
    margin = stdtrit(degrees, 1 - (1 - CONFIDENCE) / 2 / comparisons) * np.sqrt(variance)
    return Gains(gain, margin, run_variance**0.5, np.sqrt(by_items))


def compare(readings: Sequence[Sequence[Metric]], comparisons: int) -> Gains:
    """`readings` is by arm, with the control first, and then by seed."""
    like = readings[0][0]
    if any(not np.array_equal(one.sets, like.sets) for seeds in readings for one in seeds):
        raise MidtrainError("the models were scored on different numbers of items, so they cannot be compared.")
    values = np.array([[one.items for one in seeds] for seeds in readings])
    return gains_in(values if like.higher_is_better else -values, like, comparisons)
