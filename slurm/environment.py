"""A job's environment variables. They may be secrets, so they stand in a private file and on no command line."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from midtrain_common.private_files import write_private
from slurm.job import Job

GPUS_VARIABLE = "MIDTRAIN_GPUS"
"""How many GPUs a job is meant to find on each node. Slurm does not say so where it does not schedule them."""


def environment_path(job: Job, submission: Path) -> Path:
    return submission / f"{job.name}.env"


def write_environment(job: Job, submission: Path, defaults: Mapping[str, str]) -> None:
    """Writes the job's variables as a shell file that only its owner can read. `slurm.env` overrides `defaults`."""
    gpus = 0 if job.kind == "cpu" else job.slurm.gpus_per_node
    variables = {**defaults, **job.slurm.env, GPUS_VARIABLE: str(gpus)}
    variables["PYTHONPATH"] = ":".join(filter(None, [str(submission / "code"), variables.get("PYTHONPATH")]))
    write_variables(environment_path(job, submission), variables)


def write_variables(path: Path, variables: Mapping[str, str]) -> None:
    """Writes a shell file that exports the variables, and that only its owner can read."""
    # A shell that inherits tracing would print the values to the job's log.
    lines = ["set +xv", *(f"export {name}={shlex.quote(value)}" for name, value in variables.items())]
    write_private(path, "".join(f"{line}\n" for line in lines).encode())


def with_environment(job: Job, submission: Path) -> list[str]:
    """The words to put before a command so that it gets the job's variables, which each task reads as it starts."""
    return ["/bin/sh", "-c", '. "$0" && exec "$@"', str(environment_path(job, submission))]
