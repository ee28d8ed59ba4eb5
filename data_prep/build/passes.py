"""Running a pass, and counting the work that is done.

A pass is a list of independent tasks, all of which must be done before the next pass can be listed. One machine may run
all of them, or each element of a Slurm array may run a share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_prep.parts.step_inputs import steps_progress
from data_prep.read.tasks import Map, Task
from recipes.schema.sources import Source

TASK_COUNTER = ".tasks-done"
"""A file in the source's folder that grows by one byte with each finished task."""


@dataclass(frozen=True)
class PassRunner:
    """Runs every `num_shares`-th task of a pass, starting at task number `share`."""

    source_folder: Path
    map_tasks: Map
    share: int = 0
    num_shares: int = 1

    def run_share(self, tasks: Sequence[Task], label: str) -> bool:
        """Runs this share's missing tasks. Returns whether the whole pass is then done, other shares included."""
        missing = [task for task in tasks[self.share :: self.num_shares] if not task.output.exists()]
        self.map_tasks(partial(run_and_count, self.source_folder / TASK_COUNTER), missing, label)
        return all(task.output.exists() for task in tasks)

    def run_all(self, tasks: Sequence[Task], label: str) -> None:
        """Runs all missing tasks, whichever share they belong to."""
        PassRunner(self.source_folder, self.map_tasks).run_share(tasks, label)


def run_and_count(counter: Path, task: Task) -> None:
    task.do()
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
