"""The Slurm runner's second half: what runs inside a job. It builds the graph again, and looks its nodes up by name.

The first half is `slurm_plan`. A job's `kind` is `cpu`, `ranks`, or `allocation` for the one job in which
`slurm/train.sbatch` runs a stage with all that it needs. `num_shares` is the size of the job's array, whose elements
each do one share of a node's data tasks.
"""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from pathlib import Path

from megatron_ext.launch.local import RankPool, gpu_count
from megatron_ext.launch.slurm import SlurmRank, SlurmRankPool, follow
from midtrain.console import echo
from midtrain.graph.build import Graph
from midtrain.graph.node import HeldBack, Node, RunContext
from midtrain.runners.execution import Execution
from midtrain.runners.local import run_graph
from midtrain.runners.notify import JobNotifier
from midtrain.runners.submission import Submission
from midtrain.runners.workers import DataWorkers
from midtrain.workdir.workspace import CLAIM_TIMEOUT
from midtrain_common.errors import Diverged, MidtrainError, Stopped
from midtrain_common.faults import is_passing
from midtrain_common.files import digest
from midtrain_common.processes import WorkerDied, cpu_count
from slurm.environment import GPUS_VARIABLE
from slurm.job import JobKind
from slurm.journal import OUTAGE_STATUS, Attempt

STOP_POLL_SECONDS = 1


def nodes_of(graph: Graph, kind: JobKind, name: str) -> list[Node]:
    """The nodes that a job is there to run. An allocation runs all of them."""
    if kind == "allocation":
        return graph.nodes
    if not (nodes := graph.nodes_by_job().get(name)):
        raise MidtrainError(
            f"The submission no longer has a job '{name}', since its input files changed. Submit again."
        )
    return nodes


def report_progress(folder: Path, kind: JobKind, name: str) -> None:
    """`midtrain job-progress`: tells supervise.sh how far the job's nodes have come, before each start."""
    nodes = nodes_of(Submission(folder).graph(kind), kind, name)
    Attempt.current().report_progress(digest([node.progress() for node in nodes]))


def run_nodes(submission: Submission, kind: JobKind, name: str, pool: RankPool | None, num_shares: int) -> None:
    """The work of a job's first task."""
    graph = submission.graph(kind)
    notifier = JobNotifier(graph.scope.workspace, submission.notify_path)
    with graph.scope.workspace.locked(shared=True):
        if kind == "allocation" and pool:
            run_graph(graph, pool, notifier)
            return
        nodes = [node for node in nodes_of(graph, kind, name) if not node.IS_CLOSING]
        if any(node.AFFECTS_REPORT for node in nodes):
            # Every such job runs them, since any may be the last that a decision waits for.
            nodes += graph.closing_nodes
        with closing(DataWorkers(int(os.environ.get("SLURM_CPUS_PER_TASK", cpu_count())))) as workers:
            context = RunContext(
                graph.nodes,
                pool,
                workers.map_for,
                share=int(os.environ["SLURM_ARRAY_TASK_ID"]) if num_shares > 1 else 0,
                num_shares=num_shares,
                claim_timeout=CLAIM_TIMEOUT,
                on_shards=submission.save_shards,
                come_back=lambda seconds: Attempt.current().come_back(seconds),
            )
            execution = Execution(graph, context, notifier)
            execution.run(nodes)
        execution.raise_if_held_back()


def stop_when_told(attempt: Attempt) -> None:
    """Sends this process SIGTERM once supervise.sh has marked the time limit as near.

    The mark is a file, so a warning that came while this process was starting is not lost.
    """

    def watch() -> None:
        while not attempt.file("stop").exists():
            time.sleep(STOP_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def require_gpus(task: SlurmRank) -> None:
    """Refuses to go on without the GPUs that the job is meant to have, and hides them all from a job that has none."""
    # Under `train.sbatch`, sbatch's own options count too.
    is_given_gpus = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_GPUS_PER_NODE")
    if not is_given_gpus and os.environ.get(GPUS_VARIABLE, "0") == "0":
        # Where Slurm does not hide them, a CPU job would otherwise take other jobs' GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif gpu_count() <= task.local_rank:
        raise MidtrainError(
            f"The job asked for GPUs, and torch finds {gpu_count()} on {os.environ.get('SLURMD_NODENAME')}. "
            "Check the request, the driver and the container, or set slurm.gpus_per_node to 0 for CPUs."
        )


def record_failure(attempt: Attempt, task: SlurmRank, error: BaseException) -> int:
    """Tells supervise.sh the cause, and whether a requeue could help. Returns the task's exit status.

    Call it while handling `error`.
    """
    is_ours = isinstance(error, MidtrainError)
    cause = str(error) if is_ours else f"Task {task.rank}: {traceback.format_exc().splitlines()[-1]}"
    is_outage = is_passing(error)
    # A mistake in the recipe or the data would only come again. A crash may not.
    is_fatal = is_ours and not is_outage and not isinstance(error, WorkerDied)
    # The journal and the log may be on the very disk that is full.
    with suppress(OSError):
        if is_outage:
            attempt.fail_for_now(cause)
        else:
            attempt.fail(cause, is_fatal)
        if isinstance(error, Diverged | HeldBack):
            attempt.file("diverged" if isinstance(error, Diverged) else "held").touch()
    with suppress(OSError):
        print(f"Error: {cause}" if is_fatal or is_outage else traceback.format_exc(), file=sys.stderr, flush=True)
    return OUTAGE_STATUS if is_outage else 1


def run_job(folder: Path, kind: JobKind, name: str, num_shares: int) -> None:
    """`midtrain job`, in each of a job's tasks. The first task runs the nodes, and the others serve as its ranks."""
    task = SlurmRank.current()
    attempt = Attempt.current()
    pool = SlurmRankPool(task.world_size) if kind != "cpu" and task.rank == 0 else None
    try:
        require_gpus(task)
        if task.rank:
            follow()
            return
        echo(f"Job {os.environ['SLURM_JOB_ID']} starts: {name}.")
        if pool:
            if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
                echo("Its ranks run on CPUs, since slurm.gpus_per_node is 0.")
            pool.start()
        stop_when_told(attempt)
        run_nodes(Submission(folder), kind, name, pool, num_shares)
    except Stopped as stopped:
        attempt.file("paused").touch()
        print(stopped, file=sys.stderr)
    except BaseException as error:
        # An orderly exit would wait for ranks that may be hung.
        os._exit(record_failure(attempt, task, error))
    finally:
        if pool:
            pool.close()
    if pool and not pool.dismissed:
        # So that srun ends the other tasks.
        sys.exit(1)
