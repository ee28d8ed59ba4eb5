"""A pool of processes for data tasks."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from megatron_ext.launch.local import die_with_parent
from midtrain.console import activity
from midtrain_common.errors import MidtrainError


def start_worker() -> None:
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()


class Workers:
    def __init__(self, count: int) -> None:
        self.count, self.subject = count, ""
        self.pool: ProcessPoolExecutor | None = None

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
        with activity(f"{self.subject}: {label}") as shown:
            if self.count == 1 or len(items) < 2:
                results = []
                for item in items:
                    results.append(function(item))
                    shown.progress(len(results), len(items), "")
                return results
            self.pool = self.pool or ProcessPoolExecutor(self.count, multiprocessing.get_context("spawn"), start_worker)
            futures = [self.pool.submit(function, item) for item in items]
            try:
                for done, future in enumerate(as_completed(futures), 1):
                    future.result()
                    shown.progress(done, len(items), "")
            except BrokenProcessPool:
                raise MidtrainError("a worker died, perhaps for lack of memory. Try a lower --procs.") from None
            return [future.result() for future in futures]

    def close(self) -> None:
        """Tasks are safe to kill, so none is waited for."""
        if self.pool:
            for process in list(self.pool._processes.values()):
                process.kill()
            self.pool.shutdown(cancel_futures=True)
