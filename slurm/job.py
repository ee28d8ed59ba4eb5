"""One job of a submission."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from recipes.schema.slurm import Slurm


@dataclass(frozen=True)
class Job:
    name: str
    arguments: tuple[str, ...]
    """For `midtrain job`."""
    kind: Literal["cpu", "ranks", "allocation"]
    """One task on CPUs, one task for each rank, or whatever the user asked sbatch for."""
    slurm: Slurm
    progress: Path
    """Where its finished work appears. Restarts are bounded only while nothing new does."""
    after: tuple[str, ...] = ()
    array: int | None = None
