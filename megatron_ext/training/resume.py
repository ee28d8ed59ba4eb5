"""Choosing the checkpoint that a stage resumes from."""

import shutil
from pathlib import Path

import torch.distributed as dist

from megatron_ext.checkpoint.identify import Checkpoint, damage_error, open_checkpoint
from megatron_ext.checkpoint.stage_folder import checkpoint_path, saved_steps, set_aside
from megatron_ext.job_specs import TrainJob
from megatron_ext.model.checksums import find_damage_together
from megatron_ext.model.parallel import ParallelState
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import Reporter


def find_resume_checkpoint(job: TrainJob, parallel: ParallelState, reporter: Reporter) -> Checkpoint | None:
    """Returns the stage's newest undamaged checkpoint, and moves newer, damaged ones aside. All ranks must call it.

    It returns None if the stage has saved none, and raises if all are damaged.
    """
    # All ranks go by rank 0's listing, since a shared file system may show each node another.
    steps = parallel.all_gather_object(saved_steps(job.folder))[0]
    damage_by_path: dict[Path, str] = {}
    for step in reversed(steps):
        path = checkpoint_path(job.folder, step)
        if damage := find_damage_together(path, parallel):
            damage_by_path[path] = damage
            continue
        if parallel.rank == 0:
            for damaged, damage in damage_by_path.items():
                new_name = set_aside(damaged).name
                reporter.echo(f"{job.name}: {damaged.name} is damaged: {damage} It was moved to {new_name}.")
        dist.barrier()
        reporter.echo(f"{job.name}: resuming from step {step}, the newest whole checkpoint.")
        return open_checkpoint(path)
    if damage_by_path:
        raise MidtrainError(
            f"Every checkpoint of '{job.name}' is damaged: {' '.join(damage_by_path.values())} "
            f"Restore one, or begin again with --restart {job.name}."
        )
    return None


def verify_parent(job: TrainJob, parallel: ParallelState) -> None:
    """Verifies the checksums, if it has any, of the checkpoint that the stage starts from. All ranks must call it."""
    if job.parent.record and (damage := find_damage_together(job.parent.path, parallel)):
        raise damage_error(job.parent, damage)


def remove_partial_checkpoints(stage_folder: Path) -> None:
    """Deletes what a killed run left of the checkpoints that it was writing or deleting."""
    for partial in stage_folder.glob("checkpoints/.*.partial"):
        shutil.rmtree(partial)
