"""What the training job does besides training: scores along the way, a stop on divergence, traces and rank times."""

import gzip
import json
import os
import signal
import socket

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ext.checkpoint.stage_folder import SPIKES, saved_steps
from megatron_ext.curves.divergence import read_divergence
from megatron_ext.curves.eval_rows import eval_curves, read_eval_rows
from megatron_ext.curves.rank_times import read_rank_times
from megatron_ext.curves.spikes import read_spikes
from midtrain_common.errors import Diverged, Stopped
from tests.midtrain.test_interruptions import start, wait_for, without_speed
from tests.support.corpus import EOD, tagged_documents, write_documents
from tests.support.models import load, mean_loss

QUESTIONS = tagged_documents(7, 6, longest=25)


def watched(project, steps=6, **train):
    """Gives the project held-out text and a capability, which are scored at every second step."""
    loss_sets = [{"files": str(write_documents(project.folder / "test.jsonl", QUESTIONS))}, "math"]
    return project.change(
        data={"holdout_tokens": 200},
        evals={"math": {"loss": loss_sets}},
        train={"eval_every": "2 steps", "save_every": "2 steps", "keep_checkpoints": 9, **train},
        stages={"anneal": {"tokens": 128 * steps}},
    )


def losses(scores):
    """What a row of `evals.jsonl` shares with an `evals.json`."""
    math = scores["capabilities"]["math"]
    return scores["heldout_loss"], math["loss"], math["bits_per_byte"], math["loss_by_set"]


def along_the_way(project):
    return {row["step"]: losses(row) for row in read_eval_rows(project.stage())}


def evaluated(project, step, ranks):
    project.command("eval", f"anneal@step-{step}", ranks=ranks)
    return losses(json.loads((project.stage() / f"evals-step-{step}.json").read_text()))


def checkpoint_files(project, step):
    """The checksums of the files that hold the fp32 weights and the moments."""
    files = json.loads((project.stage() / f"checkpoints/step-{step}/midtrain.json").read_text())["files"]
    return {name: entry for name, entry in files.items() if name.endswith(".distcp")}


def on_tensorboard(project, name):
    return [(e.step, e.value) for e in EventAccumulator(str(project.stage() / "tensorboard")).Reload().Scalars(name)]


def test_scores_are_the_models_losses_and_a_changed_evaluation_begins_a_new_curve(project):
    with pytest.raises(Stopped):
        watched(project, steps=5).run(stop_after=3)
    project.change(evals={"math": {"limit": 3}}).run()
    rows = read_eval_rows(project.stage())
    assert [(row["step"], row["tokens"]) for row in rows] == [(2, 256), (4, 512), (5, 640)]
    expected = mean_loss(load(project.stage() / "hf"), [[*ids, EOD] for ids in QUESTIONS[:3]])[0].item()
    assert rows[-1]["capabilities"]["math"]["loss_by_set"]["test"] == pytest.approx(expected, abs=1e-4)
    assert losses(rows[-1]) == losses(json.loads((project.stage() / "evals.json").read_text()))
    steps = {
        "heldout_loss/code": [2, 4, 5],
        "capabilities/math/loss": [2],
        "capabilities/math/loss from step 4": [4, 5],
    }
    curves = {curve.name: curve.points for curve in eval_curves(rows)}
    for name in steps:
        assert [step for step, *_ in curves[name]] == steps[name]
        assert on_tensorboard(project, name) == [(step, pytest.approx(value)) for step, _, value in curves[name]]


@pytest.mark.slow
def test_scoring_changes_no_bit_and_equals_eval_on_two_ranks_and_through_a_kill(new_project):
    plain = watched(new_project(), 20, precision="bf16", eval_every=False, save_every="6 steps")
    killed = watched(new_project(), 20, precision="bf16", save_every="6 steps")
    plain.run(ranks=2)
    process = start(killed, "--procs", "2")
    wait_for(process, lambda: 6 in saved_steps(killed.stage()) and 8 in along_the_way(killed))
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate(timeout=60)
    resumed_step = max(saved_steps(killed.stage()))
    # The next job gives way to a stop in the middle of scoring, and the one after it makes up for that.
    with pytest.raises(Stopped, match=f"step {resumed_step + 2} saved"):
        killed.run(ranks=2, fault=("stop during scoring", resumed_step + 1))
    assert max(along_the_way(killed)) == resumed_step
    killed.run(ranks=2)

    assert checkpoint_files(killed, 20) == checkpoint_files(plain, 20) != {}
    assert (killed.exported(), without_speed(killed)) == (plain.exported(), without_speed(plain))
    assert not read_eval_rows(plain.stage())
    lines = (killed.stage() / "evals.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(2, 21, 2))
    assert [step for step, _ in on_tensorboard(killed, "heldout_loss/web")] == list(range(2, 21, 2))
    for step in (6, resumed_step + 2, 18):
        assert along_the_way(killed)[step] == evaluated(killed, step, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "stage"),
    [
        ({"parallel": {"tensor": 2}, "recompute": True}, {}),
        ({"parallel": {"pipeline": 2}}, {}),
        ({"parallel": {"context": 2}}, {}),
        ({"precision": "fp32"}, {"precision": "bf16"}),
    ],
    ids=["tensor", "pipeline", "context", "scored in another precision"],
)
def test_in_any_layout_scoring_changes_no_bit_and_equals_eval(new_project, train, stage):
    plain, scored = (watched(new_project("llama"), 3, **train).change(stages={"anneal": stage}) for _ in range(2))
    for project in (plain.change(train={"eval_every": False}), scored):
        with pytest.raises(Stopped):
            project.change(stages={"anneal": {"tokens": 512}}).run(ranks=2, stop_after=3)
    assert checkpoint_files(scored, 3) == checkpoint_files(plain, 3)
    assert along_the_way(scored) == {2: evaluated(scored, 2, ranks=2)}


