"""How often a screen errs, by simulation: python -m benchmarks.screens. Prints JSON.

Thirty candidates and a control, three seeds each, go through the product's own intervals and verdicts.
"""

import json

import numpy as np

from evals.stats.intervals import gains_in
from evals.stats.metric import Metric
from evals.stats.verdicts import decide

CANDIDATES, SEEDS, ITEMS = 30, 3, 20
# How much of a run's variance is shared by all its items. A loss is near one, and an accuracy near zero.
SHARED = {"loss": 1.0, "between": 0.5, "accuracy": 0.0}


def verdicts(chance: np.random.Generator, shared: float, planted: float, item_effect: float = 0.0) -> list[str]:
    """One run's score has a standard deviation of one. The first candidate gains `planted`."""
    shape = (CANDIDATES + 1, SEEDS, ITEMS)
    values = chance.normal(0, shared**0.5, (*shape[:2], 1)) + chance.normal(0, ((1 - shared) * ITEMS) ** 0.5, shape)
    values += chance.normal(0, 5, ITEMS) + chance.normal(0, item_effect * ITEMS**0.5, (shape[0], 1, ITEMS))
    values[1] += planted
    found = gains_in(values, Metric.mean_of([{"items": [0.0] * ITEMS}], ""), CANDIDATES)
    assert found.margin is not None
    intervals = np.transpose([found.gain - found.margin, found.gain + found.margin]).tolist()
    return [decide([{"capability": "", "reading": "", "interval": one}], [], 0.0)[0] for one in intervals]


def rates(screens: int, shared: float) -> dict[str, float]:
    chance = np.random.default_rng(0)
    return {
        "any_false_winner": sum("keep" in verdicts(chance, shared, 0) for _ in range(screens)) / screens,
        "gain_of_4_sd_kept": sum(verdicts(chance, shared, 4)[0] == "keep" for _ in range(screens)) / screens,
    }


if __name__ == "__main__":
    print(json.dumps({name: rates(10_000, shared) for name, shared in SHARED.items()}))
