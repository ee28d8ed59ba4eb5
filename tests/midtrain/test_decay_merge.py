"""`weights: linear_decay`: the merge of a constant-rate run's checkpoints that stands in for a decay."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from megatron_ext.checkpoint.needed_steps import read_needed_steps
from megatron_ext.checkpoint.stage_folder import prune, saved_steps
from midtrain.checkpoint_io import open_checkpoints
from midtrain.cli import app, open_workspace
from midtrain.workdir.steering.schedule import AmendedSchedule, SchedulePiece
from midtrain_common.errors import MidtrainError, Stopped
from recipes.expand.decay_merge import linear_decay_shares, refuse_changing_rate
from recipes.schema.training import Schedule
from tests.support.project import Project

MAIN = {
    "tokens": 12 * 128,
    "mix": {"web": 1},
    "lr": {"peak": 1e-2, "warmup": "3 steps", "decay": "wsd", "cooldown": "2 steps"},
    "save_every": "1 step",
    "keep_checkpoints": 7,
}


def sgd(start, gradients, rates):
    """Returns the weights before and after each step of torch's SGD, on losses that are linear in them."""
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.SGD([weights])
    path = [start]
    for gradient, rate in zip(gradients, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (weights @ gradient).backward()
        optimizer.step()
        path.append(weights.detach().clone())
    return path


@pytest.mark.parametrize("steps", [[10, 20, 30, 40], [7, 8, 9, 10, 11], [3, 4, 21, 26, 60], [90, 5, 41], [1, 9]])
def test_the_merge_is_sgd_under_a_linear_decay_if_the_gradient_changes_only_at_checkpoints(steps):
    first, last = min(steps), max(steps)
    draws = torch.randn(1 + len(steps), 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    gradients = [draws[sum(saved < step for saved in steps)] for step in range(first + 1, last + 1)]
    decay = Schedule(peak=0.1, final=0, warmup_steps=0, decay_after=0, steps=last - first, cosine=False)
    constant = sgd(draws[0], gradients, [0.1] * len(gradients))
    decayed = sgd(draws[0], gradients, [decay.at(step + 1) for step in range(len(gradients))])
    shares = linear_decay_shares(steps)
    merged = sum(share * constant[step - first] for step, share in zip(steps, shares, strict=True))
    torch.testing.assert_close(merged, decayed[-1], rtol=0, atol=1e-12)
    assert min(shares) >= 0


def test_a_rate_that_dips_between_two_checkpoints_is_refused():
    flat = Schedule(peak=1, final=0, warmup_steps=0, decay_after=30, steps=30, cosine=False)
    pieces = [SchedulePiece(after=0, curve=flat), SchedulePiece(after=12, curve=flat, start_rate=0.5, ramp_steps=3)]
    amended = AmendedSchedule(**dict(flat), pieces=pieces)
    refuse_changing_rate("main", amended, [14, 20])
    with pytest.raises(MidtrainError, match=r"is 0\.833333 at step 14 and 1 at step 20"):
        refuse_changing_rate("main", amended, [10, 20])


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ({"soup": ["main"], "last": 4}, "constant learning rate from step 9 to step 12 of 'main'"),
        ({"soup": ["main@step-8", "main@step-1"]}, "at step 2 and 0.01 at step 8"),
        ({"soup": ["seeded"], "last": 2}, "one run, and these are of seeded-seed1, seeded-seed2"),
        ({"soup": ["base", "main@step-5"]}, "one run, and these are of base, main"),
        ({"soup": ["main@step-5"]}, "two or more models"),
        ({"soup": ["main@step-8"], "last": 3, "select": "greedy"}, "needs them all"),
        ({"soup": ["main@step-8"], "last": 3, "weights": "cosine"}, "list of numbers, or linear_decay"),
        ({"soup": ["main@step-8"], "last": 2, "weights": [True, 2]}, "list of numbers"),
        ({"soup": ["main@step-8"], "last": 2, "weights": [1, -2]}, "weights.1: expected a value above 0"),
    ],
)
def test_what_stands_for_no_decay_is_refused(project, tail, message):
    stages = {"main": MAIN, "seeded": MAIN | {"seeds": [1, 2]}, "tail": {"weights": "linear_decay"} | tail}
    with pytest.raises(MidtrainError, match=message):
        open_workspace(str(project.change(stages=stages).path), [])


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, awkward, pools):
    """A run that has taken 8 of its 12 steps, and keeps the last seven."""
    project = Project(tmp_path_factory.mktemp("stopped"), awkward["olmo3"], pools)
    with pytest.raises(Stopped):
        project.change(stages={"anneal": None, "main": MAIN}).run(stop_after=8)
    return project


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_stage_and_the_command_merge_a_stopped_run_alike_and_leave_it_as_it_is(stopped, tmp_path):
    checkpoints = stopped.stage("main") / "checkpoints"
    before = stamps(checkpoints), stopped.metrics("main")
    uneven = ["main@step-2", "main@step-8", "main@step-4"]
    printed = stopped.change(stages={"tail": {"soup": uneven, "weights": "linear_decay"}}).run("tail")
    assert "linear decay from step 2 to step 8" in printed
    assert (stamps(checkpoints), stopped.metrics("main")) == before
    command("soup", *uneven, "--recipe", stopped.path, "--weights", "linear_decay", "--out", tmp_path / "merge")
    assert (tmp_path / "merge" / "model.safetensors").read_bytes() == stopped.exported("tail")

    # The rates of steps 3 to 8 would be 5/6 to 0/6: a mean of 3/4 up to step 4, and of 1/4 from there.
    shares = {8: 1 / 4, 4: 1 / 2, 2: 1 / 4}
    record = json.loads((stopped.stage("tail") / "hf" / "midtrain.json").read_text())
    assert [(each["name"], each["weight"]) for each in record["ingredients"]] == [
        (f"main@step-{step}", pytest.approx(share)) for step, share in shares.items()
    ]
    for step in shares:
        command("convert", checkpoints / f"step-{step}", "--to", "hf", "--out", tmp_path / str(step))
    weights = {step: load_file(tmp_path / str(step) / "model.safetensors") for step in shares}
    for name, merged in load_file(tmp_path / "merge" / "model.safetensors").items():
        torch.testing.assert_close(merged, sum(share * weights[step][name] for step, share in shares.items()))


