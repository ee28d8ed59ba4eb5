import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from megatron_ext.checkpoint.stage_folder import recent_metrics, saved_steps
from midtrain_common.errors import MidtrainError, Stopped
from tests.support.project import Project

EIGHT_STEPS = {"anneal": {"tokens": 1024, "save_every": "2 steps"}}


def without_speed(project):
    return [row | {"tokens_per_second": 0} for row in project.metrics()]


def stop(project, after, **options):
    with pytest.raises(Stopped, match=f"step {after} saved"):
        project.run(stop_after=after, **options)
    return project


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, awkward, pools):
    """A finished run that tests compare with, and must not change."""
    project = Project(tmp_path_factory.mktemp("unbroken"), awkward["olmo3"], pools).change(stages=EIGHT_STEPS)
    project.run()
    return project


@pytest.mark.parametrize(
    "parallel",
    [{}, {"tensor": 2}, *(pytest.param({key: 2}, marks=pytest.mark.slow) for key in ("pipeline", "context"))],
    ids=str,
)
def test_another_layout_resumes_with_the_same_batches(unbroken, project, parallel):
    stop(project.change(stages=EIGHT_STEPS), 3)
    stop(project.change(train={"parallel": parallel}), 5, ranks=2)
    assert "resuming from step 5" in project.change(train={"parallel": None}).run()
    assert project.curve() == pytest.approx(unbroken.curve(), abs=1e-4)
    assert [row["sequences"] for row in project.metrics()] == [row["sequences"] for row in unbroken.metrics()]


def flip_a_byte(folder):
    content = bytearray((path := folder / "__0_0.distcp").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "__0_0.distcp", 1000),
    "flipped": flip_a_byte,
    "no index": lambda folder: (folder / ".metadata").unlink(),
    "no record": lambda folder: (folder / "midtrain.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken, project, damage):
    stop(project.change(stages=EIGHT_STEPS), 5)
    DAMAGE[damage](project.stage() / "checkpoints/step-5")
    words = project.run()
    assert "step-5 is damaged" in words and "resuming from step 4" in words
    assert (project.exported(), without_speed(project)) == (unbroken.exported(), without_speed(unbroken))


@pytest.mark.slow
def test_a_damaged_last_checkpoint_is_not_exported(unbroken, project):
    project.change(stages=EIGHT_STEPS).run()
    shutil.rmtree(project.stage() / "hf")
    flip_a_byte(project.stage() / "checkpoints/step-8")
    assert "resuming from step 6" in project.run()
    assert project.exported() == unbroken.exported()


def test_if_all_are_damaged_the_run_stops(project):
    stop(project.change(stages=EIGHT_STEPS), 3)
    for step in (2, 3):
        flip_a_byte(project.stage() / f"checkpoints/step-{step}")
    with pytest.raises(MidtrainError, match="Every checkpoint of 'anneal' is damaged"):
        project.run()
    assert saved_steps(project.stage()) == [2, 3]


def test_a_full_disk_costs_no_checkpoint(unbroken, project):
    project.change(stages=EIGHT_STEPS, train={"keep_checkpoints": 1})
    with pytest.raises(MidtrainError, match=r"Could not write .*step-6.*resumes from step 4"):
        project.run(fault=("full disk", 5))
    assert os.listdir(project.stage() / "checkpoints") == ["step-4"]
    project.run()
    assert project.exported() == unbroken.exported()


def test_pruning_spares_what_a_later_stage_needs(project):
    branch = {"from": "anneal@30%", "tokens": 128, "mix": {"web": 1}}
    project.change(stages=EIGHT_STEPS | {"branch": branch}).run("anneal")
    assert saved_steps(project.stage()) == [3, 6, 8]
    with pytest.raises(MidtrainError, match=r"needs step 4 of 'anneal'.*--restart anneal"):
        project.change(stages={"branch": {"from": "anneal@50%"}}).command("plan")


def test_an_amended_mix_goes_on_from_where_each_source_stopped(new_project, project):
    stop(project.change(stages=EIGHT_STEPS), 3)
    early = [project.pieces(step) for step in (1, 2, 3)]
    project.change(stages={"anneal": {"mix": {"web": 2, "math": 1, "code": 1}}})
    with pytest.raises(MidtrainError, match=r"(?s)mix shares.0%.code: was null, now 0.25.*--amend"):
        project.run()
    assert "applies from step 4" in project.run("--amend")
    assert project.metrics()[-1]["sequences"] == {"code": 5, "math": 11, "web": 16}
    assert [project.pieces(step) for step in (1, 2, 3)] == early
    assert "Nothing to do" in project.run()

    def sequences_of_web(explained, steps):
        batches = (explained.json("explain", "anneal", "--step", step)["sequences"] for step in range(1, steps + 1))
        return [
            [(d["id"], d["offset"]) for d in s["documents"]] for batch in batches for s in batch if s["source"] == "web"
        ]

    (only_web := new_project().change(stages={"anneal": {"mix": {"web": 1}}})).command("prepare")
    assert sequences_of_web(project, 8) == sequences_of_web(only_web, 4)


def test_amend_takes_nothing_but_the_mix_the_length_and_the_rate(project):
    stop(project.change(stages=EIGHT_STEPS), 3)
    with pytest.raises(MidtrainError, match="z_loss: was"):
        project.change(train={"z_loss": 0}).run("--amend")


def start(project, *arguments):
    command = [sys.executable, "-m", "midtrain", "run", str(project.path), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, start_new_session=True, env=os.environ | {"WANDB_MODE": "offline"}, **pipes)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


def long_run(project, steps):
    sources = {name: {"max_epochs": 99} for name in ("web", "math")}
    return project.change(sources=sources, stages={"anneal": {"tokens": 128 * steps}})


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, os.kill), pytest.param(signal.SIGINT, os.killpg, marks=pytest.mark.slow)],
    ids=["term", "ctrl-c"],
)
def test_a_signal_saves_and_stops(project, number, send):
    process = start(long_run(project, 5000), "--procs", "2")
    wait_for(process, lambda: recent_metrics(project.stage(), None))
    send(process.pid, number)
    words = process.communicate(timeout=120)[0]
    assert process.returncode == 130 and "Traceback" not in words, words
    assert saved_steps(project.stage()) == [len(project.metrics())]


