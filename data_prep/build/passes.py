"""Running a pass, and counting the work that is done.

A pass is a list of independent tasks, all of which must be done before the next pass can be listed. One machine may run
all of them, or each element of a Slurm array may run a share. An element goes through a build from its start, past the
passes that are whole, and stops after its share of the first that is not. So n arrays finish at least n passes.
"""

import os
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from data_prep.parts.step_inputs import steps_progress
from data_prep.read.tasks import Map, Task, missing_paths
from midtrain_common.files import digest
from midtrain_common.locks import locked_file
from recipes.schema.sources import Source

Phase = Literal["read", "dedup", "match", "write"]
"""The passes of a build fall into these phases, in this order. Arrays are named after them."""
TASK_COUNTER = ".tasks-done"
"""A file in the source's folder that grows by one byte with each finished task."""


class PassUnfinished(Exception):
    """An element has done its share of a pass, and other elements have not."""


@dataclass(frozen=True)
class PassRunner:
    """The `RunPass` that runs every `num_shares`-th task of a pass, starting at task number `share`."""

    source_folder: Path
    locks: Path
    """The folder of the workdir's locks."""
    map_tasks: Map
    share: int = 0
    num_shares: int = 1

    def __call__(self, tasks: Sequence[Task], label: str) -> None:
        """Runs this share's missing tasks. Raises `PassUnfinished` if those of other shares are not done by then.

        A pass of one task is run by whichever element comes to it first, so it takes no array of its own.
        """
        missing = missing_paths(task.output for task in tasks)
        if not missing:
            return
        is_shared = self.num_shares > 1 and len(tasks) > 1
        own_tasks = tasks[self.share :: self.num_shares] if is_shared else tasks
        run = partial(run_once, self.locks, self.source_folder / TASK_COUNTER)
        self.map_tasks(run, [task for task in own_tasks if task.output in missing], label)
        if is_shared and missing_paths(missing):
            raise PassUnfinished

    def whole(self, tasks: Sequence[Task], label: str) -> None:
        """Runs this share's tasks, and then the others or waits for them. So the pass takes no array of its own."""
        try:
            self(tasks, label)
        except PassUnfinished:
            # Each element goes its own way through the rest, so that they seldom wait for the same task.
            rest = random.Random(self.share).sample(tasks, len(tasks))
            replace(self, share=0, num_shares=1)(rest, label)


def keep_freed_memory() -> None:
    """Has glibc reuse a batch's temporary arrays. It would unmap each, and every page of the next would then fault.

    Freeing one large block raises the size up to which it does so.
    """
    np.empty(30 << 20, np.uint8)


def run_once(locks: Path, counter: Path, task: Task) -> None:
    """Runs a task and counts it. The jobs of several sources may come to one task at once: the others then wait."""
    lock = locks / f"task-{digest(str(task.output))}"
    with locked_file(lock):
        # Opening the folder makes NFS forget that the output was missing.
        with suppress(FileNotFoundError):
            os.close(os.open(task.output.parent, os.O_RDONLY))
        if not task.output.exists():
            keep_freed_memory()
            task.do()
        # Whoever still waits for this lock, or makes it anew, finds the output.
        lock.unlink(missing_ok=True)
    counter.parent.mkdir(parents=True, exist_ok=True)
    with counter.open("ab") as file:
        file.write(b".")


def source_progress(source: Source, source_folder: Path) -> int:
    """Returns a number that grows with each finished task and each generated reply of a source. It writes nothing.

    Tasks are counted as they end, and not by their outputs, because some of those are deleted once they are used.
    """
    counter = source_folder / TASK_COUNTER
    tasks_done = counter.stat().st_size if counter.is_file() else 0
    return tasks_done + steps_progress(source, source_folder)
