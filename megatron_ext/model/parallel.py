"""Megatron's `parallel_state` for the length of one job, and this rank's place in it."""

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


def current_device() -> torch.device:
    """Returns this rank's GPU, or the CPU if there is none."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class ParallelState:
    """This rank's index in, and the size of, the world and its data-, tensor- and context-parallel groups."""

    rank: int
    world_size: int
    dp_rank: int
    dp_size: int
    tp_rank: int
    tp_size: int
    cp_rank: int
    cp_size: int
    ep_rank: int
    """Which share of each layer's experts this rank holds."""
    is_first_pp_stage: bool
    is_last_pp_stage: bool

    @property
    def reports_loss(self) -> bool:
        """Whether this rank's per-token losses count. For each token, that is true on exactly one rank."""
        return self.is_last_pp_stage and self.tp_rank == 0

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Returns every rank's value, in rank order."""
        gathered: list[Any] = [None] * self.world_size
        dist.all_gather_object(gathered, value)
        return gathered

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums the tensor over all ranks, in place, and returns it."""
        dist.all_reduce(tensor)
        return tensor

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """Returns for each flag whether it is true on any rank."""
        return self.all_reduce(torch.tensor(flags, device=current_device()).int()).bool().tolist()


@contextmanager
def model_parallel(runtime: RuntimeConfig) -> Iterator[ParallelState]:
    """Initializes Megatron's process groups and RNG tracker for a layout, and destroys the groups afterwards."""
    layout = runtime.parallel
    earlier_groups = set(dist.distributed_c10d._world.pg_map)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=runtime.timeout))
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.virtual if layout.virtual > 1 else None,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=runtime.timeout / 60,
    )
    model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    try:
        yield ParallelState(
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            dp_rank=parallel_state.get_data_parallel_rank(),
            dp_size=parallel_state.get_data_parallel_world_size(),
            tp_rank=parallel_state.get_tensor_model_parallel_rank(),
            tp_size=layout.tensor,
            cp_rank=parallel_state.get_context_parallel_rank(),
            cp_size=layout.context,
            ep_rank=parallel_state.get_expert_model_parallel_rank(),
            is_first_pp_stage=parallel_state.is_pipeline_first_stage(),
            is_last_pp_stage=parallel_state.is_pipeline_last_stage(),
        )
    except Stopped:
        # The ranks stop together, so all of them reach the barrier.
        destroy_groups(keep=earlier_groups)
        raise
    except BaseException:
        # Another rank may never reach the barrier. The pool kills all of them after an error.
        parallel_state.destroy_model_parallel()
        raise
    destroy_groups(keep=earlier_groups)


def destroy_groups(keep: set[dist.ProcessGroup]) -> None:
    """Destroys every process group but those in `keep`.

    Megatron only forgets its groups, so a rank that runs many stages would keep all their sockets and GPU buffers.
    """
    parallel_state.destroy_model_parallel()
    dist.barrier()
    for group in list(dist.distributed_c10d._world.pg_map):
        if group not in keep:
            dist.destroy_process_group(group)
