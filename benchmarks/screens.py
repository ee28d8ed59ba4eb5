"""How often a screen errs, by simulation: python -m benchmarks.screens. Prints JSON.

Thirty candidates and a control, with three seeds each, go through the product's own intervals and verdicts.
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


def simulate_screen(
    rng: np.random.Generator, shared_variance: float, true_gain: float, item_effect: float = 0.0
) -> list[str]:
    """Returns the candidates' outcomes in one screen, where the first gains `true_gain` and the others nothing.

    One run's score has a standard deviation of one. `item_effect` is the standard deviation of a candidate's luck with
    the items, which is the same under every seed.
    """
    arms = CANDIDATES + 1
    run_noise = rng.normal(0, shared_variance**0.5, (arms, SEEDS, 1))
    item_noise = rng.normal(0, ((1 - shared_variance) * ITEMS) ** 0.5, (arms, SEEDS, ITEMS))
    item_difficulty = rng.normal(0, 5, ITEMS)
    item_luck = rng.normal(0, item_effect * ITEMS**0.5, (arms, 1, ITEMS))
    values = run_noise + item_noise + item_difficulty + item_luck
    values[1] += true_gain
    gains = gains_in(values, Metric.mean_of([{"items": [0.0] * ITEMS}], "score"), CANDIDATES)
    assert gains.margin is not None
    intervals = zip(gains.gain - gains.margin, gains.gain + gains.margin, strict=True)
    return [decide([gain_within(interval)], [], min_gain=0.0).verdict for interval in intervals]


def error_rates(screens: int, shared_variance: float) -> dict[str, float]:
    """Returns the share of screens of useless sources that name a winner, and of those that keep a real gain."""
    rng = np.random.default_rng(0)
    false_winners = sum("keep" in simulate_screen(rng, shared_variance, 0) for _ in range(screens))
    true_winners = sum(simulate_screen(rng, shared_variance, 4)[0] == "keep" for _ in range(screens))
    return {"any_false_winner": false_winners / screens, "gain_of_4_sd_kept": true_winners / screens}


if __name__ == "__main__":
    print(json.dumps({kind: error_rates(10_000, share) for kind, share in SHARED_VARIANCE.items()}))
