"""Renders a job as an sbatch script. Whatever comes from a recipe is quoted, for sbatch and for the shell."""

import re
import shlex
import sys
from pathlib import Path

from midtrain_common.errors import MidtrainError
from recipes.schema.slurm import Slurm, slurm_seconds
from slurm.backlog import FEEDER
from slurm.containers import container_lines, container_setup, python_command
from slurm.context import ScriptContext
from slurm.environment import with_environment
from slurm.job import Job
from slurm.journal import Journal

MAX_DEFAULT_WARNING = 600
"""Seconds before the time limit at which a job is warned by default, unless that is over a quarter of its time."""
PROGRESS_TIMEOUT = 900
"""Seconds after which a job starts without its progress being known, which counts as no progress."""
FEEDER_SECONDS = 1800
FEEDER_MEMORY = "1G"

Options = dict[str, str | int | None]
"""sbatch options by name. True is an option without a value, and None leaves one to the cluster."""


def log_pattern(folder: Path) -> str:
    """The value of sbatch's `--output` that logs each job id to a file in the folder."""
    text = str(folder)
    if "\\" in text or not text.isprintable():
        raise MidtrainError(f"workdir: Slurm cannot log to {text!r}. Choose a path without backslashes or line breaks.")
    escaped = text.replace("%", "%%").replace('"', '\\"')
    return f'"{escaped}/%j.log"'


def memory_request(memory: str | None, memory_per_cpu: str | None, directives: list[str]) -> Options:
    """The one option that asks for memory. sbatch refuses two, so one among the user's directives stands alone."""
    if any(re.match(r"--mem(-per-[cg]pu)?[= ]", directive) for directive in directives):
        return {}
    return {"mem-per-cpu": memory_per_cpu} if memory_per_cpu else {"mem": memory}


def gpu_request(slurm: Slurm) -> Options:
    if not slurm.gpus_per_node:
        return {}
    if slurm.gpu_request == "none":
        # Nothing else would keep another job off the same GPUs.
        return {"exclusive": True}
    if slurm.gpu_request == "gres":
        return {"gres": f"gpu:{slurm.gpus_per_node}"}
    return {"gpus-per-node": slurm.gpus_per_node}


def requests(job: Job) -> Options:
    """The sbatch options that ask for resources, by name."""
    slurm = job.slurm
    if job.kind == "cpu":
        return {
            "account": slurm.cpu.account or slurm.account,
            "partition": slurm.cpu.partition or slurm.partition,
            "qos": slurm.cpu.qos or slurm.qos,
            "time": slurm.cpu.time or slurm.time,
            "nodes": 1,
            "ntasks-per-node": 1,
            "cpus-per-task": slurm.cpu.cpus,
            **memory_request(slurm.cpu.memory, slurm.cpu.memory_per_cpu, slurm.cpu.directives),
        }
    return {
        "account": slurm.account,
        "partition": slurm.partition,
        "qos": slurm.qos,
        "time": slurm.time,
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.ranks_per_node,
        **gpu_request(slurm),
        "cpus-per-task": slurm.cpus_per_rank,
        **memory_request(slurm.memory, slurm.memory_per_cpu, slurm.directives),
    }


def user_directives(job: Job) -> list[str]:
    """The sbatch options that the recipe or the site file adds."""
    return job.slurm.cpu.directives if job.kind == "cpu" else job.slurm.directives


def directives(job: Job, journal: Journal) -> list[str]:
    """The script's `#SBATCH` lines."""
    requested = requests(job)
    warning = min(MAX_DEFAULT_WARNING, slurm_seconds(str(requested["time"])) // 4)
    if job.kind == "ranks" and job.slurm.warning:
        warning = job.slurm.warning
    options = {
        "job-name": journal.queue_name(job.name),
        **requested,
        "array": f"0-{job.array - 1}" if job.array else None,
        "output": log_pattern(journal.folder_of(job.name)),
        "open-mode": "append",
        "signal": f"B:USR1@{warning}",
        "kill-on-invalid-dep": "yes",
    }
    given = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items() if value is not None]
    return [f"#SBATCH {option}" for option in (*given, "--requeue", *user_directives(job))]


