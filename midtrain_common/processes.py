"""A pool of long-lived worker processes, on which the ranks, lm-eval's processes and the data workers are built.

A kind of pool subclasses `Worker`, to set a process up, and `ProcessPool`, to say which worker each process is.
Workers serve one job after another, because importing Megatron or lm-eval takes seconds.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar, NamedTuple, Protocol

from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.faults import as_passing_fault, is_passing

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
EXPECTED_ERRORS = (MidtrainError, OSError, Stopped)
"""Errors that cross from a worker to its parent as they are. Any other is a bug, and crosses as its traceback."""
SECONDS_TO_WAIT_FOR_CAUSE = 2
"""When one rank fails, the others soon fail in a collective, and their errors may arrive before the cause."""


class Reporter(Protocol):
    """Where a job sends its messages and progress, and learns that it has been asked to stop."""

    stop_requested: bool

    def echo(self, message: str) -> None: ...

    def progress(self, done: int, total: int, detail: str) -> None: ...


class Job(Protocol):
    """The picklable arguments of a function that a worker calls as `function(job, reporter)`.

    `function` is a `module:name` string, so that the sender of a job need not import that module.
    """

    function: ClassVar[str]


class WorkerDied(MidtrainError):
    """A worker process ended without replying. Unlike a mistake in the recipe, this may not happen again."""


def cpu_count() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def die_with_parent() -> None:
    """Ends this process when its parent ends, so that a killed command leaves nothing writing without its lock."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Request(NamedTuple):
    """What the parent sends to a worker."""

    job: Job
    reports: bool
    """Whether this worker sends back messages, progress and the result. An error is always sent."""


class Echo(NamedTuple):
    """A worker's message for the user."""

    message: str


class Progress(NamedTuple):
    """How far a worker's job has come."""

    done: int
    total: int
    detail: str


class Reply(NamedTuple):
    """How a worker's job ended."""

    result: Any = None
    error: BaseException | None = None


