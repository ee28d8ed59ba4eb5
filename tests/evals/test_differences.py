"""`difference` against scipy's t tests, and its coverage of a known truth in simulations."""

import numpy as np
import pytest
from scipy import stats

from evals.stats.differences import difference
from evals.stats.metric import Metric

TRIALS = 1000


def metric(items, weights=None):
    return Metric.mean_of([{"items": list(items), "weights": weights and list(weights)}], "score")


def total(value):
    return Metric.mean_of([{"score": value}], "score")


def ends(result):
    return pytest.approx((result.value - result.margin, result.value + result.margin))


def test_equally_weighted_items_give_scipys_intervals():
    first, second = np.random.default_rng(0).normal([[0], [0.3]], [[1], [2]], (2, 12))
    paired = difference([metric(first)], [metric(second)], paired=True)
    assert tuple(stats.ttest_rel(second, first).confidence_interval()) == ends(paired)
    unpaired = difference([metric(first[:7])], [metric(second)], paired=False)
    assert tuple(stats.ttest_ind(second, first[:7], equal_var=False).confidence_interval()) == ends(unpaired)


def test_totals_over_seeds_give_scipys_intervals():
    first, second = [0.50, 0.53, 0.48], [0.55, 0.59, 0.51]
    sides = [list(map(total, first)), list(map(total, second))]
    assert tuple(stats.ttest_rel(second, first).confidence_interval()) == ends(difference(*sides, True, True))
    assert tuple(stats.ttest_ind(second, first, equal_var=False).confidence_interval()) == ends(
        difference(*sides, True)
    )
    assert difference(sides[0][:1], sides[1][:1], paired=True).margin is None


def documents_of_very_unequal_length(rng):
    lengths = np.ceil(rng.lognormal(5, 1.2, 40)).tolist()
    losses = rng.normal(3, 0.5, 40)
    return [metric(losses, lengths)], [metric(losses + rng.normal(-0.02, 0.05, 40), lengths)], -0.02


def answers_that_seldom_differ(rng):
    first = rng.random(50) < 0.5
    return [metric(first)], [metric(first | (rng.random(50) < 0.06))], 0.03


def seeds_against_one_model(rng):
    losses = rng.normal(3, 0.5, 30)
    later = losses + rng.normal(-0.1, 0.1, 30)
    return [metric(losses)], [metric(later + rng.normal(0, 0.03)) for _ in range(4)], -0.1


@pytest.mark.parametrize(
    "draw", [documents_of_very_unequal_length, answers_that_seldom_differ, seeds_against_one_model]
)
def test_the_interval_covers_the_truth_and_is_no_wider_than_it_must_be(draw):
    rng = np.random.default_rng(1)
    trials = [(difference(first, second, paired=True), truth) for first, second, truth in map(draw, [rng] * TRIALS)]
    coverage = np.mean([abs(result.value - truth) <= result.margin for result, truth in trials])
    assert coverage >= 0.93
    needed = np.quantile([abs(result.value - truth) for result, truth in trials], 0.95)
    assert np.median([result.margin for result, _ in trials]) < 2 * needed


def test_seeds_that_agree_on_every_answer_leave_the_noise_of_the_items():
    answers = [metric([0, 1, 1, 0] * 5)]
    alone = difference(answers, answers, paired=True).margin
    assert difference(answers * 2, answers * 2, paired=True, shares_seeds=True).margin == alone > 0.1


def test_seeds_whose_totals_agree_by_chance_leave_the_noise_of_the_items():
    changes = np.random.default_rng(0).normal(0, 0.02, (2, 25))
    changes += -0.001 - changes.mean(1, keepdims=True)
    result = difference([metric(np.zeros(25))] * 2, list(map(metric, changes)), paired=True, shares_seeds=True)
    assert tuple(stats.ttest_1samp(changes.mean(0), 0).confidence_interval()) == ends(result)


@pytest.mark.parametrize("shares_seeds", [True, False])
@pytest.mark.parametrize(("run_sd", "item_sd"), [(1, 0), (0, 1), (1, 0.5)], ids=["runs", "items", "both"])
def test_two_seeds_cover_the_truth_whatever_the_noise_is_made_of(run_sd, item_sd, shares_seeds):
    """Each side also has luck with the items, which is the same under both seeds. The true difference is zero."""
    rng = np.random.default_rng(0)
    trials, items = 600, 25
    values = rng.normal(0, run_sd, (trials, 2, 2, 1)) + items**0.5 * (
        rng.normal(0, item_sd, (trials, 2, 2, items)) + rng.normal(0, 0.3, (trials, 2, 1, items))
    )
    results = [difference(*([metric(seed) for seed in side] for side in sides), True, shares_seeds) for sides in values]
    assert np.mean([abs(result.value) > result.margin for result in results]) <= 0.065
