"""Calls to Slurm's own commands: reading the queue, submitting and cancelling."""

import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from midtrain_common.errors import MidtrainError
from slurm.journal import Journal

TIMEOUT = 120
"""Seconds to wait for a Slurm command to answer, and for cancelled jobs to end."""


def slurm(*command: str) -> str:
    """Runs one of Slurm's commands, and returns its output."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    except FileNotFoundError:
        raise MidtrainError(f"There is no {command[0]} here. Use a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise MidtrainError(f"{command[0]} did not answer within {TIMEOUT} seconds.") from None
    if result.returncode:
        raise MidtrainError(f"{command[0]} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout


def answers() -> bool:
    """Whether Slurm's commands are installed and reach a cluster. A dry run also works where they do not."""
    try:
        return bool(slurm("scontrol", "show", "config"))
    except MidtrainError:
        return False


@dataclass(frozen=True)
class QueuedJob:
    """A pending or running job, as squeue shows it."""

    id: str
    state: str
    reason: str
    """What a pending job waits for."""
    time_left: str
    script: Path


def queued(journal: Journal) -> dict[str, QueuedJob]:
    """The workdir's pending and running jobs, by name. An array is one job, which is running if any element is."""
    jobs: dict[str, QueuedJob] = {}
    for line in slurm("squeue", "--all", "--noheader", "--format=%F|%T|%r|%L|%j|%o").splitlines():
        fields = line.split("|", 5)
        # Another user's job may have a line break in its name.
        if len(fields) < 6:
            continue
        job_id, state, reason, time_left, queue_name, script = fields
        name = queue_name.removesuffix(journal.mark)
        if queue_name.endswith(journal.mark) and (state == "RUNNING" or name not in jobs):
            jobs[name] = QueuedJob(job_id, state, reason, time_left, Path(script))
    return jobs


def submit(script: Path, after: Sequence[str]) -> str:
    """Queues a script to run once the jobs with the ids in `after` have succeeded. Returns its id."""
    dependency = [f"--dependency=afterok:{':'.join(after)}"] if after else []
    output = slurm("sbatch", "--parsable", *dependency, str(script))
    # The last line is `ID` or `ID;CLUSTER`.
    return output.strip().splitlines()[-1].split(";")[0]


def cancel(journal: Journal) -> int:
    """Cancels the workdir's jobs, and returns how many there were.

    It waits until they are gone, since `submit` would take a job that is still ending for a queued one.
    """
    cancelled: set[str] = set()
    deadline = time.monotonic() + TIMEOUT
    while ids := {job.id for job in queued(journal).values()}:
        if new_ids := ids - cancelled:
            slurm("scancel", *sorted(new_ids))
            cancelled |= new_ids
        if time.monotonic() > deadline:
            raise MidtrainError(f"Jobs {', '.join(sorted(ids))} were cancelled, and are still ending.")
        time.sleep(1)
    return len(cancelled)