@pytest.mark.slow
def test_by_default_a_long_stage_is_scored_and_a_short_one_is_not(project):
    stages = {"anneal": {"tokens": 128 * 101, "mix": {"web": 1}}, "short": {"tokens": 512, "mix": {"web": 1}}}
    project.change(sources={"web": {"max_epochs": 9}, "math": None, "code": None}, data={"holdout_tokens": 100})
    assert "scored every 100 steps" in project.change(stages=stages).run()
    assert [row["step"] for row in read_eval_rows(project.stage())] == [100, 101]
    assert not read_eval_rows(project.stage("short"))


def without_slurm(monkeypatch):
    """Gives `submit` an empty queue, and returns the list that gets the names of the jobs that it would queue."""
    enqueued = []
    monkeypatch.setattr("slurm.queue.answers", lambda: False)
    monkeypatch.setattr("slurm.queue.queued", lambda _: {})
    for limit in ("largest_array", "most_elements", "check_requests"):
        monkeypatch.setattr(f"slurm.limits.{limit}", lambda *_: None)
    monkeypatch.setattr(
        "midtrain.commands.submit.enqueue", lambda scripts, *_: enqueued.extend(job.name for job in scripts.values())
    )
    return enqueued


@pytest.mark.slow
def test_a_divergence_saves_and_stops_until_the_user_decides(project, monkeypatch):
    train = {"batch_tokens": 256, "save_every": "2 steps", "keep_checkpoints": 1, "divergence": {"steps": 6}}
    project.change(train=train, stages={"anneal": {"tokens": 256 * 28}})
    advice = r"(?s)since step 13.*explain RECIPE anneal --step 13.*rewind RECIPE anneal --step 10 --skip-steps 12-13"
    with pytest.raises(Stopped):
        project.run(fault=("ruin", 12), stop_after=15)
    (project.stage() / SPIKES).unlink()
    with pytest.raises(Diverged, match=advice):
        project.run()
    assert (saved_steps(project.stage()), read_divergence(project.stage()).step) == ([10, 18], 18)
    (spike,) = read_spikes(project.stage()).spikes
    assert (spike.first_step, spike.last_step, spike.has_ended) == (13, 18, False)
    with pytest.raises(Diverged, match=f"{advice}.*no step was taken"):
        project.run()
    assert len(project.metrics()) == 18
    enqueued = without_slurm(monkeypatch)
    project.change(slurm={"nodes": 1, "gpus_per_node": 1, "doctor": False})
    assert "No job is queued for what has diverged" in project.command("submit", "--dry-run")
    with pytest.raises(Diverged, match="No job is queued for what has diverged, 'anneal'"):
        project.command("submit")
    assert not enqueued
    project.command("submit", "--set", "train.divergence=false")
    assert "train-anneal" in enqueued
    # An amendment gets as many steps to help as the rise had.
    with pytest.raises(Diverged, match="checkpoint of step 24"):
        project.change(train={"lr": {"peak": 5e-4}}).run("--amend")
    with pytest.raises(Stopped):
        project.run("--set", "train.divergence=false", stop_after=25)
    assert (saved_steps(project.stage()), read_divergence(project.stage())) == ([10, 25], None)
    project.command("rewind", "anneal", "--step", 10, "--skip-steps", "12-13")
    project.run("--amend")
    assert (saved_steps(project.stage()), read_spikes(project.stage()).spikes) == ([28], [])


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [{}, {"tensor": 2}], ids=str)
def test_the_slowest_rank_is_named_and_chosen_steps_are_traced(project, parallel):
    project.change(train={"parallel": parallel, "profile": {"steps": 3, "ranks": [1]}})
    words = project.run(ranks=2, fault=("slow rank", 1))
    # Rank 0 waits for rank 1 all the while, so its steps take just as long.
    assert f"slowest rank: 1 on {socket.gethostname()}" in words and read_rank_times(project.stage()).slowest == 1
    (trace,) = (project.stage() / "traces").iterdir()
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert trace.name == "step-3-rank-1.json.gz" and {"step 3", "aten::mm"} <= names
