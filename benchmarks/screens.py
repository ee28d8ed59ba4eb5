"""How often a screen errs, by simulation: python -m benchmarks.screens. Prints JSON.

Thirty candidates and a control, with three seeds each, go through the product's own intervals and verdicts. So does
the smallest experiment, of two arms and two seeds.
"""

import json

import numpy as np

from evals.stats.intervals import gains_in
from evals.stats.metric import Metric
from evals.stats.records import Interval, TargetGain
from evals.stats.verdicts import decide

CANDIDATES = 30
SEEDS = 3
ITEMS = 20
SHARED_VARIANCE = {"loss": 1.0, "between": 0.5, "accuracy": 0.0}
"""By kind of metric, the share of a run's variance that is common to all of its items."""


def gain_within(interval: Interval | None) -> TargetGain:
    """Returns a gain in math loss with that interval. The verdict's rule reads none of its other figures."""
    return TargetGain(
        capability="math",
        reading="loss",
        value=0,
        control=0,
        by_seed=[],
        control_by_seed=[],
        gain=0,
        interval=interval,
        seed_sd=None,
        item_se=None,
    )


def simulate_gains(
    rng: np.random.Generator, arms: int, seeds: int, shared_variance: float, item_effect: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gains and margins, each [arms - 1], in one experiment whose arms are all equally good.

    One run's score has a standard deviation of one. `item_effect` is the standard deviation of a candidate's luck with
    the items, which is the same under every seed.
    """
    run_noise = rng.normal(0, shared_variance**0.5, (arms, seeds, 1))
    item_noise = rng.normal(0, ((1 - shared_variance) * ITEMS) ** 0.5, (arms, seeds, ITEMS))
    item_difficulty = rng.normal(0, 5, ITEMS)
    item_luck = rng.normal(0, item_effect * ITEMS**0.5, (arms, 1, ITEMS))
    values = run_noise + item_noise + item_difficulty + item_luck
    gains = gains_in(values, Metric.mean_of([{"items": [0.0] * ITEMS}], "score"), arms - 1)
    assert gains.margin is not None
    return gains.gain, gains.margin


def simulate_screen(
    rng: np.random.Generator, shared_variance: float, true_gain: float, item_effect: float = 0.0
) -> list[str]:
    """Returns the candidates' outcomes in one screen, where the first gains `true_gain` and the others nothing."""
    gains, margins = simulate_gains(rng, CANDIDATES + 1, SEEDS, shared_variance, item_effect)
    gains[0] += true_gain
    intervals = zip(gains - margins, gains + margins, strict=True)
    return [decide([gain_within(interval)], [], min_gain=0.0).verdict for interval in intervals]


def lowest_coverage_with_two_seeds(experiments: int, shared_variance: float) -> float:
    """Returns how often the interval of two arms holds the truth, for the worst of four amounts of luck with items."""
    rng = np.random.default_rng(0)
    coverages = []
    for item_effect in (0, 0.5, 1, 3):
        results = np.array([simulate_gains(rng, 2, 2, shared_variance, item_effect) for _ in range(experiments)])
        coverages.append(float(np.mean(np.abs(results[:, 0]) <= results[:, 1])))
    return min(coverages)


def error_rates(screens: int, shared_variance: float) -> dict[str, float]:
    """Returns the share of screens of useless sources that name a winner, and of those that keep a real gain."""
    rng = np.random.default_rng(0)
    false_winners = sum("keep" in simulate_screen(rng, shared_variance, 0) for _ in range(screens))
    true_winners = sum(simulate_screen(rng, shared_variance, 4)[0] == "keep" for _ in range(screens))
    return {"any_false_winner": false_winners / screens, "gain_of_4_sd_kept": true_winners / screens}


if __name__ == "__main__":
    figures = {
        kind: error_rates(10_000, share) | {"coverage_with_two_seeds": lowest_coverage_with_two_seeds(4_000, share)}
        for kind, share in SHARED_VARIANCE.items()
    }
    print(json.dumps(figures))
