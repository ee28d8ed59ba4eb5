"""Saving through Megatron's distributed checkpointing, in a background thread while training goes on.

Each rank writes the elements that it updates, under the keys of Megatron's fully reshardable format. Megatron's own
way to that format first gathers all of the optimizer's state on every rank.
"""

import shutil
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch.distributed.checkpoint.api import CheckpointException

from megatron_ext.checkpoint.formats.megatron_names import optimizer_key
from megatron_ext.checkpoint.record import (
    TOKENIZER,
    CheckpointRecord,
    FileList,
    describe_files,
    describe_model,
    write_record,
)
from megatron_ext.checkpoint.stage_folder import checkpoint_path, prune, saved_steps
from megatron_ext.job_specs import TrainJob
from megatron_ext.patches import stage_async_save
from megatron_ext.training.trainer import OptimizerShard, Trainer
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import PassingFault
from midtrain_common.files import fresh_folder, partial_name, publish


def sharded_tensors(shard: OptimizerShard, num_layers: int) -> Iterator[ShardedTensor]:
    """Yields host copies of a shard's model weights, main parameters and moments, one rectangle at a time."""
    param_shard = shard.param_shard
    mapping = param_shard.mapping
    saved_key = mapping.saved_key
    flat_by_key = {optimizer_key(saved_key, kind): flat.to("cpu", copy=True) for kind, flat in shard.state.items()}
    flat_by_key[saved_key] = flat_by_key[optimizer_key(saved_key, "param")].to(param_shard.parameter.dtype)
    stored_rows = mapping.stored_rows(param_shard.global_rows)
    ndim = len(stored_rows) + len(mapping.row_shape)
    # A convolution's weight has a dimension of size 1 between its rows and its columns.
    unit_dims = mapping.row_shape[:-1]
    for block in param_shard.blocks(shard.start, shard.end):
        row_offsets, row_sizes = mapping.stored_span(block.first_row, block.num_rows)
        local_shape = (*row_sizes, *unit_dims, block.num_columns)[:ndim]
        global_shape = (*stored_rows, *mapping.row_shape)
        global_offset = (*row_offsets, *(0 for _ in unit_dims), block.first_column)[:ndim]
        if mapping.layer is not None and mapping.is_stacked:
            local_shape = (1, *local_shape)
            global_shape = (num_layers, *global_shape)
            global_offset = (mapping.layer, *global_offset)
        for key, flat in flat_by_key.items():
            data = flat[block.local.start - shard.start : block.local.stop - shard.start].view(local_shape)
            yield ShardedTensor(
                key, data, data.dtype, local_shape, global_shape, global_offset, axis_fragmentations=None
            )


def sharded_state_dict(trainer: Trainer, step: int) -> dict[str, object]:
    """Returns what this rank saves. The files take their keys from the `ShardedTensor`s, not from this dict."""
    num_layers = trainer.model.architecture.num_layers
    shards = [shard for shard in trainer.optimizer_shards if not shard.param_shard.is_replica]
    tensors = [tensor for shard in shards for tensor in sharded_tensors(shard, num_layers)]
    return {"tensors": dict(enumerate(tensors)), "iteration": step}


@dataclass(frozen=True)
class PendingSave:
    """A checkpoint whose files are being written."""

    step: int
    record: CheckpointRecord
    local_files: Future[FileList]
    """Done when this rank's files are written and checksummed."""
    finalize_fns: list[Callable[[], None]]
    """Megatron's collectives that write the index, once every rank's files are there."""


