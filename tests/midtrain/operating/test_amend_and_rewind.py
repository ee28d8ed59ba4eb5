"""One trained stage with descendants, which copies of its workdir lengthen, end early and rewind."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.cli import open_workspace
from midtrain.workdir.steering.history import history
from midtrain_common.errors import MidtrainError
from midtrain_common.files import read_json
from slurm.queue import QueuedJob
from tests.support.project import Project

pytestmark = pytest.mark.slow

BATCH = 128
WSD = {"decay": "wsd", "cooldown": "2 steps"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, awkward, pools):
    """`anneal` has 6 steps and keeps steps 2, 3, 4 and 6. `half` started from its step 3, and `after` from its end."""
    project = Project(tmp_path_factory.mktemp("trained"), awkward["llama"], pools)
    child = {"tokens": BATCH, "mix": {"web": 1}, "lr": {"decay": "constant"}, "eval_every": False}
    anneal = {"tokens": 6 * BATCH, "lr": WSD, "save_every": "2 steps", "keep_checkpoints": 4, "eval_every": "2 steps"}
    stages = {
        "anneal": anneal,
        "half": child | {"from": "anneal@50%"},
        "after": child | {"from": "anneal"},
        "blend": {"soup": ["anneal", "half"]},
    }
    project.change(data={"holdout_tokens": 64}, stages=stages).run()
    return project


@pytest.fixture
def project(trained, tmp_path):
    project = Project(tmp_path, None, trained.pools)
    project.recipe = trained.recipe | {"workdir": str(project.work)}
    shutil.copytree(trained.work, project.work)
    return project


class Killed(BaseException):
    pass


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def batches(project, steps, name="anneal"):
    return [project.json("explain", name, "--step", step)["sequences"] for step in steps]


def states(project):
    return {entry["name"]: (entry["state"], entry["from"]) for entry in project.json("plan")["steps"]}


def logged_steps(path):
    return [json.loads(line)["step"] for line in path.read_text().splitlines()]


def test_a_finished_stage_is_lengthened_and_its_descendants_stay(project, trained):
    project.change(stages={"anneal": {"tokens": 10 * BATCH, "keep_checkpoints": 1}})
    assert "which --amend takes from step 7" in " ".join(project.command("plan").split())
    with pytest.raises(MidtrainError, match=r"(?s)tokens: was 768, now 1280.*use --amend"):
        project.run()
    with pytest.raises(MidtrainError, match=r"epochs of 'web'.*max_epochs is 0.08"):
        project.run("--amend", "--set", "sources.web.max_epochs=0.08")
    assert project.exported() == trained.exported()
    with mock.patch("midtrain.workdir.steering.amending.write_stage_record", side_effect=Killed), pytest.raises(Killed):
        project.run("--amend")

    output = " ".join(project.change(stages={"later": project.recipe["stages"]["after"]}).run("--amend").split())
    assert "was 0 at step 6, and will be 0.001 at step 7 and 0 at step 10" in output
    assert "'half', 'after', 'blend' began when 'anneal' had 6 steps" in output
    assert project.metrics()[:6] == trained.metrics()
    assert [row["lr"] for row in project.metrics()[6:]] == pytest.approx([1e-3, 1e-3, 5e-4, 0])
    assert batches(project, [1, 6]) == batches(trained, [1, 6])
    assert saved_steps(project.stage()) == [3, 6, 10]
    assert files_in(project.stage() / "ends/step-6/hf") == files_in(trained.stage() / "hf")
    old_scores = (trained.stage() / "evals.json").read_text()
    assert (
        (project.stage() / "evals-step-6.json").read_text()
        == old_scores
        != (project.stage() / "evals.json").read_text()
    )
    assert states(project) == {
        "anneal": ("done", ["base"]),
        "half": ("done", ["anneal@step-3"]),
        "after": ("done", ["anneal@step-6"]),
        "blend": ("done", ["anneal@step-6", "half"]),
        "later": ("done", ["anneal"]),
    }
    for name in ("half", "after", "blend"):
        assert files_in(project.stage(name)) == files_in(trained.stage(name))
    assert batches(project, [1], "after") == batches(trained, [1], "after")

    project.run("after", "--restart", "after")
    assert project.exported("after") == project.exported("later") != trained.exported("after")


def test_a_rewound_and_amended_stage_equals_one_that_was_planned_so(project, trained):
    project.command("rewind", "anneal", "--step", 2, "--with-descendants")
    changes = {"anneal": {"tokens": 5 * BATCH}, "half": None, "after": None, "blend": None}
    project.change(stages=changes).run("--amend")
    assert [row["lr"] for row in project.metrics()] == pytest.approx([1e-3, 1e-3, 1e-3, 5e-4, 0])
    amended = project.exported()
    project.run("--restart", "anneal")
    assert amended == project.exported() != trained.exported()


def test_a_rewind_leaves_out_batches_and_moves_the_rest_aside(project, trained):
    with pytest.raises(MidtrainError, match=r"after step 4: after, blend\. --with-descendants"):
        project.command("rewind", "anneal", "--step", 4, "--skip-steps", 5)
    assert files_in(project.work / "stages") == files_in(trained.work / "stages")
    project.command("rewind", "anneal", "--step", 4, "--skip-steps", 5, "--with-descendants")
    aside = project.stage() / "rewound/1"
    for name in ("checkpoints/step-6", "hf", "tensorboard"):
        assert files_in(aside / name) == files_in(trained.stage() / name) and not (project.stage() / name).exists()
    assert files_in(aside / "descendants/after") == files_in(trained.stage("after"))
    assert (aside / "evals.json").is_file() and files_in(aside / "scores")
    assert [logged_steps(folder / "evals.jsonl")[-1] for folder in (aside, project.stage())] == [6, 4]
    assert [logged_steps(folder / "metrics.jsonl")[-1] for folder in (aside, project.stage())] == [6, 4]
    (change,) = history(open_workspace(str(project.path), []), "anneal")
    assert (change.kind, change.step, change.last_abandoned_step, change.folder) == ("rewind", 4, 6, aside)
    assert "Nothing to do" in project.command("rewind", "anneal", "--step", 4, "--skip-steps", 5)
    assert batches(project, [4, 5]) == batches(trained, [4, 6])

    project.run()
    # Step 5 has the weights of before, and the batch of the old step 6.
    assert project.metrics()[4]["loss"] != trained.metrics()[4]["loss"]
    assert {state for state, _ in states(project).values()} == {"done"}
    assert files_in(project.stage("half")) == files_in(trained.stage("half"))
    assert batches(project, [1], "half") == batches(trained, [1], "half")
    losses = [json.loads((each.stage() / "evals.json").read_text())["heldout_loss"] for each in (project, trained)]
    assert losses[0] != losses[1]

    listed = {
        Path(entry["path"]) for entry in project.json("clean", "--yes")["paths"] if entry["kind"] == "rewound work"
    }
    assert listed == {aside / name for name in ("checkpoints", "hf", "descendants")}
    assert (aside / "metrics.jsonl").is_file()


def test_what_a_rewind_left_out_is_not_read_by_a_new_branch(project, trained):
    def web_tokens(sequences):
        documents = (each for sequence in sequences if sequence["source"] == "web" for each in sequence["documents"])
        return {(each["id"], each["offset"] + n) for each in documents for n in range(each["tokens"])}

    project.command("rewind", "anneal", "--step", 3, "--skip-steps", "5-6", "--with-descendants")
    whole_epoch = {"from": "anneal@step-3", "tokens": 8192, "batch_tokens": 8192, "mix": {"web": 1}}
    project.change(stages={"branch": whole_epoch}, sources={"web": {"max_epochs": 2}})
    (sequences,) = batches(project, [1], "branch")
    # `anneal` has read 2 sequences in each of its 3 steps, and has left out 4.
    unread = read_json(project.work / "data/web/manifest.json")["train_tokens"] - 10 * 32
    first_epoch = web_tokens(sequences[: -(-unread // 32)])
    used = web_tokens(sequence for batch in batches(trained, [1, 2, 3, 5, 6]) for sequence in batch)
    assert len(first_epoch) == unread and not first_epoch & used


def test_a_stage_goes_back_to_its_start(project, trained):
    project.command("rewind", "after", "--step", 0, "--skip-steps", 1)
    assert saved_steps(project.stage("after")) == []
    project.run("after")
    project.change(stages={"twice": project.recipe["stages"]["after"] | {"tokens": 2 * BATCH}})
    assert batches(project, [1], "after") == batches(project, [2], "twice")
    assert project.metrics("after")[0]["loss"] != trained.metrics("after")[0]["loss"]


@pytest.mark.parametrize("renames", [0, 3, 4, 7, 11, 15])
def test_a_killed_rewind_is_refused_by_run_and_completed_by_the_same_command(project, trained, renames):
    command = ["rewind", "anneal", "--step", 4, "--skip-steps", 5, "--with-descendants"]
    done = []

    def counted(real):
        def rename(path, target):
            if len(done) == renames:
                raise Killed
            done.append(target)
            return real(path, target)

        return rename

    with mock.patch.multiple(Path, rename=counted(Path.rename), replace=counted(Path.replace)), pytest.raises(Killed):
        project.command(*command)
    if project.stage() / "stage.json" in done:
        with pytest.raises(MidtrainError, match="rewind of 'anneal' was interrupted"):
            project.run()
    else:
        assert "Nothing to do" in project.run()
    project.command(*command)
    assert saved_steps(project.stage()) == [2, 3, 4]
    assert batches(project, [5]) == batches(trained, [6])
    aside = project.stage() / "rewound/1"
    assert list(aside.parent.iterdir()) == [aside]
    for name in ("metrics.jsonl", "evals.jsonl", "evals.json", "hf/model.safetensors"):
        assert (aside / name).read_bytes() == (trained.stage() / name).read_bytes()


def test_refusals_change_nothing(project, trained):
    for arguments, message in [
        (["anneal", "--step", 5], "no checkpoint of step 5. It keeps steps 2, 3, 4, 6"),
        (["anneal", "--step", 4, "--skip-steps", "4-5"], "must come after step 4"),
        (["anneal", "--step", 4, "--skip-steps", "6-7"], "no later than its last, 6"),
        (["anneal", "--step", 4, "--skip-steps", "6-5"], "--skip-steps: '6-5'"),
        (["blend", "--step", 0], "is a soup"),
    ]:
        with pytest.raises(MidtrainError, match=message):
            project.command("rewind", *arguments)
    queue = mock.patch("midtrain.commands.rewind.queued_jobs", return_value={"train-after": mock.Mock(QueuedJob)})
    with queue, pytest.raises(MidtrainError, match="train-after are in the queue"):
        project.command("rewind", "after", "--step", 0)
    with open_workspace(str(project.path), []).claim("stage-after"), pytest.raises(MidtrainError, match="is in use"):
        project.command("rewind", "after", "--step", 0)
    for override, message in [("tokens=512", "has taken 6 steps.*rewind"), ("lr.peak=0.1", "no steps left")]:
        with pytest.raises(MidtrainError, match=message):
            project.run("--amend", "--set", f"stages.anneal.{override}")
    assert files_in(project.work / "stages") == files_in(trained.work / "stages")