def srun_for_work(job: Job) -> list[str]:
    """The lines of the srun command that starts the job's tasks.

    Each task is one rank. torchrun is not used, since it would kill its ranks 30 seconds into a save.
    """
    if job.kind != "allocation":
        # A doctor job's other tasks live on for a minute, to name the node on which one could not start.
        on_failure = "--kill-on-bad-exit=0 --wait=60" if job.is_doctor else "--kill-on-bad-exit"
        return [f"srun {on_failure} --cpus-per-task={requests(job)['cpus-per-task']}"]
    # Slurm names the GPUs that it gave, if it schedules them.
    unscheduled = job.slurm.ranks_per_node if job.slurm.gpu_request == "none" else 1
    ranks = f"${{SLURM_GPUS_ON_NODE:-{unscheduled}}}"
    return [
        "srun --kill-on-bad-exit --cpu-bind=none --overcommit",
        f'--ntasks-per-node="{ranks}" --ntasks=$((SLURM_JOB_NUM_NODES * {ranks}))',
    ]


def midtrain_lines(job: Job, context: ScriptContext, command: str) -> list[str]:
    """The lines after srun's own options that run one of midtrain's commands on the job, in its environment."""
    return [
        *container_lines(job, context),
        # The variables are set inside any container, whose own environment would otherwise win.
        shlex.join(with_environment(job, context.submission)),
        shlex.join([*python_command(job), "-m", "midtrain", command, str(context.submission), job.kind, job.name]),
    ]


def opening_lines(job: Job, journal: Journal, submission: Path, current_folder: Path) -> list[str]:
    """A script's directives, and the lines that set its shell up."""
    # `module` is a function that only a login shell has.
    lines = ["#!/bin/bash -l" if job.slurm.modules else "#!/bin/bash"]
    if job.kind != "allocation":
        lines += directives(job, journal)
    if job.after:
        lines.append(f"# To be run after: {', '.join(job.after)}")
    lines += [
        "# shellcheck disable=SC2016  # A $ within single quotes is meant as text.",
        "",
        f"cd {shlex.quote(str(current_folder))} || exit",
    ]
    if job.slurm.modules:
        lines.append(f"module load {shlex.join(job.slurm.modules)} || exit")
    return [
        *lines,
        "# shellcheck source=/dev/null",
        shlex.join(["source", str(submission / "code/slurm/supervise.sh")]),
    ]


def render_feeder(slurm: Slurm, journal: Journal, submission: Path) -> str:
    """The text of the feeder's script. It asks for the least that a CPU job can."""
    seconds = min(slurm_seconds(slurm.cpu.time or slurm.time), FEEDER_SECONDS)
    least = {"cpus": 1, "memory": slurm.cpu.memory and FEEDER_MEMORY, "time": str(seconds // 60)}
    job = Job(FEEDER, "cpu", slurm.model_copy(update={"cpu": slurm.cpu.model_copy(update=least)}))
    python = sys.executable if slurm.container else slurm.python or sys.executable
    feed = ["feed", str(journal.folder_of(FEEDER)), str(seconds // 2), python, "-P", "-m", "slurm.feeder"]
    lines = [
        *opening_lines(job, journal, submission, Path.cwd()),
        # It has nothing to save when it is warned.
        "trap : USR1",
        f'export PYTHONPATH={shlex.quote(str(submission / "code"))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        shlex.join([*feed, str(journal.workdir)]),
    ]
    return "\n".join(lines) + "\n"


def render(job: Job, context: ScriptContext) -> str:
    """The text of the job's script."""
    lines = opening_lines(job, context.journal, context.submission, context.current_folder)
    lines += container_setup(job, context)
    ask_progress = [
        f"timeout {PROGRESS_TIMEOUT} srun --nodes=1 --ntasks=1 --ntasks-per-node=1",
        *midtrain_lines(job, context, "job-progress"),
    ]
    restart_limits = (job.slurm.max_restarts, job.slurm.max_outage_restarts)
    supervise = [
        shlex.join(["supervise", str(context.journal.folder_of(job.name)), *map(str, restart_limits)]),
        *srun_for_work(job),
        *midtrain_lines(job, context, "job-doctor" if job.is_doctor else "job"),
    ]
    if job.array:
        # Where the queue has too little room, sbatch is given fewer elements than the script asks for.
        supervise.append(f'--shares="${{SLURM_ARRAY_TASK_COUNT:-{job.array}}}"')
    if job.run_name:
        lines.append(f"export MIDTRAIN_STAGE={shlex.quote(job.run_name)}")
    if job.beside:
        journal = context.journal
        lines.append(shlex.join(["work_beside", journal.queue_name(job.beside), str(journal.folder_of(job.beside))]))
    if job.kind == "allocation":
        lines.append("notify_meanwhile")
    lines += [
        "",
        "ask_progress() {",
        "    :" if job.is_doctor else "    " + " \\\n        ".join(ask_progress),
        "}",
        "",
        " \\\n    ".join(supervise),
    ]
    return "\n".join(lines) + "\n"
