"""Mixing laws: the forms in which a metric may depend on the mixture weights w, and how each is fitted.

Higher values are better throughout, so a loss comes negated.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

EXPONENT = 2 / 3
"""The power of each weight in the exponential law. Below one, a source's first tokens do the most. Proxy runs alone
are fitted a little better near 1/2, but published fits carry over to larger models best at 1."""
EXPONENTIAL_PENALTIES = (1e-3, 0.03, 0.3, 3.0)
"""Ridge penalties, for features and values of unit variance."""
USUAL_CURVATURE = 0.3
CURVATURE_PULL = 0.03
"""How hard the logarithm of the curvature is drawn to that of the usual one. It decides only where the runs do not."""
MAX_POWER_OF_E = 50
OFFSETS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
LOGARITHMIC_PENALTIES = (1e-6, 1e-3, 1e-2, 0.1, 1.0)
"""Ridge penalties, relative to the mean of the Gram matrix's diagonal."""
LOGARITHMIC_HANDICAP = 2
"""The logarithmic law is taken only if the exponential one has this many times its squared error. It carries over to
larger models less well, which no error at the proxies' own size shows."""


@dataclass(frozen=True)
class ExponentialLaw:
    """c - exp(b + sum of t_i w_i^EXPONENT), written so that it becomes linear as the curvature goes to zero."""

    level: float
    scale: float
    curvature: float
    coefficients: np.ndarray
    """[sources]"""
    intercept: float

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        linear = weights.clip(min=0) ** EXPONENT @ self.coefficients + self.intercept
        return self.level - self.scale * bend(linear, self.curvature)


@dataclass(frozen=True)
class LogarithmicLaw:
    """c + sum of b_i log(w_i + offset). A large offset makes it linear."""

    offset: float
    coefficients: np.ndarray
    """[sources]"""
    intercept: float

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return np.log(weights.clip(min=0) + self.offset) @ self.coefficients + self.intercept


Law = ExponentialLaw | LogarithmicLaw
"""It takes weights, [..., sources], and returns predictions, [...]."""


class FittedLaw(NamedTuple):
    law: Law
    squared_error: float
    """The mean over the runs, each as if it had been left out."""


def bend(linear: np.ndarray, curvature: float) -> np.ndarray:
    return np.expm1((curvature * linear).clip(max=MAX_POWER_OF_E)) / curvature


def leave_one_out_error(residuals: np.ndarray, leverage: np.ndarray) -> float:
    """Returns the mean squared leave-one-out error: exactly for a linear model, and to first order for another."""
    return float(np.mean(np.square(residuals / (1 - leverage).clip(min=1e-9))))


def fit_logarithmic(weights: np.ndarray, values: np.ndarray, offset: float, penalty: float) -> FittedLaw:
    features = np.log(weights + offset)
    centred = features - features.mean(0)
    gram = centred.T @ centred
    solver = np.linalg.solve(gram + penalty * np.trace(gram) / len(gram) * np.eye(len(gram)), centred.T)
    coefficients = solver @ values
    law = LogarithmicLaw(offset, coefficients, float(values.mean() - features.mean(0) @ coefficients))
    leverage = np.einsum("ij,ji->i", centred, solver) + 1 / len(values)
    return FittedLaw(law, leave_one_out_error(values - law(weights), leverage))


def fit_exponential(weights: np.ndarray, values: np.ndarray, penalty: float) -> FittedLaw:
    # It is slow to import, and `status` fits nothing.
    from scipy.optimize import least_squares

    runs, sources = weights.shape
    powers = weights**EXPONENT
    power_scale = float(np.sqrt(powers.var(0).mean()))
    features = np.column_stack([np.ones(runs), (powers - powers.mean(0)) / power_scale])
    level = float(values.mean())
    scale = float(values.std())
    targets = (level - values) / (scale or 1)
    # The parameters are the logarithm of the curvature over the usual one, an intercept, and one for each source.
    pulls = np.diag([CURVATURE_PULL, 0, *[penalty**0.5] * sources])

    def curvature_of(parameters: np.ndarray) -> float:
        return USUAL_CURVATURE * float(np.exp(parameters[0].clip(-MAX_POWER_OF_E, MAX_POWER_OF_E)))

    def residuals(parameters: np.ndarray) -> np.ndarray:
        return np.concatenate([bend(features @ parameters[1:], curvature_of(parameters)) - targets, pulls @ parameters])

    def jacobian(parameters: np.ndarray) -> np.ndarray:
        curvature = curvature_of(parameters)
        linear = features @ parameters[1:]
        bent = bend(linear, curvature)
        slope = 1 + curvature * bent
        return np.vstack([np.column_stack([linear * slope - bent, slope[:, None] * features]), pulls])

    solution = least_squares(residuals, np.zeros(sources + 2), jacobian, method="lm", ftol=1e-6)
    coefficients = solution.x[2:] / power_scale
    intercept = float(solution.x[1] - powers.mean(0) @ coefficients)
    law = ExponentialLaw(level, scale, curvature_of(solution.x), coefficients, intercept)
    orthonormal, _ = np.linalg.qr(jacobian(solution.x))
    leverage = np.square(orthonormal[:runs]).sum(1)
    return FittedLaw(law, leave_one_out_error(values - law(weights), leverage))


def best_law(weights: np.ndarray, values: np.ndarray) -> Law:
    """Returns the law for `values`, [runs], and `weights`, [runs, sources], as leave-one-out error chooses it."""
    exponential = min(
        (fit_exponential(weights, values, penalty) for penalty in EXPONENTIAL_PENALTIES),
        key=lambda fitted: fitted.squared_error,
    )
    logarithmic = min(
        (fit_logarithmic(weights, values, *settings) for settings in product(OFFSETS, LOGARITHMIC_PENALTIES)),
        key=lambda fitted: fitted.squared_error,
    )
    if LOGARITHMIC_HANDICAP * logarithmic.squared_error < exponential.squared_error:
        return logarithmic.law
    return exponential.law