@pytest.mark.slow
def test_the_command_refuses_checkpoints_whose_rate_changed_or_is_unknown(stopped, tmp_path):
    checkpoints = stopped.stage("main") / "checkpoints"
    options = ["--weights", "linear_decay", "--out", tmp_path / "merge"]
    copy = shutil.copytree(checkpoints / "step-7", tmp_path / "step-7")
    with pytest.raises(MidtrainError, match="needs the step and the learning rates of"):
        command("soup", checkpoints / "step-8", copy, *options)
    other = shutil.copytree(stopped.stage("main"), tmp_path / "work" / "stages" / "main") / "checkpoints"
    with pytest.raises(MidtrainError, match="checkpoints of one run"):
        command("soup", checkpoints / "step-8", other / "step-7", *options)
    (other / "step-2").rename(other / "step-1")
    with pytest.raises(MidtrainError, match="constant learning rate from step 1 to step 8"):
        command("soup", other.parent, "--last", 7, *options)
    with pytest.raises(MidtrainError, match="needs them all"):
        command("soup", other.parent, "--last", 3, "--greedy", "--score", "text.jsonl", *options)


@pytest.mark.slow
def test_a_running_job_prunes_no_checkpoint_while_the_command_merges_it(stopped, tmp_path):
    work = shutil.copytree(stopped.work, tmp_path / "work", ignore=shutil.ignore_patterns("needed"))
    workspace = open_workspace(str(stopped.path), [f"workdir={work}"])
    stage, marks = workspace.layout.stage("main"), workspace.layout.needed_steps("main")

    def open_after_a_save(*arguments):
        prune(stage, 1, read_needed_steps(marks))
        return open_checkpoints(*arguments)

    job = workspace.claim("stage-main")
    with workspace.locked(), job, mock.patch("midtrain.commands.soup.open_checkpoints", open_after_a_save):
        printed = command("soup", stage, "--last", 3, "--weights", "linear_decay", "--out", tmp_path / "merge")
    assert "linear decay from step 6 to step 8" in printed
    assert saved_steps(stage) == [6, 7, 8] and not read_needed_steps(marks)
