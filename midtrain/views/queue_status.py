"""The part of `midtrain status` that comes from Slurm's queue and from the jobs' logs."""

import shutil
import sys
from collections.abc import Iterator, Sequence

from midtrain.console import echo, show_table
from midtrain_common.errors import MidtrainError
from slurm import queue
from slurm.backlog import FEEDER, Backlog
from slurm.journal import Journal
from slurm.queue import QueuedJob


def queued_jobs(journal: Journal) -> dict[str, QueuedJob]:
    """The workdir's queued jobs. Slurm is not asked if nothing was ever submitted, or if it is not installed."""
    return queue.queued(journal) if journal.logs.is_dir() and shutil.which("squeue") else {}


def read_queue(journal: Journal) -> dict[str, QueuedJob]:
    """The queued jobs, or a note and none if Slurm does not answer."""
    try:
        return queued_jobs(journal)
    except MidtrainError as error:
        print(f"The queue is not shown: {error}", file=sys.stderr)
        return {}


def running_since(journal: Journal, queued: dict[str, QueuedJob], names: Sequence[str]) -> float | None:
    """When the one of these jobs that is running was last started, in seconds since the epoch."""
    for name in names:
        attempt = journal.latest(name) if name in queued and queued[name].state == "RUNNING" else None
        if attempt and attempt.file("starts").is_file():
            return attempt.file("starts").stat().st_mtime
    return None


def state_of_jobs(journal: Journal, queued: dict[str, QueuedJob], names: Sequence[str]) -> tuple[str | None, int]:
    """The state of the first of these jobs that is queued, or else "failed" or None; and their total of restarts."""
    attempts = [attempt for name in names if (attempt := journal.latest(name))]
    state = next((queued[name].state.lower() for name in names if name in queued), None)
    if not state and any(attempt.failure for attempt in attempts):
        state = "failed"
    return state, sum(attempt.restarts for attempt in attempts)


def show_jobs(journal: Journal, queued: dict[str, QueuedJob]) -> None:
    """Shows the queued jobs, and the cause and the log of each job that failed."""
    rows = []
    outages = []
    in_slurm = {name: job for name, job in queued.items() if job.state != queue.WAITING}
    for name, job in sorted(in_slurm.items(), key=lambda item: int(item[1].id)):
        attempt = journal.latest(name)
        reason = job.reason.replace("None", "")
        if attempt and attempt.file("outage").exists():
            outages.append(f"{name} waits for a fault to pass: {attempt.failure}")
        rows.append([name, job.id, job.state.lower(), reason, job.time_left, str(attempt.restarts if attempt else 0)])
    if rows:
        show_table("Slurm jobs", ["job", "id", "state", "waits for", "time limit in", "restarts"], rows, 4)
    for outage in outages:
        echo(outage)
    if waiting := len(queued) - len(in_slurm):
        echo(f"{waiting} more jobs wait for room in the queue.")
    elif FEEDER not in queued and (left := Backlog(journal).read()):
        echo(f"{len(left)} jobs were not queued, since the job '{FEEDER}' is gone. Submit again.")
    for failure in job_failures(journal, queued):
        echo(f"\n{failure}")


def job_failures(journal: Journal, queued: dict[str, QueuedJob]) -> Iterator[str]:
    """The cause and the log of each job that failed, and has not been queued again."""
    for name in sorted(path.name for path in journal.logs.glob("*") if path.name not in queued):
        attempt = journal.latest(name)
        if attempt and attempt.failure:
            log = f"\nIts log is {attempt.file('log')}" if attempt.file("log").exists() else ""
            yield f"{name} failed: {attempt.failure}{log}"
