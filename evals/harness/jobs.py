"""What is asked of lm-eval's processes, and how they are started."""

import contextlib
import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

from data_prep.tokenization.tokenizer import TokenizerFile
from evals.measures.base import Results
from megatron_ext.launch.local import PipeLink, WorkerPool, answer, die_with_parent
from midtrain_common.files import Json
from recipes.schema.benchmarks import Harness, PassAtK, Task
from recipes.schema.source_steps import VerifyCode, VerifyMath

# Under these, lm-eval's back ends would wait for the other ranks of the Slurm job.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
DESCRIPTION_VERSION = 1
"""Raise it when a task's description must hold more. An older one can be read, and is made again before any work."""
VERIFIER_REVISION = VerifyMath.REVISION + VerifyCode.REVISION
LEAK_MARK = "-leaks-at-"


def mark_leak(digest: str, item: int) -> str:
    """The content of a task whose examples, as lm-eval draws them, first hold their own item at this one."""
    return f"{digest}{LEAK_MARK}{item}"


@dataclass(frozen=True)
class TaskMeasure:
    task: Task
    limit: int | None
    content: str
    """A digest of its definition and items, perhaps from `mark_leak`."""
    folders: list[str]
    """Where lm-eval finds it. Looking through all of its tasks takes ten seconds."""
    run_with: Json

    @property
    def digest(self) -> str:
        return self.content.partition(LEAK_MARK)[0]

    @property
    def key(self) -> Json:
        """Where no scored prompt needs an example replaced, it is that of a score from lm-eval's own prompts."""
        first_leak = self.content.partition(LEAK_MARK)[2]
        is_affected = first_leak and (self.limit is None or int(first_leak) < self.limit)
        own = self.task.model_dump(include={"metric", "truncate"})
        return {"task": self.content if is_affected else self.digest, "limit": self.limit, **own, **self.run_with}


@dataclass(frozen=True)
class SampleMeasure:
    settings: PassAtK
    problems: list[Json]
    """Each has a `prompt`, and a `reference`, or `tests` with the code `before` and `after` the completion."""
    drawn_with: Json
    """All that the answers depend on, apart from the model."""
    verifiers: int = VERIFIER_REVISION

    @property
    def key(self) -> Json:
        return self.drawn_with | ({"verifiers": self.verifiers} if self.verifiers else {})


@dataclass(frozen=True)
class DescribeJob:
    function: ClassVar[str] = "evals.harness.describe:describe"
    tasks: dict[Path, Task]
    """By the file that each one's description goes to."""


@dataclass(frozen=True)
class LookUpJob:
    function: ClassVar[str] = "evals.harness.describe:look_up"
    tasks: list[Task]


@dataclass(frozen=True)
class HarnessJob:
    function: ClassVar[str] = "evals.harness.evaluate:evaluate"
    export: Path
    precision: str
    tokenizer: TokenizerFile
    harness: Harness
    measures: list[TaskMeasure | SampleMeasure]
    results: Results


def serve(number: int, count: int, datasets: Path, log: Path, pipe: Connection) -> None:
    link = PipeLink(pipe if number == 0 else None)
    die_with_parent()
    for name in RANK_VARIABLES:
        os.environ.pop(name, None)
    # In the workdir, which compute nodes see.
    os.environ |= {"HF_DATASETS_CACHE": str(datasets), "MIDTRAIN_WORKER": f"{number}/{count}"}
    if count > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number] if visible else str(number)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    with contextlib.suppress(EOFError, BrokenPipeError):
        while job := pipe.recv():
            pipe.send(answer(job, link))


class HarnessProcesses(WorkerPool):
    """With several, each has a GPU of its own and takes a share of the measures."""

    def __init__(self, count: int, datasets: Path, log: Path) -> None:
        super().__init__(count)
        self.datasets, self.log = datasets, log
        log.parent.mkdir(parents=True, exist_ok=True)

    def _launches(self) -> list[tuple[Any, tuple]]:
        return [(serve, (number, self.count, self.datasets, self.log)) for number in range(self.count)]
