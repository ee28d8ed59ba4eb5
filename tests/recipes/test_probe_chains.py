"""How probes chain, and what may start from them."""

import json

import pytest

from midtrain_common.errors import MidtrainError
from recipes.expand.run_graph import RunGraph
from recipes.loading.loader import load_recipe, merge

PROBE = {"sft": "answers", "tokens": 256, "lr": {"peak": 1e-4}}
RECIPE = {
    "base": "base-model",
    "sources": {
        "web": {"files": "web.jsonl", "role": "anchor"},
        "math": {"files": "math.jsonl"},
        "answers": {"files": "answers.jsonl", "prompt": "{question}\n", "text": "{answer}"},
    },
    "train": {"seq_len": 32, "batch_tokens": 128, "lr": {"peak": 1e-3, "warmup": 0}},
    "evals": {"math": {"loss": [{"files": "test.jsonl"}]}},
    "stages": {
        "third": PROBE | {"from": "second"},
        "second": PROBE | {"from": "first"},
        "first": PROBE,
        "screen": {"microanneal": {"anchor": "web", "candidates": ["math"]}, "tokens": 256, "judge_after": "third"},
    },
}


@pytest.fixture
def expand(tmp_path):
    def expand(**changes):
        (path := tmp_path / "recipe.yaml").write_text(json.dumps(merge(RECIPE, changes)))
        return RunGraph(load_recipe(str(path)))

    return expand


def parents(runs, stage):
    return {run.name: str(run.parent) for run in runs.probe_runs(stage)}


def test_arms_go_through_the_whole_chain_and_are_judged_after_it(expand):
    runs = expand()
    screen = runs.experiments["screen"]
    assert [screen.judged(run) for run in screen.all_runs] == list(parents(runs, "third"))
    assert parents(runs, "first") == {"first-screen-control": "screen-control", "first-screen-math": "screen-math"}
    assert parents(runs, "third")["third-second-first-screen-math"] == "second-first-screen-math"
    assert len(runs.needed_for(["screen"])) == 8 and all(run.is_arm for run in runs.by_name.values())


def test_a_later_probe_takes_each_model_of_the_one_before_and_its_own(expand):
    runs = expand(stages={"first": {"from": "base"}, "third": {"from": ["second", "base"]}})
    assert list(parents(runs, "third").values()) == ["base", *parents(runs, "second")]
    assert [run.is_arm for run in runs.probe_runs("third")] == [False, False, True, True]


def test_a_sweep_is_judged_after_a_chain(expand):
    sweep = {"sweep": {"data": "math", "starts": ["50%"], "shares": [0.5]}, "from": "main", "judge_after": "second"}
    runs = expand(stages={"screen": None, "main": {"tokens": 512, "mix": {"web": 1}}, "when": sweep})
    when = runs.experiments["when"]
    assert [when.judged(run) for run in when.all_runs] == [f"second-first-{run.name}" for run in when.all_runs]
    assert all(when.judged(run) in runs.training for run in when.all_runs)


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ({"first": {"from": "third"}}, "in a circle: .*Change 'from'"),
        ({"screen": {"from": "first"}}, "in a circle: .*'judge_after'"),
        ({"screen": {"judge_after": "screen"}}, "screen.judge_after: there is no probe 'screen'. Name one of third"),
        ({"third": {"from": ["first", "second"]}}, "follows both 'first' and 'second'.*stages.third.from"),
        (
            {"screen": None, "when": {"sweep": {"data": "math", "starts": ["50%"], "shares": [0.5]}, "from": "first"}},
            "stages.when.from: 'first-base' has been through the SFT probe 'first'.*Start from 'base'",
        ),
    ],
)
def test_a_chain_that_cannot_be_run_is_refused(expand, stages, words):
    with pytest.raises(MidtrainError, match=words):
        expand(stages=stages)
