"""Ranks for the checks: any number of them on one card, with optional packages on their path."""

import os
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from megatron_ext.launch.local import LocalRankWorker, RankPool, init_process_group
from midtrain_common.processes import Reporter, cpu_count


@dataclass
class OneCardWorker(LocalRankWorker):
    """A rank on GPU 0, whatever its number."""

    package_folders: tuple[Path, ...]

    def set_up(self) -> None:
        sys.path += map(str, self.package_folders)
        # NCCL refuses two ranks on one card of one host. It takes these for hosts of their own, and joins them by
        # sockets. So their results count, and their speed does not.
        os.environ.update(NCCL_HOSTID=f"rank{self.rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        init_method = f"file://{self.store_folder}/store"
        init_process_group(self.rank, self.world_size, 0, init_method, cpu_count() // self.world_size)


class OneCardPool(RankPool):
    def __init__(self, count: int, package_folders: tuple[Path, ...]) -> None:
        super().__init__(count)
        self.package_folders = package_folders

    def worker(self, index: int) -> OneCardWorker:
        return OneCardWorker(**vars(super().worker(index)), package_folders=self.package_folders)


@dataclass(frozen=True)
class Call:
    """A job that calls `target`, written `module:name`, of this package. The driver need not import that module."""

    function: ClassVar[str] = "benchmarks.gpu.ranks:perform"
    target: str
    arguments: tuple


def perform(job: Call, _reporter: Reporter) -> Any:
    return pkgutil.resolve_name(f"benchmarks.gpu.{job.target}")(*job.arguments)


class Silent:
    """A `Reporter` that shows nothing."""

    stop_requested = False

    def echo(self, message: str) -> None:
        pass

    def progress(self, done: int, total: int, detail: str) -> None:
        pass
