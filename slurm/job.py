"""The description of one Slurm job, from which its script is made."""

from dataclasses import dataclass
from typing import Literal

from recipes.schema.slurm import Slurm

JobKind = Literal["cpu", "ranks", "allocation"]
"""One task on CPUs; one task for each rank; or ranks in whatever allocation the user asked sbatch for."""


@dataclass(frozen=True)
class Job:
    name: str
    """Its name in the queue, before the workdir's mark. `midtrain job` finds its work by this name."""
    kind: JobKind
    slurm: Slurm
    after: tuple[str, ...] = ()
    """The names of the jobs that must succeed first."""
    array: int | None = None
    """The number of elements, if it is a job array."""
    run_name: str | None = None
    """The run or base that it works on, which the `notify` command is told if it fails."""
    beside: str | None = None
    """The name of a job that it works beside. For as long as that is queued, this one may ask to start again later."""
    is_doctor: bool = False
    """Whether it checks the set-up, with `midtrain job-doctor`, and runs no node."""