class PipeReporter:
    """The `Reporter` inside a worker. SIGTERM and SIGINT set its `stop_requested`, and do not end the process.

    `ProcessPool` sends neither signal. For the ranks, `RankPool.forwarding_stop_signals` passes the driver's on.
    """

    def __init__(self) -> None:
        self.pipe: Connection | None = None
        """The pipe to the parent, or None to drop what is reported."""
        self.stop_requested = False
        for signum in STOP_SIGNALS:
            signal.signal(signum, self._request_stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _request_stop(self, _signum: int, _frame: object) -> None:
        self.stop_requested = True

    def echo(self, message: str) -> None:
        if self.pipe:
            self.pipe.send(Echo(message))

    def progress(self, done: int, total: int, detail: str) -> None:
        if self.pipe:
            self.pipe.send(Progress(done, total, detail))


class Worker:
    """What one process of a pool does. It is made in the parent and pickled; its methods run in the new process."""

    def set_up(self) -> None:
        """Prepares the process, once, before its first job."""

    def receive(self, pipe: Connection) -> Request | None:
        """Waits for the next request. None ends the process."""
        return pipe.recv()

    def perform(self, job: Job, reporter: Reporter) -> Any:
        """Runs one job and returns its result."""
        return pkgutil.resolve_name(job.function)(job, reporter)

    def serve(self, pipe: Connection) -> None:
        """The process's main function: replies to one request after another, until the parent closes the pipe."""
        reporter = PipeReporter()
        die_with_parent()
        self.set_up()
        with contextlib.suppress(EOFError, ConnectionError):
            while request := self.receive(pipe):
                reporter.pipe = pipe if request.reports else None
                pipe.send(self._reply(request, reporter))

    def _reply(self, request: Request, reporter: Reporter) -> Reply:
        try:
            result = self.perform(request.job, reporter)
        except BaseException as error:  # torch's CheckpointException is no Exception.
            if is_passing(error):
                return Reply(error=as_passing_fault(error))
            if isinstance(error, EXPECTED_ERRORS):
                return Reply(error=error)
            return Reply(error=RuntimeError(f"A worker failed:\n{traceback.format_exc().strip()}"))
        return Reply(result if request.reports else None)


@dataclass(frozen=True)
class MapJob:
    """One item of `ProcessPool.map`."""

    function: ClassVar[str] = "midtrain_common.processes:call_on_item"
    callee: Callable[[Any], Any]
    item: Any


def call_on_item(job: MapJob, _reporter: Reporter) -> Any:
    return job.callee(job.item)


class ProcessPool(ABC):
    """Up to `count` spawned workers. They start when first needed; after an error, the next job starts new ones."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.processes: list[BaseProcess] = []
        self.pipes: list[Connection] = []

    @abstractmethod
    def worker(self, index: int) -> Worker:
        """Returns what process number `index` runs."""

    def describe_death(self, index: int, exit_code: int | None) -> str:
        """Returns the message of the `WorkerDied` error for process number `index`."""
        hint = " The usual cause is too little memory." if exit_code == -signal.SIGKILL else ""
        return f"Rank {index} died with status {exit_code}.{hint} Run again to resume."

    def start(self) -> None:
        """Starts the workers that are not running yet, and does not wait for them."""
        self._start(self.count)

    def _start(self, count: int) -> None:
        context = multiprocessing.get_context("spawn")
        # A worker inherits this mask and lifts it once it has its handlers, so an early Ctrl-C stops it in order.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for index in range(len(self.processes), count):
                parent_end, worker_end = context.Pipe()
                process = context.Process(target=self.worker(index).serve, args=(worker_end,))
                process.start()
                worker_end.close()
                self.processes.append(process)
                self.pipes.append(parent_end)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def close(self) -> None:
        """Kills the workers. Every job writes atomically, so none is waited for."""
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.processes = []
        self.pipes = []

    def run(self, job: Job, reporter: Reporter) -> Any:
        """Runs the same job in every worker, and returns worker 0's result. Only worker 0 reports."""
        with self._closing_on_error():
            self.start()
            for index in range(len(self.pipes)):
                self._send(index, Request(job, reports=index == 0))
            busy = set(range(len(self.pipes)))
            results = {}
            errors: list[BaseException] = []
            while busy and (received := self._next_reply(busy, reporter, has_failed=bool(errors))):
                index, reply = received
                busy.remove(index)
                results[index] = reply.result
                if reply.error:
                    errors.append(reply.error)
            if errors:
                raise next((error for error in errors if isinstance(error, EXPECTED_ERRORS)), errors[0])
            return results[0]

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], reporter: Reporter) -> list[Any]:
        """Returns `function(item)` for each item, in order. Each item goes to the next free worker.

        Progress counts finished items. The first error ends the map, and kills the workers.
        """
        with self._closing_on_error():
            self._start(min(self.count, len(items)))
            idle = list(range(len(self.pipes)))
            position_by_worker: dict[int, int] = {}
            results: dict[int, Any] = {}
            while len(results) < len(items):
                next_position = len(results) + len(position_by_worker)
                if idle and next_position < len(items):
                    index = idle.pop()
                    position_by_worker[index] = next_position
                    self._send(index, Request(MapJob(function, items[next_position]), reports=True))
                elif received := self._next_reply(set(position_by_worker), reporter, has_failed=False):
                    index, reply = received
                    if reply.error:
                        raise reply.error
                    results[position_by_worker.pop(index)] = reply.result
                    idle.append(index)
                    reporter.progress(len(results), len(items), "")
            return [results[position] for position in range(len(items))]

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _send(self, index: int, request: Request) -> None:
        # A dead worker is noticed when its reply is read.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self.pipes[index].send(request)

    def _next_reply(self, busy: set[int], reporter: Reporter, has_failed: bool) -> tuple[int, Reply] | None:
        """Returns the next reply of a busy worker, with its index, and passes on messages and progress meanwhile.

        Once a worker has failed, the others may hang in a collective: None is then returned after a short silence.
        """
        timeout = SECONDS_TO_WAIT_FOR_CAUSE if has_failed else None
        while ready := wait([self.pipes[index] for index in busy], timeout):
            index = min(index for index in busy if self.pipes[index] in ready)
            match self._receive(index):
                case Echo(message):
                    reporter.echo(message)
                case Progress(done, total, detail):
                    reporter.progress(done, total, detail)
                case Reply() as reply:
                    return index, reply
        return None

    def _receive(self, index: int) -> Echo | Progress | Reply:
        try:
            return self.pipes[index].recv()
        except (EOFError, ConnectionResetError):
            process = self.processes[index]
            process.join()
            return Reply(error=WorkerDied(self.describe_death(index, process.exitcode)))
