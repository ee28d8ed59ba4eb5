"""Ranks that srun starts, one for each Slurm task. Task 0 runs the command, and the others run `follow`."""

import os
from dataclasses import dataclass

from megatron_ext.launch.followers import LaunchedRankPool, LaunchedRankWorker
from megatron_ext.launch.local import init_process_group
from megatron_ext.launch.network import choose_gloo_interface
from midtrain_common.processes import Worker, cpu_count

SECONDS_TO_DISMISS = 30


@dataclass(frozen=True)
class SlurmRank:
    """A task's place in its srun step."""

    rank: int
    world_size: int
    """The world size."""
    local_rank: int
    """The local rank, which is also the index of the task's GPU."""

    @staticmethod
    def current() -> "SlurmRank":
        return SlurmRank(*(int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "LOCALID")))


class SlurmRankWorker(LaunchedRankWorker):
    """The rank of one Slurm task."""

    def join_process_group(self) -> None:
        task = SlurmRank.current()
        first_host = os.environ["MASTER_ADDR"]
        # On the first node itself, that name is the loopback address.
        is_on_first = os.environ.get("SLURM_NODEID") == "0"
        choose_gloo_interface(os.environ.get("MIDTRAIN_LAST_HOST", first_host) if is_on_first else first_host)
        num_threads = min(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)), cpu_count())
        init_process_group(task.rank, task.world_size, task.local_rank, "env://", num_threads)


def follow() -> None:
    """Runs each job that rank 0 broadcasts, in every task but the first. An error ends it, and srun then ends all."""
    worker = SlurmRankWorker()
    worker.follow(worker.set_up_as_follower())


class SlurmRankPool(LaunchedRankPool):
    """The pool of task 0."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.dismissed = True
        """False if rank 0 was closed without dismissing the other tasks, which may then still be waiting."""

    def worker(self, index: int) -> Worker:
        return SlurmRankWorker()

    def close(self) -> None:
        if not self.dismiss(SECONDS_TO_DISMISS):
            self.dismissed = False
        super().close()
