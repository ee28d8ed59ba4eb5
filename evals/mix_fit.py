"""Fitting a reading to mixture weights, and finding the best allowed mix.

The model is c + sum of b_i log(w_i + e): the first tokens of a source do the most. A large e makes it a straight line.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import minimize

OFFSETS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
RIDGES = (1e-6, 1e-3, 1e-2, 0.1, 1.0)


@dataclass(frozen=True)
class Fit:
    offset: float
    slopes: np.ndarray
    constant: float

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return np.log(weights.clip(min=0) + self.offset) @ self.slopes + self.constant


def ridge(weights: np.ndarray, values: np.ndarray, offset: float, strength: float) -> tuple[float, Fit]:
    """The fit, after the mean square of its errors on each run when that is left out."""
    features = np.log(weights + offset)
    centred = features - features.mean(0)
    gram = centred.T @ centred
    solver = np.linalg.solve(gram + strength * np.trace(gram) / len(gram) * np.eye(len(gram)), centred.T)
    slopes, leverage = solver @ values, np.einsum("ij,ji->i", centred, solver) + 1 / len(values)
    fit = Fit(offset, slopes, float(values.mean() - features.mean(0) @ slopes))
    return float(np.mean(np.square((values - fit(weights)) / (1 - leverage).clip(min=1e-9)))), fit


def fit(weights: np.ndarray, values: np.ndarray) -> Fit:
    """`weights` is [runs, sources]."""
    return min((ridge(weights, values, *settings) for settings in product(OFFSETS, RIDGES)), key=lambda one: one[0])[1]


def held_out_predictions(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each run's, by a fit that did not see it, not even to choose its offset and ridge."""
    others = ~np.eye(len(values), dtype=bool)
    return np.array([fit(weights[rest], values[rest])(own) for own, rest in zip(weights, others, strict=True)])


def best_mix(
    objective: Sequence[tuple[Fit, float]],
    floors: Sequence[tuple[Fit, float]],
    bounds: Sequence[tuple[float, float]],
    starts: np.ndarray,
) -> np.ndarray | None:
    """Weights that sum to one and maximize the weighted fits, with each of `floors` at or above its value."""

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
