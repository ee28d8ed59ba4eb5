"""Ranks that torchrun starts, on one node or several: `torchrun --nproc-per-node 8 -m midtrain run RECIPE`.

Rank 0 dismisses the others only after the command has succeeded. Whatever else ends it, they find it gone and fail too,
so torchrun's exit status is the same on every node.
"""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from megatron_ext.launch.followers import FirstRankGone, LaunchedRankPool, LaunchedRankWorker
from megatron_ext.launch.local import RankPool, gpu_count, import_and_freeze, init_process_group
from megatron_ext.launch.network import choose_gloo_interface
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import Job, Reporter, Worker, WorkerDied, cpu_count

if TYPE_CHECKING:
    from torch.distributed import Store

SECONDS_TO_MEET = 1800
POLL_SECONDS = 0.1
SECONDS_FOR_RANK_0 = 10
"""torchrun ends all ranks once one has failed. So the others wait this long, while rank 0 reports the cause."""
HIDDEN_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
)
"""A child that saw these, such as lm-eval's or vLLM's process or a gate's command, would take itself for a rank."""


@dataclass
class TorchrunRankWorker(LaunchedRankWorker):
    """The rank of one of torchrun's processes."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    master_addr: str
    master_port: int
    torchrun_hosts_store: bool

    @staticmethod
    def take_from_environment() -> "TorchrunRankWorker":
        variables = {name: os.environ.pop(name, "") for name in HIDDEN_VARIABLES}
        return TorchrunRankWorker(
            rank=int(variables["RANK"]),
            world_size=int(variables["WORLD_SIZE"]),
            local_rank=int(variables["LOCAL_RANK"]),
            local_world_size=int(variables["LOCAL_WORLD_SIZE"]),
            master_addr=variables["MASTER_ADDR"],
            master_port=int(variables["MASTER_PORT"]),
            torchrun_hosts_store=variables["TORCHELASTIC_USE_AGENT_STORE"] == "True",
        )

    def join_process_group(self) -> None:
        if self.local_world_size == self.world_size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        choose_gloo_interface(self.master_addr)
        import_and_freeze("torch")
        from torch.distributed import PrefixStore, TCPStore

        store = TCPStore(
            self.master_addr,
            self.master_port,
            is_master=self.rank == 0 and not self.torchrun_hosts_store,
            timeout=timedelta(seconds=SECONDS_TO_MEET),
        )
        attempt = agree_on_attempt(PrefixStore("midtrain", store), self.rank, self.world_size)
        own_store = PrefixStore(f"midtrain/attempt-{attempt}", store)
        num_threads = cpu_count() // self.local_world_size
        init_process_group(self.rank, self.world_size, self.local_rank, own_store, num_threads)


def agree_on_attempt(store: "Store", rank: int, world_size: int) -> int:
    """Returns a number that all ranks of this start share, and that no earlier start had.

    torchrun keeps its store when it restarts the ranks, so torch would read the addresses of dead ones. Its own count
    of restarts differs between nodes. Here rank 0 opens an attempt, and closes it once each rank has taken its seat.
    """
    deadline = time.monotonic() + SECONDS_TO_MEET
    attempt = store.add("attempt", 1 if rank == 0 else 0)
    has_seat = store.add(f"{attempt}/seat-{rank}", 1) == 1
    seats = [f"{attempt}/seat-{other}" for other in range(world_size)]
    while time.monotonic() < deadline:
        if rank == 0 and store.check(seats):
            store.set(f"{attempt}/closed", "")
        if has_seat and store.check([f"{attempt}/closed"]):
            return attempt
        if (newest := store.add("attempt", 0)) != attempt:
            attempt = newest
            has_seat = store.add(f"{attempt}/seat-{rank}", 1) == 1
        time.sleep(POLL_SECONDS)
    raise MidtrainError(f"torchrun's {world_size} ranks did not all start within {SECONDS_TO_MEET // 60} minutes.")


class TorchrunRankPool(LaunchedRankPool):
    """The ranks of one command. They cannot be started again, so they outlast `close`."""

    def __init__(self, first: TorchrunRankWorker) -> None:
        super().__init__(first.world_size)
        self.first = first
        self.has_ended = False

    def worker(self, index: int) -> Worker:
        if self.has_ended:
            raise WorkerDied("The ranks have ended after an error. Run again to resume.")
        return self.first

    def run(self, job: Job, reporter: Reporter) -> Any:
        try:
            return super().run(job, reporter)
        except BaseException:
            self.end()
            raise

    def close(self) -> None:
        pass

    def end(self) -> None:
        self.has_ended = True
        super().close()


def follow_and_exit(worker: TorchrunRankWorker) -> NoReturn:
    """Serves as a rank other than the first. The exit status is 0 only if rank 0's command succeeded."""
    reporter = worker.set_up_as_follower()
    try:
        worker.follow(reporter)
    except BaseException as error:  # torch's CheckpointException is no Exception.
        is_expected = isinstance(error, MidtrainError | OSError)
        # Stopping ends rank 0 first, and the collective that this rank is in then fails.
        if reporter.stop_requested and (isinstance(error, FirstRankGone) or not is_expected):
            os._exit(130)
        reporter.stop_requested = False
        deadline = time.monotonic() + SECONDS_FOR_RANK_0
        while not reporter.stop_requested and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if not reporter.stop_requested:
            cause = str(error) if is_expected else traceback.format_exc()
            print(f"Rank {worker.rank}: {cause}", file=sys.stderr, flush=True)
        # An orderly exit would wait for ranks that may be hung.
        os._exit(1)
    sys.exit(0)


@contextmanager
def torchrun_ranks() -> Iterator[RankPool]:
    """Yields the pool in rank 0's process. In every other process, it serves as a rank and then exits."""
    worker = TorchrunRankWorker.take_from_environment()
    if worker.rank:
        follow_and_exit(worker)
    if 0 < gpu_count() < worker.local_world_size:
        raise MidtrainError(f"--nproc-per-node is {worker.local_world_size}, and this node has {gpu_count()} GPUs.")
    pool = TorchrunRankPool(worker)
    try:
        # The others would not wait for it while the data is prepared.
        pool.start()
        yield pool
        if not pool.dismiss(SECONDS_TO_MEET):
            raise WorkerDied("The work is done, but a rank had died by then.")
    finally:
        pool.end()
