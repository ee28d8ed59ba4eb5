"""The job that scores a stage's tasks while it trains, without a cluster."""

import os
import subprocess

import pytest

from tests.slurm.test_scripts import scripts
from tests.slurm.test_watchdog import SUPERVISE


def test_tasks_wait_for_what_the_training_waits_for_and_nothing_waits_for_them(project, monkeypatch):
    monkeypatch.setattr("slurm.queue.answers", lambda: False)
    evals = {"agents": {"commands": [{"name": "bench", "run": ["true", "{model}"]}]}}
    project.change(slurm={"wait_for_base_scores": False})
    written = scripts(project.change(evals=evals, train={"tasks_every": "2 steps"}))
    after = {
        name: set(script.read_text().partition("# To be run after: ")[2].split("\n")[0].split(", "))
        for name, script in written.items()
    }
    assert {"check", "doctor"} <= after["tasks-anneal"] == after["train-anneal"]
    assert not any("tasks-anneal" in jobs for jobs in after.values())
    assert "work_beside train-anneal.midtrain-" in written["tasks-anneal"].read_text()


@pytest.mark.parametrize(
    ("before", "after", "calls"),
    [
        ("7 RUNNING", "7 RUNNING", ["requeue 1", "update JobId=1 StartTime=now+300"]),
        ("7 PENDING", "7 PENDING", ["requeue 1", "update JobId=1 Dependency=after:7"]),
        ("7 RUNNING", "", ["requeue 1"]),
        ("", "", []),
    ],
)
def test_it_gives_its_node_up_until_the_training_can_have_saved_more(tmp_path, before, after, calls):
    """`before` and `after` are what squeue says of the training job, at the start and once the command has ended."""
    tools = {
        "squeue": f"if [[ $* == *--name* ]]; then cat {tmp_path}/beside; else echo RUNNING; fi",
        "scontrol": f'[[ $1 == show ]] || echo "$*" >>{tmp_path}/calls',
        "work": f'echo 300 >"$MIDTRAIN_JOURNAL.later"; echo "{after}" >{tmp_path}/beside',
    }
    for name, text in tools.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    opening = f"source {SUPERVISE}\nask_progress() {{ :; }}\n"
    script = f"{opening}work_beside train {tmp_path}\nsupervise {tmp_path} 0 0 work\n"
    environment = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    # No restart is allowed, and waiting must not count as one.
    for _ in range(3 if calls else 1):
        (tmp_path / "beside").write_text(before)
        (tmp_path / "calls").write_text("")
        subprocess.run(["bash", "-c", script], env=environment, check=True, capture_output=True, timeout=60)
        assert (tmp_path / "calls").read_text().splitlines() == calls
    assert (tmp_path / "1.done").exists() == (not calls)

    (tmp_path / "calls").write_text("")
    training = ["bash", "-c", f"{opening}supervise {tmp_path} 0 0 true\n"]
    subprocess.run(training, env=environment | {"SLURM_JOB_ID": "7"}, check=True, capture_output=True, timeout=60)
    wakings = ["update JobId=1 StartTime=now+130"] if after == "7 RUNNING" else []
    assert (tmp_path / "calls").read_text().splitlines() == wakings
