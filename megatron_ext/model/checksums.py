"""Verifying a checkpoint's or an export's checksums, with the reading shared among the ranks."""

from pathlib import Path

from megatron_ext.checkpoint.identify import Checkpoint, damage_error
from megatron_ext.checkpoint.reader import CheckpointReader, open_reader
from megatron_ext.checkpoint.record import find_damage
from megatron_ext.model.parallel import ParallelState


def find_damage_together(path: Path, parallel: ParallelState) -> str | None:
    """Returns, on every rank, a sentence on the first damage that any rank finds, or None."""
    damage_by_rank = parallel.all_gather_object(find_damage(path, parallel.rank, parallel.world_size))
    return next(filter(None, damage_by_rank), None)


def open_verified(checkpoint: Checkpoint, parallel: ParallelState) -> CheckpointReader:
    """Returns a checkpoint's reader, after verifying its checksums if it has any. All ranks must call it."""
    if checkpoint.record and (damage := find_damage_together(checkpoint.path, parallel)):
        raise damage_error(checkpoint, damage)
    return open_reader(checkpoint)
