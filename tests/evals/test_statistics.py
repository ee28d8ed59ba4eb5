import numpy as np
import pytest
from scipy import stats

from benchmarks.screens import SHARED, rates, verdicts
from evals import mix_fit
from evals.readings import Reading
from evals.statistics import compare
from evals.verdicts import across_bases, decide
from recipes.errors import MidtrainError


def reading(*items, higher_is_better=True):
    return Reading.mean_of([{"items": list(items)}], "", higher_is_better)


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize("screens", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_useless_sources_rarely_win_and_a_real_gain_is_kept(kind, screens):
    found = rates(screens, SHARED[kind])
    assert found["any_false_winner"] <= 0.06 and found["gain_of_4_sd_kept"] >= 0.8


def test_luck_with_the_items_names_no_winner():
    """Each source helps on some items and hurts on others, under every seed alike, and on average does nothing."""
    chance = np.random.default_rng(0)
    assert sum("keep" in verdicts(chance, 1.0, 0, item_effect=3) for _ in range(500)) <= 30


def test_one_candidate_without_items_gets_the_paired_t_interval():
    control, arm = [2.0, 2.4, 2.1, 2.9], [1.7, 2.3, 1.6, 2.55]
    found = compare([[reading(x, higher_is_better=False) for x in seeds] for seeds in (control, arm)], 1)
    expected = stats.ttest_rel(control, arm).confidence_interval()
    assert [found.gain[0] - found.margin[0], found.gain[0] + found.margin[0]] == pytest.approx(list(expected))


def test_without_seed_noise_the_interval_is_the_paired_one_over_items():
    control, arm = np.random.default_rng(0).normal(size=(2, 40))
    found = compare([[reading(*one)] * 3 for one in (control, arm)], 5)
    expected = stats.ttest_rel(arm, control).confidence_interval(1 - 0.05 / 5)
    assert found.margin[0] == pytest.approx((expected.high - expected.low) / 2)


def test_equal_models_and_single_seeds_decide_nothing():
    same = compare([[reading(1, 0, 1)] * 3] * 2, 1)
    assert same.gain[0] == 0 and 0 < same.margin[0] < 1e-9
    assert compare([[reading(0, 0)], [reading(1, 1)]], 1).margin is None
    assert decide([{"interval": None}], [], 0) == ("unclear", ["there is one seed, so noise is unknown"])
    with pytest.raises(MidtrainError, match="different numbers of items"):
        compare([[reading(0, 0)], [reading(1, 1, 1)]], 1)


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
    named = {"capability": "math", "reading": "loss", "tolerance": 0.05}
    targets = [named | {"interval": one} for one in gains]
    assert decide(targets, [named | {"interval": forgetting}], min_gain)[0] == verdict


def test_bases_that_disagree_make_a_verdict_unclear():
    found = across_bases({"a": {"verdict": "keep"}, "b": {"verdict": "drop"}})
    assert (found["verdict"], found["bases_agree"]) == ("unclear", False)
    assert across_bases({"a": {"verdict": "keep"}, "b": {"verdict": "keep"}})["verdict"] == "keep"


def test_the_fit_finds_a_known_optimum_and_keeps_to_its_limits():
    weights = np.random.default_rng(0).dirichlet(np.ones(3), 12)
    gain = mix_fit.fit(weights, np.log(weights + 0.03) @ [0, 3, 1])
    anchor = mix_fit.fit(weights, np.log(weights[:, 0] + 0.03))

    def best(floors, bounds):
        return mix_fit.best_mix([(gain, 1)], floors, bounds, weights[:3])

    # By Lagrange, the two weights plus their offsets stand as 3 to 1.
    assert best([], [(0.4, 1), (0, 1), (0, 1)]) == pytest.approx([0.4, 0.465, 0.135], abs=1e-3)
    assert best([], [(0.4, 1), (0, 0.2), (0, 1)]) == pytest.approx([0.4, 0.2, 0.4], abs=1e-3)
    assert best([(anchor, np.log(0.73))], [(0.4, 1), (0, 1), (0, 1)])[0] == pytest.approx(0.7, abs=1e-3)
    assert best([], [(0.4, 0.5), (0, 0.2), (0, 0.2)]) is None


def test_the_held_out_error_tells_a_law_from_noise():
    chance = np.random.default_rng(0)
    weights = chance.dirichlet(np.ones(4), 12)
    for values, low, high in ((np.log(weights[:, 1] + 0.1), 0, 0.01), (chance.normal(size=12), 0.9, 5)):
        errors = mix_fit.held_out_predictions(weights, values) - values
        assert low <= np.sqrt(np.mean(errors**2)) / values.std() <= high
