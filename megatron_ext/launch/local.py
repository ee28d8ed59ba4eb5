"""Rank processes on this machine. They serve one job after another, since starting Megatron takes seconds."""

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.processes import Job, Reporter, cpu_count, die_with_parent
from midtrain_common.processes import WorkerDied as RankDied

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# When one rank fails, the others soon fail in a collective. The first cause may still be on its way.
SECONDS_FOR_THE_CAUSE = 2


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def release_memory() -> None:
    """Frees the last job's model, which holds reference cycles, and hands its GPU memory back for other processes."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


class PipeLink:
    def __init__(self, pipe: Connection | None) -> None:
        """Only the first rank has a pipe to speak into."""
        self.pipe, self.stop_requested = pipe, False
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "stop_requested", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def echo(self, message: str) -> None:
        if self.pipe:
            self.pipe.send(("echo", (message,)))

    def progress(self, done: int, total: int, detail: str) -> None:
        if self.pipe:
            self.pipe.send(("progress", (done, total, detail)))


def join_group(rank: int, ranks: int, gpu: int, meeting_place: str, threads: int) -> None:
    import torch
    import torch.distributed as dist

    # Megatron orders overlapped tensor-parallel communication by it. CUDA reads it once, at its start.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(threads, 1))
    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_device(gpu)
    dist.init_process_group("nccl" if on_gpu else "gloo", meeting_place, rank=rank, world_size=ranks)


def perform(job: Job, link: Reporter) -> Any:
    try:
        return pkgutil.resolve_name(job.function)(job, link)
    finally:
        release_memory()


def answer(job: Job, link: PipeLink) -> tuple[str, Any]:
    try:
        result = perform(job, link)
    except (MidtrainError, OSError, Stopped) as error:
        return "failed", error
    except BaseException:  # torch's CheckpointException is no Exception.
        return "failed", RuntimeError(f"A rank failed:\n{traceback.format_exc().strip()}")
    return "done", result if link.pipe else None


def serve(rank: int, ranks: int, folder: str, pipe: Connection) -> None:
    link = PipeLink(pipe if rank == 0 else None)
    die_with_parent()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    join_group(rank, ranks, rank, f"file://{folder}/store", cpu_count() // ranks)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while job := pipe.recv():
            pipe.send(answer(job, link))


class WorkerPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self.processes: list[Any] = []
        self.pipes: list[Connection] = []
        self.folder = ""

    def _launches(self) -> list[tuple[Any, tuple]]:
        return [(serve, (rank, self.count, self.folder)) for rank in range(self.count)]

    def start(self) -> None:
        if self.processes:
            return
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.mkdtemp(prefix="midtrain-")
        # Held back until the rank has its handler, so that an early Ctrl-C stops it in order.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for target, arguments in self._launches():
                ours, theirs = context.Pipe()
                process = context.Process(target=target, args=(*arguments, theirs))
                process.start()
                theirs.close()
                self.processes.append(process)
                self.pipes.append(ours)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.processes, self.pipes = [], []
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, job: Job, link: Reporter) -> Any:
        """The first rank's result. After a failure, the next job starts new ranks."""
        self.start()
        try:
            for pipe in self.pipes:
                with contextlib.suppress(BrokenPipeError):
                    pipe.send(job)
            return self._collect(link)
        except BaseException:
            self.close()
            raise

    def _collect(self, link: Reporter) -> Any:
        waiting, results, failures = list(self.pipes), {}, list[BaseException]()
        while waiting and (ready := wait(waiting, SECONDS_FOR_THE_CAUSE if failures else None)):
            for pipe in (pipe for pipe in self.pipes if pipe in ready):
                kind, content = self._receive(pipe)
                if kind in ("echo", "progress"):
                    getattr(link, kind)(*content)
                    continue
                waiting.remove(pipe)
                results[pipe] = content
                failures += [content] if kind == "failed" else []
        if failures:
            raise min(failures, key=lambda error: not isinstance(error, MidtrainError | OSError | Stopped))
        return results[self.pipes[0]]

    def _receive(self, pipe: Connection) -> tuple[str, Any]:
        try:
            return pipe.recv()
        except (EOFError, ConnectionResetError):
            process = self.processes[rank := self.pipes.index(pipe)]
            process.join()
            hint = " The usual cause is too little memory." if process.exitcode == -signal.SIGKILL else ""
            return "failed", RankDied(f"Rank {rank} died with status {process.exitcode}.{hint} Run again to resume.")

    @contextlib.contextmanager
    def stopping_gently(self, echo: Callable[[str], None]) -> Iterator[None]:
        """While this lasts, SIGTERM and Ctrl-C ask the ranks to save and stop. A second Ctrl-C stops them at once."""
        received: list[int] = []

        def forward(number: int, _frame: Any) -> None:
            if number == signal.SIGINT and number in received:
                raise Stopped("Stopped without saving. Run again to go on from the last checkpoint.")
            received.append(number)
            echo("Saving and stopping. Press Ctrl-C twice to stop without saving.")
            for process in self.processes:
                process.terminate()

        self.start()
        before = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if received:
            raise Stopped("Stopped. Run again to go on.")
