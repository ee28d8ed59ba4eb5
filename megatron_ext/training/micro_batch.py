"""`micro_batch: auto` in the ranks: agreeing on a size, and stepping down from one that runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from megatron_ext.job_specs import MicroBatchTooLarge, TrainJob
from megatron_ext.model.parallel import ParallelState


def device_memory() -> int | None:
    """Returns the bytes that this rank's GPU has in all, or None on CPUs."""
    return torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else None


def with_micro_batch(job: TrainJob, parallel: ParallelState) -> TrainJob:
    """Returns the job with a number for `micro_batch`, the same on every rank. All ranks must call it."""
    if not job.micro_batch_options:
        return job
    # The ranks' cards may differ, and so may what a shared file system shows them.
    size = min(parallel.all_gather_object(job.micro_batch_options.choose(device_memory())))
    settings = job.loader_config.settings.with_micro_batch(size)
    return replace(job, loader_config=replace(job.loader_config, settings=settings))


def is_out_of_memory(error: RuntimeError) -> bool:
    # CUDA, cuBLAS and NCCL allocate beside torch, and fail with errors of their own.
    is_named = "out of memory" in str(error) or "ALLOC_FAILED" in str(error)
    return isinstance(error, torch.OutOfMemoryError) or is_named


@contextmanager
def stepping_down(job: TrainJob) -> Iterator[None]:
    """If the block runs out of memory with a chosen size above 1, marks that size and raises `MicroBatchTooLarge`.

    The ranks cannot try again by themselves, since the others may be waiting for this one inside a collective.
    """
    size = job.loader_config.settings.micro_batch_size
    try:
        yield
    except RuntimeError as error:
        if not job.micro_batch_options or size == 1 or not is_out_of_memory(error):
            raise
        mark = job.micro_batch_options.mark(size)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        raise MicroBatchTooLarge(
            f"{job.name}: micro_batch {size} ran out of memory. From its next start it takes at most {size // 2}, "
            f"until you delete {mark}."
        ) from None
