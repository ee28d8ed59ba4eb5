"""Verifying a checkpoint's or an export's checksums, with the reading shared among the ranks."""

from pathlib import Path

from megatron_ext.checkpoint.identify import Checkpoint, damage_error
from megatron_ext.checkpoint.reader import CheckpointReader, open_weights
from megatron_ext.checkpoint.record import find_damage
from megatron_ext.model.parallel import ParallelState


def damage_in(path: Path, world: ParallelState) -> str | None:
    return next(filter(None, world.gather(find_damage(path, world.rank, world.ranks))), None)


def open_verified(checkpoint: Checkpoint, world: ParallelState) -> CheckpointReader:
    if checkpoint.record and (damage := damage_in(checkpoint.path, world)):
        raise damage_error(checkpoint, damage)
    return open_weights(checkpoint)
