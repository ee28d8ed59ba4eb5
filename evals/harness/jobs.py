"""The pool of lm-eval processes, and the jobs that it takes."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from data_prep.tokenization.tokenizer import TokenizerFile
from megatron_ext.launch.local import release_memory
from midtrain_common.processes import Job, ProcessPool, Reporter, Worker
from recipes.schema.measures import HarnessConfig, TaskConfig

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""With these set, lm-eval's back ends would wait for the other ranks of the Slurm job."""
WORKER_VARIABLE = "MIDTRAIN_WORKER"
"""The environment variable that tells a process its place in the pool, as "INDEX/COUNT"."""
DESCRIPTION_VERSION = 1
"""Raise it when a `TaskDescription` must hold more. An older one can be read, and is made again before any work."""


@dataclass(frozen=True)
class DescribeJob:
    """Fetches tasks, checks them, and writes a `TaskDescription` of each."""

    function: ClassVar[str] = "evals.harness.describe:describe"
    tasks: dict[Path, TaskConfig]
    """By the file that the description goes to."""


@dataclass(frozen=True)
class LookUpJob:
    """Checks that lm-eval knows the tasks' names, and fetches no items."""

    function: ClassVar[str] = "evals.harness.describe:look_up"
    tasks: list[TaskConfig]


class ScoresWithModel[Store](Protocol):
    """What a `HarnessJob` needs of a `HarnessMeasure`."""

    @property
    def label(self) -> str: ...

    def score_with(self, model: Any, results: Store) -> None: ...


@dataclass(frozen=True)
class HarnessJob[Store]:
    """Loads one export, and has each measure store its result. Each process takes a share of the measures."""

    function: ClassVar[str] = "evals.harness.evaluate:evaluate"
    export: Path
    precision: str
    tokenizer: TokenizerFile
    harness: HarnessConfig
    measures: Sequence[ScoresWithModel[Store]]
    results: Store
    """The model's `Results`, which are only passed on to the measures."""


@dataclass(frozen=True)
class HarnessWorker(Worker):
    """One lm-eval process. Its output goes to a log file, and in a pool of several it sees one GPU."""

    index: int
    count: int
    datasets_cache: Path
    log: Path

    def set_up(self) -> None:
        for name in RANK_VARIABLES:
            os.environ.pop(name, None)
        os.environ["HF_DATASETS_CACHE"] = str(self.datasets_cache)
        os.environ[WORKER_VARIABLE] = f"{self.index}/{self.count}"
        if self.count > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[self.index] if visible else str(self.index)
        with self.log.open("a") as log_file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log_file.fileno(), stream.fileno())

    def perform(self, job: Job, reporter: Reporter) -> Any:
        try:
            return super().perform(job, reporter)
        finally:
            release_memory()


class HarnessPool(ProcessPool):
    """The pool of lm-eval processes. `datasets_cache` lies in the workdir, so that compute nodes see it."""

    def __init__(self, count: int, datasets_cache: Path, log: Path) -> None:
        super().__init__(count)
        self.datasets_cache = datasets_cache
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)

    def worker(self, index: int) -> Worker:
        return HarnessWorker(index, self.count, self.datasets_cache, self.log)
