"""Ranks that another program starts, such as srun or torchrun.

The first process runs the command, with rank 0 as the only worker of its pool. That rank broadcasts each job to the
other processes, which are ranks themselves and follow it.
"""

import contextlib
import signal
from datetime import timedelta
from multiprocessing.connection import Connection

from megatron_ext.launch.local import RankPool, RankWorker
from midtrain_common.errors import Stopped
from midtrain_common.processes import PipeReporter, Reporter, Request, WorkerDied

BROADCAST_TIMEOUT = timedelta(days=7)
"""Between two jobs, the command in the first process may tokenize or export for hours."""


class FirstRankGone(WorkerDied):
    """The connection to rank 0 was lost between two jobs."""


class LaunchedRankWorker(RankWorker):
    """A rank that gets its jobs by rank 0's broadcast."""

    def join_process_group(self) -> None:
        raise NotImplementedError

    def set_up(self) -> None:
        self.join_process_group()
        import torch.distributed as dist

        self.broadcast_group = dist.new_group(backend="gloo", timeout=BROADCAST_TIMEOUT)

    def receive(self, pipe: Connection) -> Request | None:
        return self.broadcast(pipe.recv())

    def broadcast(self, request: Request | None = None) -> Request | None:
        """Returns rank 0's request on every rank. None dismisses them."""
        import torch.distributed as dist

        objects = [request]
        dist.broadcast_object_list(objects, src=0, group=self.broadcast_group)
        return objects[0]

    def set_up_as_follower(self) -> Reporter:
        """Meets the other ranks. From then on, a stop signal only sets the returned reporter's `stop_requested`."""
        # Until the ranks have met there is nothing to save, and SIGTERM may simply end this one.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.set_up()
        return PipeReporter()

    def follow(self, reporter: Reporter) -> None:
        """Runs each job that rank 0 broadcasts, until it dismisses the ranks or an error ends this one."""
        while True:
            try:
                request = self.broadcast()
            except RuntimeError as error:
                raise FirstRankGone("rank 0 has stopped or failed. Its node's log has the cause.") from error
            if not request:
                return
            # All ranks stop together, and what follows is up to the first process.
            with contextlib.suppress(Stopped):
                self.perform(request.job, reporter)


class LaunchedRankPool(RankPool):
    """The pool of the first process. Its `count` is the world size, but it starts only rank 0."""

    def start(self) -> None:
        self._start(1)

    def dismiss(self, timeout: float) -> bool:
        """Tells all ranks that no job follows, and returns whether rank 0 passed that on within `timeout` seconds."""
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            with contextlib.suppress(OSError):
                pipe.send(None)
            process.join(timeout)
        return all(process.exitcode == 0 for process in self.processes)
