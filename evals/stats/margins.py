"""Half-widths of t intervals, and the noise that comes from the choice of evaluation items."""

from collections.abc import Iterator, Sequence

import numpy as np

from evals.stats.metric import Metric

CONFIDENCE = 0.95

Variance = tuple[np.ndarray, float]
"""Estimated variances, [...], and their degrees of freedom."""


def mean_variance(values: np.ndarray, weights: np.ndarray) -> Variance:
    """Returns the variance of a weighted sum of sampled values, [..., items]. With equal weights it is Student's.

    A few long documents can carry most of a loss. So each deviation is corrected for its own pull on the mean, and
    the degrees of freedom are those of the effective number of items.
    """
    shares = weights / weights.sum()
    deviations = values - (values @ shares)[..., None]
    variance = np.square(deviations) @ (np.square(weights) / (1 - shares))
    return variance, max(1 / float(np.square(shares).sum()) - 1, 1)


def item_variances(values: np.ndarray, layout: Metric, extremes: tuple[int, int] | None = None) -> Iterator[Variance]:
    """Yields each set's part of the variance of the weighted sum of `values`, [..., items]. A total has none.

    With `extremes`, the values are counts of right answers or their differences, and one item of each extreme is
    added, as in the intervals of Agresti and Caffo and of Bonett and Price. Otherwise a set on which two models
    happen to agree throughout would seem to have no noise.
    """
    for set_number in range(layout.sets.max() + 1):
        in_set = (layout.sets == set_number) & (layout.weights > 0)
        if in_set.sum() < 2:
            continue
        set_values = values[..., in_set]
        weights = layout.weights[in_set]
        if extremes:
            set_values = np.append(set_values, np.broadcast_to(extremes, (*values.shape[:-1], 2)), axis=-1)
            weights = np.append(weights, [weights.mean()] * 2)
        yield mean_variance(set_values, weights)


def total_variance(parts: Sequence[Variance]) -> np.ndarray:
    return sum((variance for variance, _ in parts), start=np.zeros(()))


def margin_of(parts: Sequence[Variance], comparisons: int = 1) -> np.ndarray:
    """Returns half of the t interval, [...], for a sum of independent errors. It is zero without any.

    It has Satterthwaite's degrees of freedom, and Bonferroni's share of the risk of that many `comparisons`.
    """
    # Imported late, since every command and every data job loads this module.
    from scipy.special import stdtrit

    total = total_variance(parts)
    divisor = np.where(total > 0, total, 1)
    inverse_dof = np.sum([np.square(variance / divisor) / dof for variance, dof in parts], axis=0)
    return stdtrit(1 / np.maximum(inverse_dof, 1e-6), 1 - (1 - CONFIDENCE) / 2 / comparisons) * np.sqrt(total)


def normal_margin(variance: np.ndarray, comparisons: int = 1) -> np.ndarray:
    """Returns the margin that a variance would have if it were known exactly."""
    return margin_of([(variance, np.inf)], comparisons)


def joint_margin(from_seeds: Sequence[Variance], from_items: Sequence[Variance], comparisons: int = 1) -> np.ndarray:
    """Returns the margin for both kinds of noise together.

    Satterthwaite's rule alone would take two seeds that agree by chance for proof that seeds matter little. So, as
    in Banerjee's interval, the seeds' part never counts with more degrees of freedom than its own.
    """
    apart = np.hypot(margin_of(from_seeds, comparisons), normal_margin(total_variance(from_items), comparisons))
    return np.maximum(margin_of([*from_seeds, *from_items], comparisons), apart)
