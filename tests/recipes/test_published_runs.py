"""What a sweep from a published run expands into. tests/midtrain/fetching/test_published_sweep.py trains one."""

import math

import pytest

from midtrain_common.errors import MidtrainError
from recipes.expand.run_graph import RunGraph
from recipes.loading.loader import load_recipe


def bridges(*overrides):
    return RunGraph(load_recipe("bridges", overrides))


def pythias_rate(step, period=143_000 - 1430):
    """After a warmup of 1,430 steps, a cosine from 6e-4 towards zero that is cut off at a tenth."""
    return max(6e-4 * (1 + math.cos(math.pi * (step - 1430) / period)) / 2, 6e-5)


def test_each_branch_of_bridges_finishes_pythias_schedule_beside_a_control_of_its_start():
    runs = bridges()
    comparisons = runs.experiments["timing"].comparisons
    assert [len(comparison.arms) for comparison in comparisons] == [3, 3, 4]
    for start, comparison in zip((40_000, 80_000, 120_000), comparisons, strict=True):
        assert comparison.arms[0].label == f"control-step{start}"
        assert comparison.all_runs[0].settings.mix[0].weights == {"pile": 1}
        for run in comparison.all_runs:
            assert runs.recipe.bases[run.parent.name].path == f"EleutherAI/pythia-160m@step{start}"
            assert (run.last_step, run.tokens) == (143_000 - start, (143_000 - start) * 2**21)
            steps = [100, 101, *range(1000, run.last_step + 1, 1000)]
            expected = [pythias_rate(start + 100) / 100, *(pythias_rate(start + step) for step in steps)]
            assert [run.settings.schedule.at(step) for step in [1, *steps]] == pytest.approx(expected)


def test_the_rates_are_near_those_of_gpt_neox_whose_cosine_is_longer_by_the_warmup():
    schedule = bridges().training["timing-control-step40000-seed1"].settings.schedule
    steps = range(100, 103_001, 100)
    assert max(abs(schedule.at(step) - pythias_rate(40_000 + step, period=143_000)) for step in steps) < 6e-6


def test_a_control_goes_on_with_a_moving_mix_and_needs_no_rewarmup():
    runs = bridges(
        "sources.late={files: late.jsonl}",
        "stages.pythia={rewarmup: 0, mix: {0%: {pile: 1}, 100%: {late: 1}}}",
    )
    control = runs.training["timing-control-step80000-seed1"].settings
    assert control.mix[0].weights == pytest.approx({"pile": 63 / 143, "late": 80 / 143})
    assert control.schedule.at(1) == pytest.approx(pythias_rate(80_001))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["stages.timing.sweep.starts=step-50000"], "no checkpoint at step-50000. It has step-40000, "),
        (["stages.timing.sweep.pure_from=step-9"], "no checkpoint at step-9"),
        (["stages.pythia.published.pythia-4k=step-4000"], "no 'pythia-4k' under bases. Did you mean 'pythia-40k'"),
        (["stages.pythia.published.pythia-80k=step-40000"], "step-40000 stands twice"),
        (["bases.pythia-80k.path=EleutherAI/pythia-160m@step8000"], "at step-80000, and its path names step 8000"),
        (["stages.pythia.rewarmup=null"], "rewarmup"),
        (["stages.pythia.rewarmup=20%"], "has 23000 steps left, and its rewarmup takes 28600"),
        (["stages.pythia.lr.warmup=null"], "lr.warmup must be stated"),
        (["stages.pythia.min_lr=1e-3"], "must not be above lr.peak"),
        (["stages.pythia.tokens=200000Mi"], "ends at step 100000"),
        (["stages.timing.sweep.data=pile"], "part of the anchor too"),
        (["stages.timing.from=[pythia, base]"], "only published runs, or only training stages"),
        (["stages.code-sft.from=pythia@50%"], "only a sweep starts from"),
    ],
)
def test_a_run_that_does_not_fit_its_checkpoints_is_refused(overrides, words):
    with pytest.raises(MidtrainError, match=words):
        bridges(*overrides)
