import numpy as np
import pytest
from scipy import stats

from benchmarks.screens import SHARED_VARIANCE, error_rates, gain_within, simulate_screen
from evals.stats.intervals import compare
from evals.stats.metric import Metric
from evals.stats.records import BaseVerdict
from evals.stats.verdicts import across_bases, as_forgetting, decide
from midtrain_common.errors import MidtrainError


def metric(*items, higher_is_better=True):
    return Metric.mean_of([{"items": list(items)}], "", higher_is_better)


@pytest.mark.parametrize("kind", SHARED_VARIANCE)
@pytest.mark.parametrize("screens", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_useless_sources_rarely_win_and_a_real_gain_is_kept(kind, screens):
    rates = error_rates(screens, SHARED_VARIANCE[kind])
    assert rates["any_false_winner"] <= 0.06 and rates["gain_of_4_sd_kept"] >= 0.8


def test_luck_with_the_items_names_no_winner():
    """Each source helps on some items and hurts on others, under every seed alike, and on average does nothing."""
    rng = np.random.default_rng(0)
    assert sum("keep" in simulate_screen(rng, 1.0, 0, item_effect=3) for _ in range(500)) <= 30


def test_one_candidate_without_items_gets_the_paired_t_interval():
    control = [2.0, 2.4, 2.1, 2.9]
    arm = [1.7, 2.3, 1.6, 2.55]
    gains = compare([[metric(x, higher_is_better=False) for x in seeds] for seeds in (control, arm)], 1)
    expected = stats.ttest_rel(control, arm).confidence_interval()
    assert [gains.gain[0] - gains.margin[0], gains.gain[0] + gains.margin[0]] == pytest.approx(list(expected))


def test_without_seed_noise_the_interval_is_the_paired_one_over_items():
    control, arm = np.random.default_rng(0).normal(size=(2, 40))
    gains = compare([[metric(*items)] * 3 for items in (control, arm)], 5)
    expected = stats.ttest_rel(arm, control).confidence_interval(1 - 0.05 / 5)
    assert gains.margin[0] == pytest.approx((expected.high - expected.low) / 2)


def test_equal_models_and_single_seeds_decide_nothing():
    same = compare([[metric(1.5, 0.5, 1)] * 3] * 2, 1)
    assert same.gain[0] == 0 and 0 < same.margin[0] < 1e-9
    # Three answers on which two models agree do not show that they agree on others.
    assert compare([[metric(1, 0, 1)] * 3] * 2, 1).margin[0] > 0.5
    assert compare([[metric(0, 0)], [metric(1, 1)]], 1).margin is None
    assert decide([gain_within(None)], [], 0) == ("unclear", ["there is one seed, so noise is unknown"])
    with pytest.raises(MidtrainError, match="different numbers of items"):
        compare([[metric(0, 0)], [metric(1, 1, 1)]], 1)


@pytest.mark.parametrize(
    ("gains", "forgetting", "min_gain", "verdict"),
    [
        ([(0.1, 0.3)], (0.0, 0.04), 0, "keep"),
        ([(0.1, 0.3)], (0.0, 0.06), 0, "unclear"),
        ([(0.1, 0.3)], (0.06, 0.1), 0, "drop"),
        ([(-0.1, 0.3)], (0.0, 0.04), 0, "unclear"),
        ([(-0.3, -0.1)], (0.0, 0.04), 0, "drop"),
        ([(0.1, 0.3), (-0.3, -0.1)], (0.0, 0.04), 0, "drop"),
        ([(0.1, 0.3), (-0.3, 0.1)], (0.0, 0.04), 0, "keep"),
        ([(0.1, 0.3)], (0.0, 0.04), 0.2, "unclear"),
        ([(0.1, 0.3)], (0.0, 0.04), 0.4, "drop"),
    ],
)
def test_the_rule(gains, forgetting, min_gain, verdict):
    guard = as_forgetting(gain_within((-forgetting[1], -forgetting[0])), tolerance=0.05)
    assert guard.interval == forgetting
    assert decide(list(map(gain_within, gains)), [guard], min_gain).verdict == verdict


@pytest.mark.parametrize(
    ("control", "interval", "verdict"),
    [
        (0.0, (0.01, 0.04), "keep"),
        (0.0, (-0.01, 0.04), "unclear"),
        (-1.0, (0.01, 0.04), "keep"),
        (4.0, (-0.15, 0.05), "keep"),
        (4.0, (-0.25, 0.05), "unclear"),
    ],
)
def test_a_gain_counts_if_the_arm_keeps_the_controls_sense_of_word_order(control, interval, verdict):
    word_order = gain_within(interval).model_copy(update={"control": control})
    target = gain_within((0.1, 0.3)).model_copy(update={"word_order": word_order})
    assert decide([target], [], 0).verdict == verdict


def test_bases_that_disagree_make_a_verdict_unclear():
    keep = BaseVerdict(verdict="keep", reasons=["it helps"], targets=[], guards=[], contamination=[])
    drop = keep.model_copy(update={"verdict": "drop"})
    assert across_bases({"a": keep, "b": drop}) == ("unclear", ["the bases disagree: keep from a, drop from b"])
    assert across_bases({"a": keep, "b": keep}) == ("keep", ["it helps"])
