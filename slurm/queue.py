"""Talking to Slurm's commands."""

import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from midtrain_common.errors import MidtrainError
from slurm.journal import Journal

PATIENCE = 120


def slurm(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    except FileNotFoundError:
        raise MidtrainError(f"There is no {command[0]} here. Use a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise MidtrainError(f"{command[0]} did not answer within {PATIENCE} seconds.") from None
    if result.returncode:
        raise MidtrainError(f"{command[0]} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout


def answers() -> bool:
    """A dry run also works where Slurm's commands are absent, or lead to no cluster."""
    try:
        return bool(slurm("scontrol", "show", "config"))
    except MidtrainError:
        return False


@dataclass(frozen=True)
class Queued:
    id: str
    state: str
    reason: str
    time_left: str
    script: Path


def queued(journal: Journal) -> dict[str, Queued]:
    """This run's pending and running jobs, by name. An array is one job."""
    found: dict[str, Queued] = {}
    for line in slurm("squeue", "--all", "--noheader", "--format=%F|%T|%r|%L|%j|%o").splitlines():
        *fields, name, script = line.split("|", 5) if line.count("|") >= 5 else ("", "")
        if name.endswith(journal.mark) and (fields[1] == "RUNNING" or name.removesuffix(journal.mark) not in found):
            found[name.removesuffix(journal.mark)] = Queued(fields[0], fields[1], fields[2], fields[3], Path(script))
    return found


def submit(script: Path, after: Sequence[str]) -> str:
    dependency = [f"--dependency=afterok:{':'.join(after)}"] if after else []
    return slurm("sbatch", "--parsable", *dependency, str(script)).strip().splitlines()[-1].split(";")[0]


def cancel(journal: Journal) -> int:
    """Waits until the jobs are gone: a submission would take one that is still ending for queued."""
    cancelled: set[str] = set()
    deadline = time.monotonic() + PATIENCE
    while jobs := {job.id for job in queued(journal).values()}:
        if new := jobs - cancelled:
            slurm("scancel", *sorted(new))
            cancelled |= new
        if time.monotonic() > deadline:
            raise MidtrainError(f"Jobs {', '.join(sorted(jobs))} were cancelled, and are still ending.")
        time.sleep(1)
    return len(cancelled)
