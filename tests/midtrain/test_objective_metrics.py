"""`by`: an objective over any metrics. tests/evals/test_long_and_tool_runs.py trains one."""

import pytest

from midtrain_common.errors import MidtrainError
from recipes.expand.run_graph import RunGraph
from recipes.loading.loader import load_recipe
from tests.midtrain.test_experiments import with_candidates
from tests.support.project import Project

MIXES = {"current": {"web": 1}, "proposed": {"web": 1, "useful": 1}}
SEARCH = {"anchor": "web", "candidates": ["useful"], "for_tokens": 4096, "runs": 5}


def command(**keys):
    return {"commands": [{"name": "bench", "run": "bench {model}", **keys}]}


def objective_of(folder, kind, keys):
    lab = with_candidates(Project(folder, folder / "base", None)).change(
        evals={
            "tools": {"tool_call_loss": {"files": "calls.json"}, "tool_calls": {"files": "calls.json"}},
            "long": {"ruler": {"lengths": 4096, "tasks": "vt"}},
            "solved": command(),
            "errors": command(higher_is_better=False),
        },
        stages={"trial": {kind: ({"mixes": MIXES} if kind == "integration" else SEARCH) | keys, "tokens": 256}},
    )
    runs = RunGraph(load_recipe(str(lab.path), []))
    experiment = runs.experiments["trial"]
    (target,) = experiment.settings.design.targets_for(experiment.arms[1], runs.recipe)
    return {(part.name, part.metric): weight for part, weight in target.parts.items()}


@pytest.mark.parametrize(
    ("kind", "by", "parts"),
    [
        ("integration", "ruler", {("long", "ruler"): 1}),
        ("fit_mix", {"tools": "tool_call_loss"}, {("math", "loss"): 3, ("tools", "tool_call_loss"): 1}),
        ("fit_mix", {"tools": "tool_calls", "solved": "bench"}, {("tools", "tool_calls"): 1, ("solved", "bench"): 2}),
    ],
)
def test_an_objective_takes_the_metric_that_is_named_for_each_capability(tmp_path, kind, by, parts):
    objective = {name: weight for (name, _), weight in parts.items()}
    assert objective_of(tmp_path, kind, {"objective": objective, "by": by}) == parts


@pytest.mark.parametrize(
    ("objective", "by", "words"),
    [
        (["tools"], "loss", "evals.tools has none. It has tool_calls, tool_call_loss"),
        (["math"], {"maths": "loss"}, "'maths' is not in the objective"),
        (["math", "long"], {"long": "ruler"}, "evals.math is a loss, and the ruler of evals.long is a score"),
        (["solved", "errors"], "bench", "evals.errors is a score that should fall"),
        ([], "ruler", "'by' chooses the metrics of 'objective'"),
    ],
)
def test_a_choice_that_gives_no_sound_mean_is_refused(tmp_path, objective, by, words):
    with pytest.raises(MidtrainError, match=words):
        objective_of(tmp_path, "integration", {"objective": dict.fromkeys(objective, 1), "by": by})
