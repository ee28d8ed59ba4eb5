"""Choosing what a stage starts from."""

import shutil
from pathlib import Path

import torch.distributed as dist

from megatron_ext.checkpoint.identify import Checkpoint, damage_error, open_checkpoint
from megatron_ext.checkpoint.stage_folder import checkpoint_path, saved_steps, set_aside
from megatron_ext.job_specs import Reporter, TrainJob
from megatron_ext.model.checksums import damage_in
from megatron_ext.model.parallel import ParallelState
from midtrain_common.errors import MidtrainError


def newest_whole(job: TrainJob, world: ParallelState, link: Reporter) -> Checkpoint | None:
    """The stage's own checkpoint to resume from, if it has saved any. Newer, damaged ones are moved aside."""
    damaged: dict[Path, str] = {}
    for step in reversed(world.gather(saved_steps(job.folder))[0]):
        path = checkpoint_path(job.folder, step)
        if not (damage := damage_in(path, world)):
            break
        damaged[path] = damage
    else:
        if damaged:
            raise MidtrainError(
                f"Every checkpoint of '{job.name}' is damaged: {' '.join(damaged.values())} "
                f"Restore one, or begin again with --restart {job.name}."
            )
        if job.parent.record and (damage := damage_in(job.parent.path, world)):
            if job.parent.kind == "hf":
                raise damage_error(job.parent, damage)
            raise MidtrainError(
                f"The checkpoint that '{job.name}' starts from is damaged: {damage} If it is a stage's last, delete "
                "that stage's hf folder, and the next run redoes it from the checkpoint before."
            )
        return None
    if world.rank == 0:
        for broken, damage in damaged.items():
            aside = set_aside(broken)
            link.echo(f"{job.name}: {broken.name} is damaged: {damage} It was moved to {aside.name}.")
    dist.barrier()
    link.echo(f"{job.name}: resuming from step {step}, the newest whole checkpoint.")
    return open_checkpoint(path)


def clear_drafts(job: TrainJob) -> None:
    for draft in job.folder.glob("checkpoints/.*.partial"):
        shutil.rmtree(draft)
