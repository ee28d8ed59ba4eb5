"""How far a metric moves between the arms of an experiment, against how far it moves between seeds."""

import numpy as np

from evals.stats.intervals import seed_residuals
from evals.stats.margins import CONFIDENCE
from evals.stats.records import NamedMetric, Record

ROUNDING = 1e-12
"""A deviation of at most this share of the values is only the rounding of their means."""


class SignalToNoise(Record):
    """One metric's spread between arms, and its noise. Both are standard deviations in the metric's own unit."""

    arms: int
    signal: float
    """Between the arms' true values: what is left of their spread once noise is taken out, if that is known."""
    noise: float | None = None
    """Of one run's value between seeds, so None with one seed. Its jumps along a run may be far smaller."""
    ratio: float | None = None
    """`signal` over `noise`. None if the noise is unknown or zero."""
    separates: bool | None = None
    """Whether an F test at the 5% level finds that the arms differ. None without noise between seeds to test by."""


def deviation(residuals: np.ndarray, dof: int, values: np.ndarray) -> float:
    """Returns the standard deviation of residuals with that many degrees of freedom, which are left of `values`."""
    result = float(np.sqrt(np.square(residuals).sum() / dof))
    return result if result > ROUNDING * np.abs(values).max() else 0.0


def signal_to_noise(values: np.ndarray) -> SignalToNoise:
    """Returns the figures for `values`, [arms, seeds], of at least two arms. Its noise is that of the verdicts."""
    arms, seeds = values.shape
    means = values.mean(1)
    spread = deviation(means - means.mean(), arms - 1, values)
    if seeds == 1:
        return SignalToNoise(arms=arms, signal=spread)
    noise_dof = (arms - 1) * (seeds - 1)
    noise = deviation(seed_residuals(values), noise_dof, values)
    # Even arms that are all alike would have means with this variance.
    variance_from_noise = noise**2 / seeds
    signal = max(spread**2 - variance_from_noise, 0) ** 0.5
    separates = None
    if noise:
        # Imported late, since every command loads this module.
        from scipy.special import fdtri

        separates = bool(spread**2 / variance_from_noise > fdtri(arms - 1, noise_dof, CONFIDENCE))
    ratio = signal / noise if noise else None
    return SignalToNoise(arms=arms, signal=signal, noise=noise, ratio=ratio, separates=separates)


class MetricSignal(SignalToNoise, NamedMetric):
    """The figures of one metric of a capability."""

    measure: str | None = None
    """The task or loss set, if they are of only one of several that the metric averages."""


class ExperimentSignals(Record):
    """The figures of every metric, among the arms that an experiment trained from one model."""

    experiment: str
    parent: str
    start: str | None = None
    """In a sweep that has a control for each start, the one whose arms these are."""
    seeds: int
    metrics: list[MetricSignal]
    """From the highest ratio to the lowest."""
