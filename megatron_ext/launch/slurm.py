"""Ranks that srun starts, one task each. The first task commands: its rank passes each job on to the others."""

import contextlib
import os
import signal
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from megatron_ext.launch.local import PipeLink, WorkerPool, answer, cpu_count, die_with_parent, join_group, perform
from midtrain_common.errors import Stopped

# Between jobs the commanding task may tokenize or export for hours.
BETWEEN_JOBS = timedelta(days=7)
SECONDS_TO_LEAVE = 30


@dataclass(frozen=True)
class SlurmRank:
    rank: int
    ranks: int
    on_node: int

    @staticmethod
    def current() -> "SlurmRank":
        return SlurmRank(*(int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "LOCALID")))


class Relay:
    def __init__(self, task: SlurmRank) -> None:
        import torch.distributed as dist

        join_group(
            task.rank,
            task.ranks,
            task.on_node,
            "env://",
            min(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)), cpu_count()),
        )
        self.group = dist.new_group(backend="gloo", timeout=BETWEEN_JOBS)

    def share(self, job: Any = None) -> Any:
        import torch.distributed as dist

        dist.broadcast_object_list(held := [job], src=0, group=self.group)
        return held[0]


def lead(pipe: Connection) -> None:
    link = PipeLink(pipe)
    die_with_parent()
    relay = Relay(SlurmRank.current())
    while job := relay.share(pipe.recv()):
        pipe.send(answer(job, link))


def follow() -> None:
    """For every task but the first. An error ends it, and srun then ends the others."""
    # Until the ranks have met there is nothing to save, and a signal may simply end this one.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    relay, link = Relay(SlurmRank.current()), PipeLink(None)
    while job := relay.share():
        # All ranks stop together, and the first task then dismisses them.
        with contextlib.suppress(Stopped):
            perform(job, link)


class SlurmWorkerPool(WorkerPool):
    dismissed = True
    """False if the other tasks may still be waiting for this one."""

    def _launches(self) -> list[tuple[Any, tuple]]:
        return [(lead, ())]

    def close(self) -> None:
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            with contextlib.suppress(OSError):
                pipe.send(None)
            process.join(SECONDS_TO_LEAVE)
            self.dismissed &= process.exitcode == 0
        super().close()
