"""The check of the collectives: each must give exactly the right values, on every process group of a layout."""

import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_ext.job_specs import CollectivesJob
from megatron_ext.model.parallel import current_device, model_parallel
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import Reporter
from recipes.schema.training import ParallelConfig

# NCCL chooses its protocol and its algorithm by a message's size.
MESSAGE_ELEMENTS = {"cuda": (1 << 10, 1 << 23), "cpu": (1 << 10, 1 << 16)}
EXACT_INTEGERS = {torch.float32: 1 << 24, torch.bfloat16: 1 << 8}
"""Up to where a dtype holds every integer."""
BANDWIDTH_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 18}
BANDWIDTH_REPEATS = 5


def process_groups(layout: ParallelConfig) -> dict[str, dist.ProcessGroup | None]:
    """Returns the groups that this rank communicates in while it trains, by name. One may hold only this rank."""
    groups = {
        "world": dist.group.WORLD,
        "tensor-parallel": parallel_state.get_tensor_model_parallel_group(),
        "context-parallel": parallel_state.get_context_parallel_group(),
        "pipeline-parallel": parallel_state.get_pipeline_model_parallel_group(),
        "model-parallel": parallel_state.get_model_parallel_group(),
        "data-parallel": parallel_state.get_data_parallel_group(),
        "data- and context-parallel": parallel_state.get_data_parallel_group(with_context_parallel=True),
        # Only the first and the last pipeline stage have one.
        "embedding": parallel_state.get_embedding_group(check_initialized=False),
    }
    if layout.expert > 1:
        groups["expert-parallel"] = parallel_state.get_expert_model_parallel_group()
        groups["expert-data-parallel"] = parallel_state.get_expert_data_parallel_group()
    return groups


class GroupCheck:
    """The collectives of one group, on one size and dtype. Every rank can work out what any other sends."""

    def __init__(self, group: dist.ProcessGroup, num_elements: int, dtype: torch.dtype) -> None:
        self.group = group
        self.ranks = dist.get_process_group_ranks(group)
        self.index = self.ranks.index(dist.get_rank())
        self.chunk_elements = max(num_elements // len(self.ranks), 1)
        self.dtype = dtype
        self.num_values = min(EXACT_INTEGERS[dtype] // len(self.ranks), 251)
        """The values are integers below this, so that their sum is exact in any order."""

    def _values(self, sender: int, start: int, count: int) -> Tensor:
        offsets = torch.arange(start + 1, start + count + 1, device=current_device())
        # A multiplicative hash, so that values from another rank or another offset differ.
        hashed = offsets * (2 * self.ranks[sender] + 1) * 40_503 >> 7
        return (hashed % self.num_values).to(self.dtype)

    def message(self, sender: int) -> Tensor:
        """Returns the message of the group's member number `sender`, which has one chunk for each member."""
        return self._values(sender, 0, len(self.ranks) * self.chunk_elements)

    def chunk(self, sender: int, position: int) -> Tensor:
        return self._values(sender, position * self.chunk_elements, self.chunk_elements)

    def outcomes(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Runs each collective, and yields its name, what this rank received, and what it should have."""
        members = range(len(self.ranks))
        own = self.message(self.index)
        total = torch.zeros_like(own)
        for sender in members:
            total += self.message(sender)

        received = own.clone()
        dist.all_reduce(received, group=self.group)
        yield "all_reduce", received, total

        received = own.new_zeros(self.chunk_elements)
        dist.reduce_scatter_tensor(received, own, group=self.group)
        yield "reduce_scatter", received, total.chunk(len(members))[self.index]

        received = torch.zeros_like(own)
        dist.all_gather_into_tensor(received, self.chunk(self.index, 0), group=self.group)
        yield "all_gather", received, torch.cat([self.chunk(sender, 0) for sender in members])

        received = own.clone()
        dist.broadcast(received, self.ranks[-1], group=self.group)
        yield "broadcast", received, self.message(members[-1])

    def all_to_all(self) -> tuple[str, Tensor, Tensor]:
        own = self.message(self.index)
        received = torch.zeros_like(own)
        dist.all_to_all_single(received, own, group=self.group)
        return "all_to_all", received, torch.cat([self.chunk(sender, self.index) for sender in range(len(self.ranks))])

    def send_to_next(self) -> tuple[str, Tensor, Tensor]:
        own = self.message(self.index)
        received = torch.zeros_like(own)
        previous, following = ((self.index + step) % len(self.ranks) for step in (-1, 1))
        operations = [
            dist.P2POp(dist.isend, own, self.ranks[following], self.group),
            dist.P2POp(dist.irecv, received, self.ranks[previous], self.group),
        ]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        return "send and receive", received, self.message(previous)


def check_group(name: str, group: dist.ProcessGroup) -> None:
    """Raises on each rank that receives a wrong value."""
    dtypes = [dtype for dtype, exact in EXACT_INTEGERS.items() if exact >= 2 * group.size()]
    for num_elements in MESSAGE_ELEMENTS[current_device().type]:
        for dtype in dtypes:
            check = GroupCheck(group, num_elements, dtype)
            outcomes = list(check.outcomes())
            # These connect pairs of ranks, which costs memory and time. So they run only where training uses them.
            if name in ("context-parallel", "expert-parallel"):
                outcomes.append(check.all_to_all())
            if name == "pipeline-parallel":
                outcomes.append(check.send_to_next())
            for collective, received, expected in outcomes:
                if num_wrong := int((received != expected).sum()):
                    raise MidtrainError(
                        f"{collective} over {dist.get_backend(group)} on the {name} group of {group.size()} ranks gave "
                        f"rank {dist.get_rank()} {num_wrong:,} wrong values of {len(expected):,}, in {dtype}."
                    )


def bus_bandwidth() -> float:
    """Returns the bytes per second of an all-reduce over all ranks, as nccl-tests counts them."""
    message = torch.zeros(BANDWIDTH_ELEMENTS[current_device().type], device=current_device())
    dist.all_reduce(message)
    torch.cuda.synchronize()
    start = time.monotonic()
    for _ in range(BANDWIDTH_REPEATS):
        dist.all_reduce(message)
    torch.cuda.synchronize()
    world_size = dist.get_world_size()
    return BANDWIDTH_REPEATS * message.nbytes * 2 * (world_size - 1) / world_size / (time.monotonic() - start)


def check_collectives(job: CollectivesJob, reporter: Reporter) -> float | None:
    """Runs a `CollectivesJob` on this rank."""
    with model_parallel(job.runtime) as parallel:
        groups = process_groups(job.runtime.parallel)
        for number, (name, group) in enumerate(groups.items()):
            if group is not None and group.size() == 1:
                continue
            # Every rank reports, also one outside the group, since a hang is blamed on those that report least.
            reporter.progress(number, len(groups), f"the {name} group")
            if group is not None:
                check_group(name, group)
        return bus_bandwidth() if parallel.world_size > 1 else None
