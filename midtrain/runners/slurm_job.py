"""`midtrain job`: what runs inside a Slurm job, in each of its tasks."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from megatron_ext.launch.local import RankDied, WorkerPool, cpu_count, gpu_count
from megatron_ext.launch.slurm import SlurmRank, SlurmWorkerPool, follow
from midtrain.commands import run
from midtrain.commands.report import write_report
from midtrain.commands.submit import check_with_data
from midtrain.console import echo
from midtrain.graph.evaluate import Evaluator
from midtrain.graph.execute import Executor
from midtrain.graph.gates import gate_verdict
from midtrain.runners.cluster_jobs import SOURCE_ACTIONS
from midtrain.runners.submission import Submission
from midtrain.runners.workers import Workers
from midtrain.workdir.changes import check_or_amend, is_finished
from midtrain.workdir.exposure import skip_matches
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, Stopped, error_context
from recipes.expand.runs import CheckpointRef, SoupRun, TrainRun
from slurm.journal import Attempt

SECONDS_BETWEEN_LOOKS = 1


def stop_when_told(attempt: Attempt) -> None:
    """The time limit's warning is a file, which is still there if it came while this process was starting."""

    def watch() -> None:
        while not attempt.file("stop").exists():
            time.sleep(SECONDS_BETWEEN_LOOKS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def require_gpus(task: SlurmRank) -> None:
    if not os.environ.get("SLURM_GPUS_ON_NODE") and not os.environ.get("SLURM_GPUS_PER_NODE"):
        # Where Slurm does not hide them, a CPU job would otherwise take other jobs' GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif gpu_count() <= task.on_node:
        raise MidtrainError(
            f"The job asked for GPUs, and torch finds {gpu_count()} on {os.environ.get('SLURMD_NODENAME')}. "
            "Check the driver and container, or set slurm.gpus_per_node to 0 for CPUs."
        )


def data_job(submission: Submission, workspace: Workspace, action: str, arguments: Sequence[str]) -> None:
    if action == "tokenizer":
        echo(f"The tokenizer has {workspace.tokenizer.size:,} ids.")
    elif action in ("check", "amend"):
        check_with_data(workspace, workspace.steps.needed_for(arguments), amend=action == "amend")
    else:
        name = arguments[0]
        with (
            closing(Workers(int(os.environ.get("SLURM_CPUS_PER_TASK", cpu_count())))) as workers,
            error_context(f"sources.{name}"),
        ):
            workers.subject, build = name, workspace.build(name)
            if action in ("read", "match"):
                do_share = build.do_share if action == "read" else build.search_share
                do_share(workers.map, int(os.environ["SLURM_ARRAY_TASK_ID"]), int(arguments[1]))
            elif action == "holdout":
                build.protected(workers.map)
            else:
                submission.pin_shards(name, build.run(workers.map))


def model_job(workspace: Workspace, ranks: WorkerPool | None, action: str, arguments: Sequence[str]) -> None:
    evaluator = Evaluator(Lineage(workspace), ranks)
    executor, step = Executor(evaluator), workspace.steps.by_name.get(arguments[0])
    if step:
        check_or_amend(evaluator.lineage, step, amend=False)
    if action == "score":
        evaluator.evaluate(model := CheckpointRef(arguments[0], int(arguments[1]) or None))
        failure = step and not model.step and gate_verdict(evaluator, step)
        # Every such job does, since any may be the last that a decision waits for.
        write_report(evaluator)
        if failure:
            raise MidtrainError(failure)
    elif isinstance(step, SoupRun) and not is_finished(workspace, step):
        executor.soup(step)
    elif isinstance(step, TrainRun) and not is_finished(workspace, step):
        actions: dict[str, Callable[[TrainRun], None]] = {
            "search": executor.search,
            "train": executor.train,
            "export": executor.export,
        }
        if action == "train":
            skip_matches(evaluator.lineage, step)
        actions[action](step)


def command(submission: Submission, ranks: WorkerPool | None, action: str, arguments: Sequence[str]) -> None:
    workspace = submission.workspace()
    with workspace.locked(shared=True):
        if action == "run" and ranks:
            run.run_with(workspace, workspace.steps.needed_for(arguments), ranks, [], amend=False)
        elif action in ("tokenizer", *SOURCE_ACTIONS, "check", "amend"):
            share = os.environ.get("SLURM_ARRAY_TASK_ID", "")
            with workspace.claim("-".join(filter(None, ["job", action, *arguments[:1], share]))):
                data_job(submission, workspace, action, arguments)
        else:
            with workspace.claim(f"{'score' if action == 'score' else 'stage'}-{'-'.join(arguments)}"):
                model_job(workspace, ranks, action, arguments)


def job(folder: Path, action: str, arguments: Sequence[str], with_ranks: bool) -> None:
    task, attempt = SlurmRank.current(), Attempt.current()
    ranks = SlurmWorkerPool(task.ranks) if with_ranks and task.rank == 0 else None
    try:
        require_gpus(task)
        if task.rank:
            follow()
            return
        echo(f"Job {os.environ['SLURM_JOB_ID']} starts: {action} {' '.join(arguments)}.")
        if ranks:
            ranks.start()
        stop_when_told(attempt)
        command(Submission(folder), ranks, action, arguments)
    except Stopped as stopped:
        attempt.file("paused").touch()
        print(stopped, file=sys.stderr)
    except BaseException as error:
        # A mistake in the recipe or the data would only come again. A crash may not.
        fatal = isinstance(error, MidtrainError) and not isinstance(error, RankDied)
        cause = (
            str(error)
            if isinstance(error, MidtrainError)
            else f"Task {task.rank}: {traceback.format_exc().splitlines()[-1]}"
        )
        attempt.fail(cause, fatal)
        print(f"Error: {error}" if fatal else traceback.format_exc(), file=sys.stderr, flush=True)
        # An orderly exit would wait for ranks that may be hung.
        os._exit(1)
    finally:
        if ranks:
            ranks.close()
    if ranks and not ranks.dismissed:
        # So that srun ends the other tasks.
        sys.exit(1)