@pytest.mark.slow
def test_wandb_gets_the_metrics(project):
    process = start(project.change(train={"wandb": {"project": "test"}}))
    words = process.communicate(timeout=240)[0]
    assert process.returncode == 0, words
    (log,) = project.stage().glob("wandb/offline-*/*.wandb")
    assert log.read_bytes().count(b"loss_by_source/math") >= 4


@pytest.mark.slow
def test_twenty_kills_change_no_bit(new_project):
    settings = {"precision": "bf16", "save_every": "3 steps", "optimizer": {"skip_step": {"window": 8, "sigma": 1.5}}}
    unbroken, killed = (long_run(new_project().change(train=settings), 150) for _ in range(2))
    assert start(unbroken, "--procs", "2").wait(300) == 0
    rng = random.Random(0)
    inside_a_save = 0

    def saving():
        return any(killed.stage().glob("checkpoints/.step-*.partial/*"))

    for number in range(20):
        process = start(killed, "--procs", "2")
        target = len(recent_metrics(killed.stage(), None)) + rng.randint(1, 4)
        wait_for(process, lambda target=target: len(recent_metrics(killed.stage(), None)) >= target)
        if number % 2:
            wait_for(process, saving)
        time.sleep(rng.uniform(0, 0.1))
        # The ranks must not outlive a command that is killed alone.
        (os.kill if number % 4 == 0 else os.killpg)(process.pid, signal.SIGKILL)
        process.communicate(timeout=60)
        inside_a_save += saving()
    assert start(killed, "--procs", "2").wait(300) == 0
    assert inside_a_save >= 3 and any(row["skipped"] for row in killed.metrics())
    assert (killed.exported(), without_speed(killed)) == (unbroken.exported(), without_speed(unbroken))
