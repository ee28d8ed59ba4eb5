"""What a job's script tells the `notify` command, with stand-ins for Slurm's commands."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from midtrain.graph.node import HeldBack
from midtrain.runners.notify import Event, JobNotifier, notify_variables
from midtrain.runners.slurm_job import record_failure
from midtrain.workdir.layout import Layout
from midtrain_common.errors import Diverged, MidtrainError
from midtrain_common.installation import ROOT
from recipes.schema.site import Notify
from slurm.environment import write_variables
from slurm.journal import Attempt

CAUSE = 'it said "$(no)" \\ and\nmore'


class Job:
    """A submission's folder, and a script in it that supervises a command with one restart allowed."""

    def __init__(self, folder):
        self.folder = folder
        self.workspace = SimpleNamespace(root=folder, layout=Layout(folder))
        (folder / "code/slurm").mkdir(parents=True)
        (folder / "train-main").mkdir()
        for name in ("supervise.sh", "notify.sh"):
            shutil.copy(ROOT / "slurm" / name, folder / "code/slurm")
        for name, text in {"scontrol": "", "squeue": "echo RUNNING"}.items():
            (folder / name).write_text(f"#!/bin/sh\n{text}\n")
            (folder / name).chmod(0o755)
        self.notify_with(run=f"cat >>{folder}/told")

    def notify_with(self, **keys):
        write_variables(self.folder / "notify.env", notify_variables(self.workspace, Notify(**keys)))

    def leave(self, kind, stage="main"):
        JobNotifier(self.workspace, self.folder / "notify.env").send(Event(kind, stage, CAUSE, None))

    def start(self, command, before="", **variables):
        lines = ["source code/slurm/supervise.sh", "ask_progress() { :; }", "export MIDTRAIN_STAGE=main", before]
        script = "\n".join([*lines, 'supervise "$PWD/train-main" 1 1 bash -c "$0"'])
        path = f"{self.folder}:{os.environ['PATH']}"
        environment = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n", "PATH": path} | variables
        return subprocess.run(
            ["bash", "-c", script, command],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def failing_with(self, error):
        """A command that leaves what a task does after that error."""
        record_failure(Attempt(self.folder / "task"), SimpleNamespace(rank=0), error)
        return 'for file in task.*; do cp "$file" "$MIDTRAIN_JOURNAL.${file#*.}"; done; exit 1'

    @property
    def told(self):
        path = self.folder / "told"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.is_file() else []


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_crash_is_told_only_once_the_watchdog_gives_up(job):
    for _ in range(2):
        assert "Requeueing" in job.start("exit 1").stderr and not job.told
    assert job.start("exit 1").returncode == 1
    (event,) = job.told
    assert (event["event"], event["stage"]) == ("failed", "main") and "Gave up after 1 restarts" in event["text"]


@pytest.mark.parametrize(
    ("error", "kind"), [(MidtrainError, "failed"), (Diverged, "diverged"), (HeldBack, "gate_failed")]
)
def test_a_lasting_failure_is_one_event_and_no_requeue(job, error, kind):
    node = SimpleNamespace(name="train-main", run_name="main", IS_GATE=True, workspace=job.workspace)
    node.scope = job.workspace
    JobNotifier(job.workspace, job.folder / "notify.env").ended(node, error(CAUSE))
    result = job.start(job.failing_with(error(CAUSE)))
    assert result.returncode == 1 and "Requeueing" not in result.stderr
    (event,) = job.told
    assert event["event"] == kind and CAUSE in event["text"]


def test_an_array_fails_as_one(job):
    command = job.failing_with(MidtrainError("a bad line"))
    for element in "23":
        job.start(command, SLURM_JOB_ID=element, SLURM_ARRAY_JOB_ID="1")
    assert len(job.told) == 1


def test_events_come_in_variables_once_and_only_if_wanted(job):
    job.notify_with(
        run='printf "%s|" "$MIDTRAIN_EVENT" "$MIDTRAIN_STAGE" "$MIDTRAIN_MESSAGE" >>said', events="finished"
    )
    for number in "12":
        job.leave("finished")
        job.leave("guard_broken")
        assert job.start("true", SLURM_JOB_ID=number).returncode == 0
    assert (job.folder / "said").read_text() == f"finished|main|{CAUSE}|"


@pytest.mark.parametrize(("command", "note"), [("canary (", "with status"), ("sleep 1000 # canary", "after 1 seconds")])
def test_a_command_that_fails_or_hangs_does_not_fail_the_job_or_show_itself(job, command, note):
    job.notify_with(run=command, timeout="1s")
    job.leave("finished")
    result = job.start("true")
    assert result.returncode == 0 and note in result.stderr and "canary" not in result.stdout + result.stderr


def test_a_job_whose_time_is_up_leaves_its_events_to_the_next(job):
    job.leave("finished")
    assert job.start('touch "$MIDTRAIN_JOURNAL.stop"').returncode == 0 and not job.told
    job.start("true", SLURM_JOB_ID="2")
    assert len(job.told) == 1


def test_an_allocation_tells_while_it_runs(job):
    job.leave("finished")
    result = job.start("until [[ -s told ]]; do sleep 0.05; done", "sleep() { command sleep 0.05; }; notify_meanwhile")
    assert result.returncode == 0 and len(job.told) == 1
