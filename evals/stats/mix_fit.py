"""Regressing a metric on mixture weights, judging that fit, and finding the best allowed mix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evals.stats.mix_laws import Law, best_law

MAX_FOLDS = 50
"""Up to this many runs are left out one at a time, and more in as many groups."""
CONSTRAINT_TOLERANCE = 1e-6


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def is_trusted(held_out_error: float, spread: float) -> bool:
    """Whether a fit explains over half of the variance of runs that it has not seen. Pure noise seldom does."""
    return held_out_error**2 < spread**2 / 2


@dataclass(frozen=True)
class Fit:
    """A metric as a function of the mixture weights, with the runs that it was fitted to."""

    law: Law
    weights: np.ndarray
    """[runs, sources]: the mixes that were trained."""
    values: np.ndarray
    """[runs]: the metric after each."""

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Returns the prediction, [...], for `weights`, [..., sources]."""
        return self.law(weights)

    @cached_property
    def errors(self) -> np.ndarray:
        """The error on each run, [runs], of a fit that leaves that run out.

        Where a run is the only one without some source, as the control is, a law that is fitted to the others may
        overshoot it by far. The fit that is used does have that run, so its error is capped at that of the nearest run.
        """
        errors = held_out_predictions(self.weights, self.values) - self.values
        is_absent = self.weights == 0
        is_absent_once = is_absent.sum(0) == 1
        for run in np.flatnonzero(is_absent[:, is_absent_once].any(1)):
            distances = np.linalg.norm(self.weights - self.weights[run], axis=1)
            nearest = np.argsort(distances)[1]
            errors[run] = min(errors[run], self.values[nearest] - self.values[run], key=abs)
        return errors

    @property
    def held_out_error(self) -> float:
        return root_mean_square(self.errors)

    @property
    def spread(self) -> float:
        """The metric's standard deviation across the runs."""
        return float(self.values.std(ddof=1))

    @property
    def trusted(self) -> bool:
        return is_trusted(self.held_out_error, self.spread)


def fit(weights: np.ndarray, values: np.ndarray) -> Fit:
    """Returns the fit of `values`, [runs], to `weights`, [runs, sources]. Higher values are better."""
    return Fit(best_law(weights, values), weights, values)


def held_out_predictions(weights: np.ndarray, values: np.ndarray, folds: int = MAX_FOLDS) -> np.ndarray:
    """Returns each run's prediction, [runs], by a fit that did not see it, not even to choose the law."""
    fold_of_run = np.arange(len(values)) % folds
    predictions = np.empty(len(values))
    for fold in np.unique(fold_of_run):
        is_held_out = fold_of_run == fold
        predictions[is_held_out] = best_law(weights[~is_held_out], values[~is_held_out])(weights[is_held_out])
    return predictions


def trusted_fits_suffice(objective: Sequence[tuple[Fit, float]]) -> bool:
    """Whether a weighted sum of metrics is predicted well enough when each untrusted fit is replaced by its mean."""
    errors = []
    values = []
    for fitted, share in objective:
        errors.append(share * (fitted.errors if fitted.trusted else fitted.values.mean() - fitted.values))
        values.append(share * fitted.values)
    return is_trusted(root_mean_square(np.sum(errors, axis=0)), float(np.sum(values, axis=0).std(ddof=1)))


def best_mix(
    objective: Sequence[tuple[Fit, float]],
    floors: Sequence[tuple[Fit, float]],
    bounds: Sequence[tuple[float, float]],
    starts: np.ndarray,
) -> np.ndarray | None:
    """Returns the weights, [sources], that maximize the weighted sum of the `objective` fits.

    They sum to one, lie within `bounds`, and keep each fit in `floors` at or above its value. The search begins at each
    of `starts`, [starts, sources]. The result is None if there are no such weights, or if any fit is not trusted.
    """
    # It is slow to import, and `status` needs only `is_trusted`.
    from scipy.optimize import minimize

    if not all(fitted.trusted for fitted, _ in (*objective, *floors)):
        return None

    def loss(weights: np.ndarray) -> float:
        return -sum(share * float(fitted(weights)) for fitted, share in objective)

    def slack(weights: np.ndarray) -> np.ndarray:
        # The constant keeps the constraint from being empty in a recipe with no guard.
        return np.array([1.0, *(fitted(weights) - floor for fitted, floor in floors)])

    def is_allowed(weights: np.ndarray) -> bool:
        return abs(weights.sum() - 1) < CONSTRAINT_TOLERANCE and slack(weights).min() > -CONSTRAINT_TOLERANCE

    constraints = [{"type": "eq", "fun": lambda weights: weights.sum() - 1}, {"type": "ineq", "fun": slack}]
    low, high = np.transpose(bounds)
    optima = [
        minimize(loss, start.clip(low, high), method="SLSQP", bounds=bounds, constraints=constraints, tol=1e-10).x
        for start in starts
    ]
    return min(filter(is_allowed, optima), key=loss, default=None)
