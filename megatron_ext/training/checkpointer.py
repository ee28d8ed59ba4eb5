"""Saving through Megatron's distributed checkpoints, while training goes on.

Each rank writes the elements that it updates, under the keys of Megatron's fully reshardable format. Megatron's own
way to that format first gathers all of the optimizer's state on every rank.
"""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch.distributed.checkpoint.api import CheckpointException

from megatron_ext.checkpoint.formats.megatron_names import state_key
from megatron_ext.checkpoint.record import TOKENIZER, describe_files, describe_model, write_record
from megatron_ext.checkpoint.stage_folder import checkpoint_path, prune, saved_steps
from megatron_ext.job_specs import TrainJob
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, fresh_folder, partial_name, publish


def snapshot(trainer: Trainer) -> list[ShardedTensor]:
    """Copies in host memory."""
    layers, shards = trainer.model.architecture.layers, []
    for one in trainer.slices:
        placed, fused = one.placement, one.placement.fused
        if placed.is_copy:
            continue
        values = {state_key(fused.key, kind): tensor.to("cpu", copy=True) for kind, tensor in one.state.items()}
        values[fused.key] = values[state_key(fused.key, "param")].to(placed.parameter.dtype)
        lead, rank = (() if fused.layer is None else (fused.layer,)), 1 + len(fused.columns)
        for box in placed.boxes(one.start, one.end):
            shape = (*(1 for _ in lead), *(box.rows, box.columns)[:rank])
            for key, flat in values.items():
                data = flat[box.local.start - one.start : box.local.stop - one.start].view(shape)
                whole = (*(layers for _ in lead), placed.whole_rows, *fused.columns)
                offset = (*lead, *(box.row, box.column)[:rank])
                shards.append(ShardedTensor(key, data, data.dtype, shape, whole, offset, axis_fragmentations=None))
    return shards


@dataclass(frozen=True)
class Pending:
    step: int
    record: Json
    request: Any
    written: Future[dict[str, list]]


class Checkpointer:
    def __init__(self, job: TrainJob, trainer: Trainer) -> None:
        self.job, self.trainer, self.world = job, trainer, trainer.world
        self.thread = ThreadPoolExecutor(1)
        self.pending: Pending | None = None

    @property
    def writing(self) -> bool:
        return self.pending is not None and not self.pending.written.done()

    def begin(self, step: int, extra: Json) -> None:
        self.finish()
        draft = partial_name(checkpoint_path(self.job.folder, step))
        if self.world.rank == 0:
            fresh_folder(draft)
        dist.barrier()
        state = {"tensors": dict(enumerate(snapshot(self.trainer))), "iteration": step}
        request = dist_checkpointing.save(
            state, str(draft), validate_access_integrity=False, async_sharded_save=True, async_strategy="mcore"
        )
        arguments = list(request.async_fn_args)
        if request.preload_fn:
            arguments[1] = request.preload_fn()

        def write() -> dict[str, list]:
            if request.async_fn:
                request.async_fn(*arguments, **request.async_fn_kwargs)
            return describe_files(draft, draft.glob(f"__{self.world.rank}_*.distcp"))

        record = self.job.record | extra | {"step": step, "adam_step": self.trainer.adam_step}
        record |= {"stopped_at": step} if step < self.job.feed.settings.steps else {}
        self.pending = Pending(step, record, request, self.thread.submit(write))

    def finish(self) -> None:
        """On all ranks together: wait for the files, give the folder its name, and only then prune older ones."""
        if not (pending := self.pending):
            return
        self.pending, path = None, checkpoint_path(self.job.folder, pending.step)
        try:
            own_files = pending.written.result()
            for finalize in pending.request.finalize_fns:
                finalize()
            files = {name: found for part in self.world.gather(own_files) for name, found in part.items()}
            if self.world.rank == 0:
                self._publish(pending, files)
        except (OSError, CheckpointException) as error:
            free, older = shutil.disk_usage(self.job.folder).free, saved_steps(self.job.folder)
            shutil.rmtree(partial_name(path), ignore_errors=True)
            raise MidtrainError(
                f"Could not write {path}{f' ({error.strerror})' if isinstance(error, OSError) else ''}. The disk had "
                f"{free / 1e9:.1f} GB free; check it and your quota. "
                f"The next run resumes from step {max(older, default=0)}."
            ) from None
        dist.barrier()

    def _publish(self, pending: Pending, files: dict[str, list]) -> None:
        path = checkpoint_path(self.job.folder, pending.step)
        draft = partial_name(path)
        if self.job.tokenizer:
            shutil.copytree(self.job.tokenizer, draft / TOKENIZER)
        files |= describe_files(draft, (found for found in draft.rglob("*") if found.suffix != ".distcp"))
        write_record(draft, pending.record | describe_model(self.job.architecture) | {"files": files})
        publish(draft, path)
        prune(self.job.folder, self.job.feed.settings.keep_checkpoints, self.job.needed_steps)
