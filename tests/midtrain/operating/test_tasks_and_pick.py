"""Tasks beside the training, and a stage that picks a checkpoint by them."""

import hashlib
import json
import sys

import pytest

from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.needed_steps import read_needed_steps
from megatron_ext.checkpoint.same_model import refuse_repeats
from megatron_ext.checkpoint.stage_folder import saved_steps
from megatron_ext.curves.eval_rows import read_eval_rows
from midtrain.cli import open_workspace
from midtrain.scoring.held_steps import task_steps
from midtrain_common.errors import MidtrainError
from tests.support.project import Project

BENCH = """
import hashlib, json, pathlib, sys
model, folder = map(pathlib.Path, sys.argv[1:])
metrics = folder / "work/stages/anneal/metrics.jsonl"
steps = len(metrics.read_text().splitlines()) if metrics.exists() else 0
if steps == 2 and (folder / "broken").exists():
    sys.exit("out of memory")
weights = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
with (folder / "calls").open("a") as calls:
    print(steps, weights, file=calls)
print(json.dumps({"score": {2: 0.3, 4: 0.9}.get(steps, 0.1)}))
"""
"""Its score depends on how far the stage has come, and so shows when it was called."""


def with_bench(project):
    (script := project.folder / "bench.py").write_text(BENCH)
    command = {"name": "bench", "run": [sys.executable, "-S", str(script), "{model}", str(project.folder)]}
    return project.change(
        train={"keep_checkpoints": 1, "tasks_every": "2 steps"},
        stages={"anneal": {"tokens": 768}},
        evals={"agents": {"commands": [command]}},
    )


def curve(project):
    return {row["step"]: row["capabilities"]["agents"]["commands"]["bench"] for row in read_eval_rows(project.stage())}


@pytest.fixture(scope="module")
def picked(tmp_path_factory, awkward, pools):
    project = with_bench(Project(tmp_path_factory.mktemp("picked"), awkward["olmo3"], pools))
    pick = {"best": "anneal", "by": "agents", "every": "2 steps"}
    later = {"from": "best", "tokens": 128, "mix": {"web": 1, "math": 1}}
    project.change(stages={"best": {"pick": pick}, "later": later, "branch": later | {"from": "anneal@step-4"}})
    project.run("later")
    return project


@pytest.mark.slow
def test_tasks_are_scored_while_the_stage_trains(picked):
    assert curve(picked) == {2: 0.3, 4: 0.9, 6: 0.1}
    assert any((picked.stage() / "tensorboard" / "tasks").iterdir())


@pytest.mark.slow
def test_a_pick_is_the_best_checkpoint_in_weights_moments_and_unread_data(picked):

    choice_path = picked.stage("best") / "choice.json"
    choice = json.loads(choice_path.read_text())
    assert choice["candidates"] == {"anneal@step-2": 0.3, "anneal@step-4": 0.9, "anneal": 0.1}
    weights_by_step = dict(line.split() for line in (picked.folder / "calls").read_text().splitlines())
    assert hashlib.sha256(picked.exported("best")).hexdigest() == weights_by_step["4"]
    history = json.loads((picked.stage("best") / "hf" / "midtrain.json").read_text())["history"]
    assert [(entry["name"], entry.get("tokens")) for entry in history] == [("anneal@step-4", 512), ("best", None)]
    assert "The weights of anneal@step-4." in (picked.stage("best") / "hf" / "README.md").read_text()
    pick_and_winner = [picked.stage("best") / "hf", picked.stage() / "checkpoints/step-4"]
    with pytest.raises(MidtrainError, match="hold the same model"):
        refuse_repeats(list(map(open_checkpoint, pick_and_winner)))

    batch = picked.json("explain", "later", "--step", 1)
    choice_path.unlink()
    assert picked.json("explain", "later", "--step", 1) == batch
    picked.run()
    assert json.loads(choice_path.read_text()) == choice
    assert picked.exported("later") == picked.exported("branch")
    assert "chose anneal@step-4" in picked.command("status")


@pytest.mark.slow
def test_failed_tasks_stop_no_training_are_reported_and_keep_their_checkpoints(project, picked):
    with_bench(project)
    (broken := project.folder / "broken").touch()
    with pytest.raises(MidtrainError, match="The tasks of 'anneal@step-2' failed"):
        project.run()
    assert project.exported() == picked.exported()
    assert saved_steps(project.stage()) == [2, 4, 6]
    assert "The tasks of 'anneal@step-2' failed" in project.command("status")
    assert "tasks of &#39;anneal@step-2&#39; failed" in (project.work / "report.html").read_text()
    broken.unlink()
    project.run()
    assert curve(project).keys() == {2, 4, 6}
    assert not read_needed_steps(project.work / "needed" / "anneal")
    assert "failed" not in project.command("status").replace(str(project.work), "")


@pytest.fixture
def unrun(tmp_path):
    return with_bench(Project(tmp_path, tmp_path / "base", None))


@pytest.mark.parametrize(
    ("steps", "train", "expected"),
    [
        (24_000, {}, range(2400, 24_000, 2400)),
        (24_000, {"save_every": "1000 steps"}, range(3000, 24_000, 3000)),
        (24_000, {"eval_every": False}, []),
        (24_000, {"tasks_every": False}, []),
        (999, {}, []),
        (12, {"eval_every": "2 steps", "save_every": "4 steps"}, [4, 8]),
        (12, {"tasks_every": "50%"}, [6]),
    ],
)
def test_the_steps_that_tasks_are_scored_at(unrun, steps, train, expected):
    unrun.change(train={"tasks_every": "auto"} | train, stages={"anneal": {"tokens": 128 * steps}})
    workspace = open_workspace(str(unrun.path), None)
    assert list(task_steps(workspace.recipe, workspace.runs.training["anneal"])) == list(expected)


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        ({"best": "base"}, "no training stage"),
        ({"best": ["anneal", "anneal@50%"]}, "each run once"),
        ({"by": "agent"}, "no capability 'agent'"),
        ({"metric": "loss"}, "has no 'loss'. It has bench"),
        ({"every": "6 steps"}, "less than the 6"),
    ],
)
def test_a_pick_that_cannot_choose_is_refused(unrun, pick, message):
    unrun.change(stages={"best": {"pick": {"best": "anneal", "by": "agents"} | pick}})
    with pytest.raises(MidtrainError, match=message):
        open_workspace(str(unrun.path), None)
