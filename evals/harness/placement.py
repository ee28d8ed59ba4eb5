"""Laying copies of the model over the GPUs, and running the `rounds` on all nodes of a Slurm or torchrun job."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from evals.backends.memory import card_bytes, gpus_per_copy
from evals.harness.jobs import MeasureJob, rounds
from evals.harness.journal import RequestFile
from evals.harness.pool import HarnessPool, Place
from midtrain_common.processes import Reporter

ROUND_TIMEOUT = timedelta(days=7)
"""A rank that has no worker waits for a whole round."""


class Seat(NamedTuple):
    """What one rank has of its node."""

    node: str
    gpu: int
    """Its index among the node's GPUs, or among the node's ranks if there are none."""
    cpus: tuple[int, ...] = ()


def lay_out(job: MeasureJob, seats: Sequence[Seat], card: int) -> tuple[MeasureJob, dict[Seat, Place]]:
    """Returns the job with the GPUs of each copy set, and the workers, each by the first of the seats that it takes."""
    seats_by_node = defaultdict(list)
    for seat in sorted(seats):
        seats_by_node[seat.node].append(seat)
    gpus = gpus_per_copy(job.model, min(map(len, seats_by_node.values())), card)
    groups = [
        on_node[first : first + gpus]
        for on_node in seats_by_node.values()
        for first in range(0, len(on_node) - gpus + 1, gpus)
    ]
    places = {
        group[0]: Place(
            index,
            len(groups),
            tuple(seat.gpu for seat in group) if card else (),
            tuple(sorted({cpu for seat in group for cpu in seat.cpus})),
        )
        for index, group in enumerate(groups)
    }
    return replace(job, model=replace(job.model, gpus=gpus)), places


@dataclass(frozen=True)
class OnRanksJob:
    """A job for srun's or torchrun's ranks, since only they reach the other nodes. Their children are the workers."""

    function: ClassVar[str] = "evals.harness.placement:score_on_ranks"
    job: MeasureJob
    tasks_folder: Path


def score_on_ranks(on_ranks: OnRanksJob, reporter: Reporter) -> None:
    """Runs in every rank. Rank 0 decides on each round, and raises the error of any worker."""
    import torch.distributed as dist

    group = dist.new_group(backend="gloo", timeout=ROUND_TIMEOUT)
    is_first = dist.get_rank() == 0

    def gather(value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group)
        return values

    # torchrun numbers its nodes, also inside a Slurm job.
    node = os.environ.get("GROUP_RANK") or os.environ["SLURMD_NODENAME"]
    local_rank = gather(node)[: dist.get_rank()].count(node)
    seat = Seat(node, local_rank, tuple(os.sched_getaffinity(0)))
    job, places = lay_out(on_ranks.job, gather(seat), min(gather(card_bytes())))
    jobs = rounds(job)
    errors: list[Exception] = []
    with closing(HarnessPool([places[seat]] if seat in places else [], on_ranks.tasks_folder)) as pool:
        while not errors and (this_round := gather(next(jobs, None) if is_first else None)[0]):
            error = None
            try:
                if pool.count:
                    pool.run(this_round, reporter)
            except Exception as caught:
                error = caught
                # The other workers stop at their next batch.
                RequestFile.remove_all(job.results.folder)
            errors = list(filter(None, gather(error)))
    # Training may follow, and needs the GPU memory of every rank's worker.
    dist.barrier(group)
    dist.destroy_process_group(group)
    if errors and is_first:
        raise errors[0]
