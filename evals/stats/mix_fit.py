"""Fitting a reading to mixture weights, and finding the best allowed mix.

The model is c + sum of b_i log(w_i + e): the first tokens of a source do the most. A large e makes it a straight line.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

OFFSETS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
RIDGES = (1e-6, 1e-3, 1e-2, 0.1, 1.0)


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def is_trusted(held_out_error: float, spread: float) -> bool:
    """Whether a fit explains over half of the variance of runs that it has not seen. Pure noise seldom does."""
    return held_out_error**2 < spread**2 / 2


@dataclass(frozen=True)
class Fit:
    """A reading as a function of the weights, with the runs that it was fitted to."""

    offset: float
    slopes: np.ndarray
    constant: float
    weights: np.ndarray
    values: np.ndarray

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return np.log(weights.clip(min=0) + self.offset) @ self.slopes + self.constant

    @cached_property
    def errors(self) -> np.ndarray:
        """On each run, when that is left out.

        Without the only run that lacks a source, as the control does, a logarithm may overshoot it by far. The fit that
        is used has that run, so it is held to no more than the error of the nearest run's value.
        """
        errors, is_absent = held_out_predictions(self.weights, self.values) - self.values, self.weights == 0
        for run in np.flatnonzero(is_absent[:, is_absent.sum(0) == 1].any(1)):
            nearest = np.argsort(np.linalg.norm(self.weights - self.weights[run], axis=1))[1]
            errors[run] = min(errors[run], self.values[nearest] - self.values[run], key=abs)
        return errors

    @property
    def held_out_error(self) -> float:
        return root_mean_square(self.errors)

    @property
    def spread(self) -> float:
        return float(self.values.std(ddof=1))

    @property
    def trusted(self) -> bool:
        return is_trusted(self.held_out_error, self.spread)


def ridge(weights: np.ndarray, values: np.ndarray, offset: float, strength: float) -> tuple[float, Fit]:
    """The fit, after the mean square of its errors on each run when that is left out."""
    features = np.log(weights + offset)
    centred = features - features.mean(0)
    gram = centred.T @ centred
    solver = np.linalg.solve(gram + strength * np.trace(gram) / len(gram) * np.eye(len(gram)), centred.T)
    slopes, leverage = solver @ values, np.einsum("ij,ji->i", centred, solver) + 1 / len(values)
    fit = Fit(offset, slopes, float(values.mean() - features.mean(0) @ slopes), weights, values)
    return float(np.mean(np.square((values - fit(weights)) / (1 - leverage).clip(min=1e-9)))), fit


def fit(weights: np.ndarray, values: np.ndarray) -> Fit:
    """`weights` is [runs, sources]."""
    return min((ridge(weights, values, *settings) for settings in product(OFFSETS, RIDGES)), key=lambda one: one[0])[1]


def held_out_predictions(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each run's, by a fit that did not see it, not even to choose its offset and ridge."""
    others = ~np.eye(len(values), dtype=bool)
    return np.array([fit(weights[rest], values[rest])(own) for own, rest in zip(weights, others, strict=True)])


def trusted_fits_suffice(objective: Sequence[tuple[Fit, float]]) -> bool:
    """Whether they predict the weighted sum of all the readings, with each of the others taken for a constant."""
    errors = [share * (one.errors if one.trusted else one.values.mean() - one.values) for one, share in objective]
    total = np.sum([share * one.values for one, share in objective], axis=0)
    return is_trusted(root_mean_square(np.sum(errors, axis=0)), float(total.std(ddof=1)))


def best_mix(
    objective: Sequence[tuple[Fit, float]],
    floors: Sequence[tuple[Fit, float]],
    bounds: Sequence[tuple[float, float]],
    starts: np.ndarray,
) -> np.ndarray | None:
    """Weights that sum to one and maximize the weighted fits, with each of `floors` at or above its value.

    None if there are no such weights, or if one of the fits is not to be trusted.
    """
    # It is slow to import, and `status` needs only `is_trusted`.
    from scipy.optimize import minimize

    if not all(one.trusted for one, _ in (*objective, *floors)):
        return None

    def loss(weights: np.ndarray) -> float:
        return -sum(share * float(one(weights)) for one, share in objective)

    def slack(weights: np.ndarray) -> np.ndarray:
        return np.array([1.0, *(one(weights) - floor for one, floor in floors)])

    rules = [{"type": "eq", "fun": lambda weights: weights.sum() - 1}, {"type": "ineq", "fun": slack}]
    low, high = np.transpose(bounds)
    found = [
        minimize(loss, start.clip(low, high), method="SLSQP", bounds=bounds, constraints=rules, tol=1e-10).x
        for start in starts
    ]
    allowed = [weights for weights in found if abs(weights.sum() - 1) < 1e-6 and slack(weights).min() > -1e-6]
    return min(allowed, key=loss, default=None)
