"""A metric's signal and noise: on simulated experiments whose truth is known, and from a workdir's scores."""

import statistics

import numpy as np
import pytest

from evals.report.signal_tables import in_words
from evals.stats.signal_to_noise import signal_to_noise
from tests.midtrain.test_experiments import SCREEN, read, with_candidates


def simulated(signal, arms, seeds, trials):
    """The noise is 1. Each seed also shifts all of its arms alike, which tells none of them apart."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(arms, 1))
    truth *= signal / truth.std(ddof=1)
    runs = truth + rng.normal(size=(trials, arms, seeds)) + 3 * rng.normal(size=(trials, 1, seeds))
    return [signal_to_noise(values) for values in runs]


@pytest.mark.parametrize("signal", [1, 4])
def test_the_known_signal_and_noise_are_found(signal):
    results = simulated(signal, arms=12, seeds=2, trials=500)
    # Without the correction, the first would be 0.5 higher.
    assert statistics.fmean(result.signal**2 for result in results) == pytest.approx(signal**2, abs=0.1 * signal)
    assert statistics.fmean(result.noise**2 for result in results) == pytest.approx(1, abs=0.06)
    assert statistics.median(result.ratio for result in results) == pytest.approx(signal, rel=0.1)


def test_arms_that_are_alike_are_told_apart_one_time_in_twenty():
    results = simulated(0, arms=4, seeds=3, trials=1000)
    assert statistics.fmean(result.separates for result in results) == pytest.approx(0.05, abs=0.02)
    assert all(result.separates for result in simulated(4, arms=4, seeds=3, trials=20))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([[1], [2]], "unknown: one seed"),
        ([[0.1, 0.1, 0.1]] * 3, "no: all arms score alike"),
        ([[0, 0], [0.1, 0.1]], "unknown: the seeds score alike"),
    ],
)
def test_without_noise_to_go_by_there_is_no_ratio(values, words):
    result = signal_to_noise(np.array(values, float))
    assert (result.ratio, result.separates, in_words(result)) == (None, None, words)


@pytest.mark.slow
def test_the_report_has_every_metric_of_every_experiment(project):
    lab = with_candidates(project)
    alone = SCREEN | {"tokens": 512, "seeds": [1]}
    stages = {"screen": alone | {"seeds": [1, 2]}, "watched": alone | {"eval_every": "1 step"}}
    lab.change(stages=stages, evals={"general": {"loss": ["web", "useless"]}}).run()
    by_name = {each["experiment"]: each["metrics"] for each in lab.json("report")["signal_to_noise"]}
    metrics = {(each["capability"], each["measure"]): each for each in by_name["screen"]}
    # An arm is not judged on the held-out text of its own candidate, so that text is in no mean either.
    arms = {("math", None): 3, ("general", None): 3, ("general", "web"): 3, ("general", "useless"): 2}
    assert {key: each["arms"] for key, each in metrics.items()} == arms
    assert metrics["general", None]["signal"] == metrics["general", "web"]["signal"]

    useful, useless = (read(lab, "screen")[arm]["targets"][0] for arm in ("useful", "useless"))
    variance = statistics.variance([useful["control"], useful["value"], useless["value"]]) - useful["seed_sd"] ** 2 / 2
    assert metrics["math", None]["noise"] == pytest.approx(useful["seed_sd"])
    assert metrics["math", None]["ratio"] == pytest.approx(variance**0.5 / useful["seed_sd"])

    # How far a score jumps along a run says little of what another seed would give.
    assert {(each["noise"], each["ratio"]) for each in by_name["watched"]} == {(None, None)}
    for shown in (lab.command("report"), (lab.work / "report.html").read_text()):
        assert "screen: signal and noise, over 2 seeds" in shown and "unknown: one seed" in shown
