import csv
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from benchmarks.mix_replay import OLMIX_SETS, PILE_CC, olmix_correlation, regmix_correlations
from benchmarks.mix_tables import read_runs
from evals.stats import mix_fit
from evals.stats.mix_laws import ExponentialLaw, best_law, fit_exponential
from recipes.schema.fit_mix import FitMix
from tests.support.shared import DATA, needs_data


def exponential_loss(weights, worths):
    return 2 + np.exp(-(weights ** (2 / 3)) @ worths)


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
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(4), 12)
    for values, low, high in ((np.log(weights[:, 1] + 0.1), 0, 0.01), (rng.normal(size=12), 0.9, 5)):
        errors = mix_fit.held_out_predictions(weights, values) - values
        assert low <= np.sqrt(np.mean(errors**2)) / values.std() <= high


@pytest.mark.parametrize("runs", [None, 6], ids=["default runs", "fewest runs"])
@pytest.mark.parametrize("experiments", [20, pytest.param(400, marks=pytest.mark.exhaustive)])
def test_pure_noise_seldom_gives_a_mix(runs, experiments):
    arms = FitMix(anchor="web", candidates=["a", "b"], for_tokens=1000, runs=runs).arms()
    shares = np.array([list(arm.candidate_shares.values()) for arm in arms])
    weights = np.column_stack([1 - shares.sum(1), shares])
    rng = np.random.default_rng(0)
    fits = [mix_fit.fit(weights, rng.normal(size=len(arms))) for _ in range(experiments)]
    mixes = [mix_fit.best_mix([(fit, 1)], [], [(0.4, 1), (0, 0.6), (0, 0.6)], weights[:2]) for fit in fits]
    assert [mix is not None for mix in mixes] == [fit.trusted for fit in fits]
    assert sum(fit.trusted for fit in fits) <= 0.05 * experiments


def test_a_fit_is_not_refused_for_missing_the_control_that_it_was_not_shown():
    shares = np.array([0, 0.3163, 0.4833, 0.5775, 0.1701, 0.4243, 0.5169, 0.5])
    losses = np.array([6.5393, 6.1627, 6.1, 6.0512, 6.3029, 6.1439, 6.0862, 6.0866])
    assert mix_fit.fit(np.column_stack([1 - shares, shares]), -losses).trusted


def test_an_objective_can_do_without_a_noisy_reading_only_if_that_is_a_small_part_of_it():
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(3), 12)
    law = mix_fit.fit(weights, np.log(weights[:, 1] + 0.1))
    noise = mix_fit.fit(weights, rng.normal(size=12))
    assert mix_fit.trusted_fits_suffice([(law, 0.9), (noise, 0.1)])
    assert not mix_fit.trusted_fits_suffice([(law, 0.1), (noise, 0.9)])
    assert not mix_fit.trusted_fits_suffice([(noise, 1)])


@needs_data
@pytest.mark.slow
def test_fits_of_published_runs_are_trusted():
    """RegMix's, as many as `fit_mix` makes by default for its 17 domains."""

    def table(name):
        with (DATA / "mixing" / "regmix" / name).open() as file:
            return np.array(list(csv.reader(file))[1:54], float)[:, 1:]

    weights = table("train_mixture_1m.csv")
    losses = table("train_pile_loss_1m.csv")
    assert all(mix_fit.fit(weights, -loss).trusted for loss in losses.T)


def test_the_optimum_of_an_exponential_law_is_found_among_many_sources():
    rng = np.random.default_rng(0)
    worths = np.append(rng.uniform(0.5, 2, 18), [-1, -0.2])
    weights = rng.dirichlet(np.full(20, 0.5), 45)
    fit = mix_fit.fit(weights, -exponential_loss(weights, worths))
    assert isinstance(fit.law, ExponentialLaw)
    # By Lagrange, the weights stand as the cubes of the worths, and a harmful source gets none.
    cubes = worths.clip(min=0) ** 3
    assert mix_fit.best_mix([(fit, 1)], [], [(0, 1)] * 20, weights[:3]) == pytest.approx(cubes / cubes.sum(), abs=3e-3)


def test_the_first_order_error_is_that_of_really_leaving_each_run_out():
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(4), 30)
    values = rng.normal(0, 0.01, 30) - exponential_loss(weights, [2, 1, 0, 0.5])
    errors = [
        fit_exponential(np.delete(weights, run, 0), np.delete(values, run), 0.03).law(weights[run]) - values[run]
        for run in range(30)
    ]
    assert fit_exponential(weights, values, 0.03).squared_error == pytest.approx(np.mean(np.square(errors)), rel=0.1)


def test_a_metric_that_never_moves_is_predicted_and_not_trusted():
    weights = np.random.default_rng(0).dirichlet(np.ones(3), 8)
    assert best_law(weights, np.zeros(8))(weights) == pytest.approx(0)
    assert not mix_fit.fit(weights, np.zeros(8)).trusted


@needs_data
@pytest.mark.slow
def test_published_runs_that_the_fit_has_not_seen_are_ranked_well():
    for test_size in ("1m", "60m"):
        assert regmix_correlations(DATA / "mixing" / "regmix", test_size)[PILE_CC] >= 0.97
    for name in OLMIX_SETS[:2]:
        assert olmix_correlation(DATA / "mixing" / "olmix", name) >= 0.97


@pytest.mark.slow
def test_tables_are_joined_by_run_and_by_domain(tmp_path):
    rng = np.random.default_rng(0)
    for name, domains in (("train", ["a", "b", "c"]), ("test", ["c", "a", "b"])):
        mixes = pd.DataFrame(rng.dirichlet(np.ones(3), 20), columns=["a", "b", "c"])
        losses = pd.DataFrame({"other": rng.normal(size=20), "loss": exponential_loss(mixes.to_numpy(), [2, 1, 0])})
        mixes[domains].to_csv(tmp_path / f"{name}_mixes.csv", index_label="index")
        losses[::-1].to_csv(tmp_path / f"{name}_losses.csv", index_label="index")
    tables = [tmp_path / f"{name}_{kind}.csv" for name in ("train", "test") for kind in ("mixes", "losses")]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.mix_tables", *tables, "loss"])
    assert json.loads(printed) == {"spearman": pytest.approx(1)}


@pytest.mark.parametrize(
    ("weights", "loss", "words"),
    [
        ("-1,2", 3, "negative"),
        ("0,0", 3, "only zeros"),
        ("x,1", 3, "lacks"),
        ("1,0", "inf", "lacks"),
        ("1,0", 2, "rank"),
    ],
)
def test_tables_that_give_no_correlation_are_refused(tmp_path, weights, loss, words):
    (tmp_path / "mixes.csv").write_text(f"index,a,b\n0,0.5,0.5\n1,{weights}\n")
    (tmp_path / "losses.csv").write_text(f"index,loss\n0,2\n1,{loss}\n")
    with pytest.raises(SystemExit, match=words):
        read_runs(tmp_path / "mixes.csv", tmp_path / "losses.csv", "loss")
