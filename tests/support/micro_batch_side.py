"""Runs inside the ranks: training jobs on stand-ins for GPUs of some size."""

from unittest import mock

import torch
import torch.distributed as dist

from megatron_ext.training import loop, micro_batch
from megatron_ext.training.trainer import Trainer
from tests.support.rank_side import run_job


def failing_above(most_tokens):
    real_grads = Trainer.compute_grads

    def compute_grads(trainer, micro_batches, *arguments):
        if most_tokens and len(micro_batches[0].tokens) > most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return real_grads(trainer, micro_batches, *arguments)

    return mock.patch.object(Trainer, "compute_grads", compute_grads)


def run_on_devices(reporter, gpu_memory_by_rank, most_tokens, *arguments):
    """Returns the job's error, if any. Every rank fails alike, so the pool need not start them again."""
    groups = set(dist.distributed_c10d._world.pg_map)
    gpu_memory = gpu_memory_by_rank and gpu_memory_by_rank[dist.get_rank()]
    with mock.patch.object(micro_batch, "device_memory", lambda: gpu_memory), failing_above(most_tokens):
        try:
            return run_job(reporter, *arguments)
        except torch.OutOfMemoryError as error:
            return RuntimeError(str(error))
        finally:
            for group in set(dist.distributed_c10d._world.pg_map) - groups:
                dist.destroy_process_group(group)


def train_until_the_last_rank_fails(reporter, most_tokens, job):
    with failing_above(most_tokens if dist.get_rank() == dist.get_world_size() - 1 else None):
        return loop.train(job, reporter)