class CheckpointWriter:
    """Writes a trainer's checkpoints under `folder`, one at a time. All ranks must call `begin` and `finish` together.

    `tokenizer` is a folder that is copied into each checkpoint.
    """

    def __init__(self, trainer: Trainer, folder: Path, tokenizer: Path | None = None) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.trainer = trainer
        self.parallel = trainer.parallel
        self.writer_thread = ThreadPoolExecutor(1)
        self.pending: PendingSave | None = None

    @property
    def is_writing(self) -> bool:
        """Whether this rank's thread is still writing, so that `finish` would block."""
        return self.pending is not None and not self.pending.local_files.done()

    def begin(self, step: int, progress: CheckpointRecord) -> None:
        """Copies the state to host memory, and starts writing it under a temporary name. It finishes any save first.

        `progress` is what the caller adds to the record.
        """
        self.finish()
        tmp_dir = partial_name(checkpoint_path(self.folder, step))
        if self.parallel.rank == 0:
            fresh_folder(tmp_dir)
        dist.barrier()
        request = dist_checkpointing.save(
            sharded_state_dict(self.trainer, step),
            str(tmp_dir),
            validate_access_integrity=False,
            async_sharded_save=True,
            async_strategy="mcore",
        )
        write_files = stage_async_save(request)

        def write_and_checksum() -> FileList:
            write_files()
            return describe_files(tmp_dir, tmp_dir.glob(f"__{self.parallel.rank}_*.distcp"))

        record = progress | {"step": step, "adam_step": self.trainer.adam_step}
        self.pending = PendingSave(step, record, self.writer_thread.submit(write_and_checksum), request.finalize_fns)

    def finish(self) -> None:
        """Waits for the pending save, if any, and gives its folder its real name."""
        if not (pending := self.pending):
            return
        self.pending = None
        path = checkpoint_path(self.folder, pending.step)
        try:
            local_files = pending.local_files.result()
            for finalize in pending.finalize_fns:
                finalize()
            files: FileList = {}
            for rank_files in self.parallel.all_gather_object(local_files):
                files |= rank_files
            if self.parallel.rank == 0:
                self._publish(pending, files)
        except (OSError, CheckpointException) as error:
            free_bytes = shutil.disk_usage(self.folder).free
            shutil.rmtree(partial_name(path), ignore_errors=True)
            cause = f" ({error.strerror})" if isinstance(error, OSError) else ""
            # torch's exception hides the errno, so the fault may be one that passes.
            error_type = PassingFault if isinstance(error, CheckpointException) else MidtrainError
            raise error_type(
                f"Could not write {path}{cause}. The disk had {free_bytes / 1e9:.1f} GB free; check it and your quota. "
                + self._what_is_kept()
            ) from None
        dist.barrier()

    def _what_is_kept(self) -> str:
        """The last sentence of the error for a save that failed."""
        return "Nothing was trained."

    def _publish(self, pending: PendingSave, tensor_files: FileList) -> None:
        """Adds the tokenizer and the record, and renames the folder. Only rank 0 calls it."""
        path = checkpoint_path(self.folder, pending.step)
        tmp_dir = partial_name(path)
        if self.tokenizer:
            shutil.copytree(self.tokenizer, tmp_dir / TOKENIZER)
        other_files = describe_files(tmp_dir, (file for file in tmp_dir.rglob("*") if file.suffix != ".distcp"))
        record = pending.record | describe_model(self.trainer.model.architecture)
        write_record(tmp_dir, record | {"files": tensor_files | other_files})
        publish(tmp_dir, path)


class Checkpointer(CheckpointWriter):
    """Saves a stage's checkpoints with its lineage, and prunes older ones once a new one is whole.

    `steps_to_keep` gives the checkpoints that pruning spares, besides the newest.
    """

    def __init__(self, job: TrainJob, trainer: Trainer, steps_to_keep: Callable[[], Collection[int]] = set) -> None:
        super().__init__(trainer, job.folder, job.tokenizer)
        self.job = job
        self.steps_to_keep = steps_to_keep
        self.config = job.loader_config.settings

    def begin(self, step: int, progress: CheckpointRecord) -> None:
        record = self.job.record | progress
        if step < self.config.steps:
            record["stopped_at"] = step
        super().begin(step, record)

    def _what_is_kept(self) -> str:
        return f"The next run resumes from step {max(saved_steps(self.folder), default=0)}."

    def _publish(self, pending: PendingSave, tensor_files: FileList) -> None:
        super()._publish(pending, tensor_files)
        prune(self.folder, self.config.keep_checkpoints, self.steps_to_keep())
