"""How far a metric moves between the arms of an experiment, against how far it moves between seeds."""

from typing import Literal

import numpy as np

from evals.stats.intervals import seed_residuals
from evals.stats.margins import CONFIDENCE
from evals.stats.records import NamedMetric, Record

LAST_EVALUATIONS = 5
"""With one seed, noise is estimated from at most this many of each run's last evaluations."""
MIN_EVALUATIONS = 3
"""Any two lie on a straight line."""
ROUNDING = 1e-12
"""A deviation of at most this share of the values is only the rounding of their means."""


class SignalToNoise(Record):
    """One metric's spread between arms, and its noise. Both are standard deviations in the metric's own unit."""

    arms: int
    signal: float
    """Between the arms' true values: what is left of their spread once noise is taken out, if that is known."""
    noise: float | None = None
    """Of one run's value."""
    noise_from: Literal["seeds", "evaluations"] | None = None
    ratio: float | None = None
    """`signal` over `noise`. None if the noise is unknown or zero."""
    separates: bool | None = None
    """Whether an F test at the 5% level finds that the arms differ. None without noise between seeds to test by."""


def deviation(residuals: np.ndarray, dof: int, values: np.ndarray) -> float:
    """Returns the standard deviation of residuals with that many degrees of freedom, which are left of `values`."""
    result = float(np.sqrt(np.square(residuals).sum() / dof))
    return result if result > ROUNDING * np.abs(values).max() else 0.0


def noise_along_runs(steps: np.ndarray, evaluations: np.ndarray) -> float:
    """Returns how far a run's score jumps about, from `evaluations`, [arms, steps], at the same `steps` of each arm.

    The curve that all arms share is no noise, and nor is an arm's steady drift from it.
    """
    arms, count = evaluations.shape
    residuals = seed_residuals(evaluations)
    centred = steps - steps.mean()
    residuals = residuals - np.outer(residuals @ centred, centred) / (centred @ centred)
    return deviation(residuals, (arms - 1) * (count - 2), evaluations)


def signal_to_noise(values: np.ndarray, noise_with_one_seed: float | None = None) -> SignalToNoise:
    """Returns the figures for `values`, [arms, seeds], of at least two arms. Its noise is that of the verdicts."""
    arms, seeds = values.shape
    means = values.mean(1)
    spread = deviation(means - means.mean(), arms - 1, values)
    noise_dof = (arms - 1) * (seeds - 1)
    noise = deviation(seed_residuals(values), noise_dof, values) if seeds > 1 else noise_with_one_seed
    if noise is None:
        return SignalToNoise(arms=arms, signal=spread)
    # Even arms that are all alike would have means with this variance.
    variance_from_noise = noise**2 / seeds
    signal = max(spread**2 - variance_from_noise, 0) ** 0.5
    separates = None
    if seeds > 1 and noise:
        # Imported late, since every command loads this module.
        from scipy.special import fdtri

        separates = bool(spread**2 / variance_from_noise > fdtri(arms - 1, noise_dof, CONFIDENCE))
    return SignalToNoise(
        arms=arms,
        signal=signal,
        noise=noise,
        noise_from="seeds" if seeds > 1 else "evaluations",
        ratio=signal / noise if noise else None,
        separates=separates,
    )


class MetricSignal(SignalToNoise, NamedMetric):
    """The figures of one metric of a capability."""

    measure: str | None = None
    """The task or loss set, if they are of only one of several that the metric averages."""


class ExperimentSignals(Record):
    """The figures of every metric, among the arms that an experiment trained from one model."""

    experiment: str
    parent: str
    seeds: int
    metrics: list[MetricSignal]
    """From the highest ratio to the lowest."""
