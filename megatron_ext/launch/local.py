"""The pool of rank processes on this machine: one for each GPU over NCCL, or any number on CPUs over gloo."""

import contextlib
import functools
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.processes import (
    STOP_SIGNALS,
    Job,
    ProcessPool,
    Reporter,
    Worker,
    cpu_count,
)

if TYPE_CHECKING:
    from torch.distributed import Store


def gpu_count() -> int:
    """The GPUs that this process sees. They are counted without CUDA, which may yet fail to start on them."""
    import torch

    return torch.cuda.device_count()


def refuse_unusable_gpus() -> None:
    """Refuses GPUs on which CUDA does not start, since the ranks would then train on CPUs."""
    import torch

    if gpu_count() and not torch.cuda.is_available():
        raise MidtrainError(
            f"{socket.gethostname()} has GPUs, and torch cannot use them. Its driver may be too old for CUDA "
            f"{torch.version.cuda}. To run on CPUs, set CUDA_VISIBLE_DEVICES to nothing."
        )


def release_memory() -> None:
    """Frees the last job's model, which holds reference cycles, and hands its GPU memory back for other processes."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@functools.cache
def import_and_freeze(module: str) -> None:
    """Imports a large module, and exempts everything that then exists from garbage collection.

    torch and Megatron create some hundred thousand objects that live as long as the process. Otherwise the collector
    would scan them again and again during the import, and once more in `release_memory` after every job.
    """
    gc.disable()
    try:
        importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def init_process_group(
    rank: int, world_size: int, local_rank: int, rendezvous: "str | Store", num_threads: int
) -> None:
    """Joins the other ranks, on GPU `local_rank` if there are GPUs. OMP_NUM_THREADS overrides `num_threads`.

    `rendezvous` is torch's `init_method`, or a store that all ranks share.
    """
    import_and_freeze("torch")
    import torch
    import torch.distributed as dist

    # Megatron orders overlapped tensor-parallel communication by this setting. CUDA reads it once, at its start.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(num_threads, 1))
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(local_rank)
    backend = "nccl" if on_gpu else "gloo"
    if isinstance(rendezvous, str):
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=world_size)
    else:
        dist.init_process_group(backend, store=rendezvous, rank=rank, world_size=world_size)


class RankWorker(Worker):
    """A worker that runs jobs with Megatron. A subclass's `set_up` joins the process group."""

    def perform(self, job: Job, reporter: Reporter) -> Any:
        refuse_unusable_gpus()
        import_and_freeze("megatron_ext.model.gpt")
        try:
            return super().perform(job, reporter)
        finally:
            release_memory()


@dataclass
class LocalRankWorker(RankWorker):
    """One of the ranks on this machine. They meet through a file store in `store_folder`."""

    rank: int
    world_size: int
    store_folder: str

    def set_up(self) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        init_method = f"file://{self.store_folder}/store"
        init_process_group(self.rank, self.world_size, self.rank, init_method, cpu_count() // self.world_size)


class RankPool(ProcessPool):
    """`count` ranks that form one process group, and run each job together."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.store_folder: str | None = None

    def worker(self, index: int) -> Worker:
        if not self.store_folder:
            self.store_folder = tempfile.mkdtemp(prefix="midtrain-")
        return LocalRankWorker(index, self.count, self.store_folder)

    def close(self) -> None:
        super().close()
        if self.store_folder:
            shutil.rmtree(self.store_folder, ignore_errors=True)
            self.store_folder = None

    @contextlib.contextmanager
    def forwarding_stop_signals(self, echo: Callable[[str], None]) -> Iterator[None]:
        """Inside the block, SIGTERM and Ctrl-C ask the ranks to save and stop. A second Ctrl-C stops them at once.

        The block ends with `Stopped` if a signal came, even if the job went on to finish.
        """
        received_signals: list[int] = []

        def forward_to_ranks(signum: int, _frame: object) -> None:
            if signum == signal.SIGINT and signum in received_signals:
                raise Stopped("Stopped without saving. Run again to go on from the last checkpoint.")
            received_signals.append(signum)
            echo("Saving and stopping. Press Ctrl-C twice to stop without saving.")
            for process in self.processes:
                # In a worker, SIGTERM only sets `stop_requested`.
                process.terminate()

        self.start()
        previous_handlers = {signum: signal.signal(signum, forward_to_ranks) for signum in STOP_SIGNALS}
        try:
            yield
        finally:
            for signum, handler in previous_handlers.items():
                signal.signal(signum, handler)
        if received_signals:
            raise Stopped("Stopped. Run again to go on.")
