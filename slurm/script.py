"""A job as an sbatch script. Whatever comes from a recipe is quoted, for sbatch and for the shell."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from midtrain_common.errors import MidtrainError
from recipes.schema.slurm import slurm_seconds
from slurm.environment import with_environment
from slurm.job import Job
from slurm.journal import Journal

LONGEST_DEFAULT_WARNING = 600


@dataclass(frozen=True)
class Setting:
    """What all scripts of one submission share."""

    journal: Journal
    submission: Path
    current_folder: Path
    mounts: tuple[Path, ...]


def log_pattern(folder: Path) -> str:
    text = str(folder)
    if "\\" in text or not text.isprintable():
        raise MidtrainError(f"workdir: Slurm cannot log to {text!r}. Choose a path without backslashes or line breaks.")
    escaped = text.replace("%", "%%").replace('"', '\\"')
    return f'"{escaped}/%j.log"'


def requests(job: Job) -> dict[str, object]:
    slurm, cpu = job.slurm, job.slurm.cpu
    if job.kind == "cpu":
        places = {key: getattr(cpu, key) or getattr(slurm, key) for key in ("account", "partition", "qos", "time")}
        return places | {"nodes": 1, "ntasks-per-node": 1, "cpus-per-task": cpu.cpus, "mem": cpu.memory}
    return {key: getattr(slurm, key) for key in ("account", "partition", "qos", "time", "nodes")} | {
        "ntasks-per-node": slurm.ranks_per_node,
        "gpus-per-node": slurm.gpus_per_node or None,
        "cpus-per-task": slurm.cpus_per_rank,
        "mem": slurm.memory,
    }


def own_directives(job: Job) -> list[str]:
    """Those that the user added."""
    return job.slurm.cpu.directives if job.kind == "cpu" else job.slurm.directives


def directives(job: Job, journal: Journal) -> list[str]:
    asked = requests(job)
    usual = min(LONGEST_DEFAULT_WARNING, slurm_seconds(str(asked["time"])) // 4)
    options = {
        "job-name": journal.queue_name(job.name),
        **asked,
        "array": f"0-{job.array - 1}" if job.array else None,
        "output": log_pattern(journal.folder_of(job.name)),
        "open-mode": "append",
        "signal": f"B:USR1@{(job.kind == 'ranks' and job.slurm.warning) or usual}",
        "kill-on-invalid-dep": "yes",
    }
    given = [f"--{key}={value}" for key, value in options.items() if value is not None]
    return [f"#SBATCH {option}" for option in (*given, "--requeue", *own_directives(job))]


def launcher(job: Job, setting: Setting) -> list[str]:
    """Lines of the command. One task is one rank: torchrun would kill its ranks 30 seconds into a save."""
    if job.kind == "allocation":
        ranks = "${SLURM_GPUS_ON_NODE:-1}"
        shape = f'--ntasks-per-node="{ranks}" --ntasks=$((SLURM_JOB_NUM_NODES * {ranks}))'
        lines = ["srun --kill-on-bad-exit --cpu-bind=none --overcommit", shape]
    else:
        lines = [f"srun --kill-on-bad-exit --cpus-per-task={requests(job)['cpus-per-task']}"]
    if container := job.slurm.container:
        mounts = [
            f"{path}:{path}" if ":" not in path else path for path in (*map(str, setting.mounts), *container.mounts)
        ]
        if any("," in mount or mount.count(":") > 2 for mount in mounts):
            raise MidtrainError("slurm.container: a path with a comma or colon cannot be mounted.")
        listed, folder = ",".join(dict.fromkeys(mounts)), str(setting.current_folder)
        if container.runtime == "pyxis":
            options = {"image": container.image, "mounts": listed, "workdir": folder}
            lines += [shlex.quote(f"--container-{key}={value}") for key, value in options.items()]
        else:
            gpus = ["--nv"] if job.kind != "cpu" else []
            lines.append(shlex.join(["apptainer", "exec", *gpus, "--bind", listed, "--pwd", folder, container.image]))
    python = job.slurm.python or ("python" if container else sys.executable)
    # Set inside any container, whose own environment would otherwise win.
    lines.append(shlex.join(with_environment(job, setting.submission)))
    return [
        *lines,
        shlex.join([python, "-P", "-m", "midtrain", "job", str(setting.submission), job.kind, *job.arguments]),
    ]


def render(job: Job, setting: Setting) -> str:
    watch = ["supervise", setting.journal.folder_of(job.name), job.progress, job.slurm.max_restarts]
    lines = [
        # `module` is a function that only a login shell has.
        "#!/bin/bash -l" if job.slurm.modules else "#!/bin/bash",
        *(directives(job, setting.journal) if job.kind != "allocation" else ()),
        *([f"# To be run after: {', '.join(job.after)}"] if job.after else ()),
        "# shellcheck disable=SC2016  # A $ within single quotes is meant as text.",
        "",
        f"cd {shlex.quote(str(setting.current_folder))} || exit",
        *([f"module load {shlex.join(job.slurm.modules)} || exit"] if job.slurm.modules else ()),
        "# shellcheck source=/dev/null",
        f"source {shlex.quote(str(setting.submission / 'code/slurm/supervise.sh'))}",
        "",
        " \\\n    ".join([shlex.join(map(str, watch)), *launcher(job, setting)]),
    ]
    return "\n".join(lines) + "\n"
