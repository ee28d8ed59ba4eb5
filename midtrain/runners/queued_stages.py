"""Whether Slurm has jobs of a workdir, for commands that change it. A queued job holds no lock."""

import re
from collections.abc import Sequence

from midtrain.graph.build import build_graph
from midtrain.graph.scope import Scope
from midtrain.runners.slurm_plan import allocation_job_name
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from slurm import queue
from slurm.journal import Journal
from slurm.queue import QueuedJob


def queued_jobs(workspace: Workspace) -> dict[str, QueuedJob]:
    """The workdir's jobs in Slurm's queue. If it has ever had any, Slurm must answer."""
    names = (folder.name for folder in workspace.layout.submission("").glob("*"))
    if not any(re.fullmatch(r"[\d-]+|job-\d+", name) for name in names):
        return {}
    try:
        return queue.queued(Journal(workspace.root))
    except MidtrainError as error:
        raise MidtrainError(f"This workdir has had Slurm jobs, and some may still be queued. {error}") from None


def refuse_while_queued(workspace: Workspace, stages: Sequence[str], queued: dict[str, QueuedJob], option: str) -> None:
    """Refuses an option that changes those stages while a job of theirs, or of a descendant's, is in the queue."""
    runs = workspace.runs.with_descendants(stages)
    if not runs or not queued:
        return
    names = {run.name for run in runs}
    graph = build_graph(Scope(workspace, workspace.runs.needed_for([]), offline=True))
    jobs = {node.job for node in graph if node.run_name in names}
    jobs |= {allocation_job_name(name) for run in runs for name in (run.name, run.group, run.stage)}
    if busy := [name for name in queued if name in jobs or name.partition("@")[0] in jobs]:
        raise MidtrainError(f"{option}: {', '.join(busy)} are in the queue. Run `midtrain cancel` first.")
