"""The part of `status` that comes from Slurm."""

import shutil

from midtrain.console import echo, show_table
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from slurm import queue
from slurm.journal import Journal


def read_queue(journal: Journal) -> dict[str, queue.Queued]:
    if not journal.logs.is_dir() or not shutil.which("squeue"):
        return {}
    try:
        return queue.queued(journal)
    except MidtrainError as error:
        echo(f"The queue is not shown: {error}")
        return {}


def job_state(journal: Journal, queued: dict[str, queue.Queued], step: str) -> tuple[str | None, int]:
    """A stage's state on the cluster, if it has one, and its restarts."""
    names = [f"{action}-{step}" for action in ("train", "run", "soup", "export")]
    attempts = [attempt for name in names if (attempt := journal.latest(name))]
    live = next((queued[name].state.lower() for name in names if name in queued), None)
    failed = "failed" if any(attempt.failure for attempt in attempts) else None
    return live or failed, sum(attempt.restarts for attempt in attempts)


def show_jobs(workspace: Workspace, queued: dict[str, queue.Queued]) -> None:
    journal = Journal(workspace.root)
    if queued:
        rows = [
            [
                name,
                job.id,
                job.state.lower(),
                job.reason.replace("None", ""),
                job.time_left,
                str(found.restarts if found else 0),
            ]
            for name, job in sorted(queued.items(), key=lambda item: int(item[1].id))
            for found in [journal.latest(name)]
        ]
        show_table("Slurm jobs", ["job", "id", "state", "waits for", "time limit in", "restarts"], rows, 4)
    for name in sorted(path.name for path in journal.logs.glob("*") if path.name not in queued):
        if (attempt := journal.latest(name)) and attempt.failure:
            echo(f"\n{name} failed: {attempt.failure}\nIts log is {attempt.file('log')}")
