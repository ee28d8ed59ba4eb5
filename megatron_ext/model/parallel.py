"""This rank's place among the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from midtrain_common.errors import Stopped
from recipes.schema.training import RuntimeConfig


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class ParallelState:
    rank: int
    ranks: int
    dp_rank: int
    dp_size: int
    tp_rank: int
    tp_size: int
    cp_rank: int
    cp_size: int
    first_stage: bool
    last_stage: bool

    @property
    def reports_loss(self) -> bool:
        """True on one rank for each token."""
        return self.last_stage and self.tp_rank == 0

    def gather(self, value: Any) -> list[Any]:
        gathered: list[Any] = [None] * self.ranks
        dist.all_gather_object(gathered, value)
        return gathered

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(tensor)
        return tensor


@contextmanager
def model_parallel(execution: RuntimeConfig) -> Iterator[ParallelState]:
    parallel, lasting = execution.parallel, set(dist.distributed_c10d._world.pg_map)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=execution.timeout))
    parallel_state.initialize_model_parallel(
        parallel.tensor,
        parallel.pipeline,
        context_parallel_size=parallel.context,
        distributed_timeout_minutes=execution.timeout / 60,
    )
    model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    try:
        yield ParallelState(
            rank=dist.get_rank(),
            ranks=dist.get_world_size(),
            dp_rank=parallel_state.get_data_parallel_rank(),
            dp_size=parallel_state.get_data_parallel_world_size(),
            tp_rank=parallel_state.get_tensor_model_parallel_rank(),
            tp_size=parallel.tensor,
            cp_rank=parallel_state.get_context_parallel_rank(),
            cp_size=parallel.context,
            first_stage=parallel_state.is_pipeline_first_stage(),
            last_stage=parallel_state.is_pipeline_last_stage(),
        )
    except Stopped:
        # The ranks stop together. After any other error, one of them may never reach the barrier.
        release_groups(lasting)
        raise
    except BaseException:
        parallel_state.destroy_model_parallel()
        raise
    release_groups(lasting)


def release_groups(lasting: set[dist.ProcessGroup]) -> None:
    """Megatron only forgets its groups. A rank that runs many stages would keep all their sockets and GPU buffers."""
    parallel_state.destroy_model_parallel()
    dist.barrier()
    for group in list(dist.distributed_c10d._world.pg_map):
        if group not in lasting:
            dist.destroy_process_group(group)
