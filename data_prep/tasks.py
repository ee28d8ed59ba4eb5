"""Splitting a source into tasks. The split depends on the files alone, never on the number of workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Protocol

from data_prep.inputs import InputFile
from data_prep.readers import Record, read_records
from recipes.storage import write_json

TASK_BYTES = 64 << 20
# A task reads past the rows before its own, so more tasks on one file would mostly add reading.
TASKS_PER_FILE = 64
Map = Callable[[Callable[[Any], Any], Sequence[Any], str], list[Any]]
"""Applies a function to items, perhaps in parallel, under a label for progress."""


def map_here(function: Callable[[Any], Any], items: Sequence[Any], _label: str) -> list[Any]:
    return [function(item) for item in items]


@dataclass(frozen=True)
class Task:
    """Some whole files, or a range of the records of one."""

    files: tuple[InputFile, ...]
    start: int = 0
    stop: int | None = None

    def records(self) -> Iterator[Record]:
        for file in self.files:
            yield from islice(read_records(file), self.start, self.stop)


class Work(Protocol):
    """A pure task. Its output appears whole or not at all, so whoever finds it there need not do it."""

    @property
    def output(self) -> Path: ...

    def do(self) -> None: ...


RunPass = Callable[[Sequence[Work], str], None]
"""Returns only when every output is there."""


def do(work: Work) -> None:
    work.do()


@dataclass(frozen=True)
class Count:
    output: Path
    file: InputFile

    def do(self) -> None:
        write_json(self.output, {"records": sum(1 for _ in read_records(self.file))})


def estimate_tasks(files: Sequence[InputFile]) -> int:
    return len(split(files, dict.fromkeys((file.url for file in large_files(files)), TASKS_PER_FILE)))


def large_files(files: Iterable[InputFile]) -> list[InputFile]:
    return [file for file in files if file.size > TASK_BYTES]


def split(files: Sequence[InputFile], records_by_url: dict[str, int]) -> list[Task]:
    """Group small files, and cut up those whose records were counted."""
    tasks: list[Task] = []
    group: list[InputFile] = []
    size = 0
    for file in files:
        if group and (file.url in records_by_url or size + file.size > TASK_BYTES):
            tasks.append(Task(tuple(group)))
            group, size = [], 0
        if file.url in records_by_url:
            pieces = min(-(-file.size // TASK_BYTES), TASKS_PER_FILE)
            starts = sorted({records_by_url[file.url] * piece // pieces for piece in range(pieces)})
            tasks += [Task((file,), start or 0, stop) for start, stop in pairwise([*starts, None])]
        else:
            group.append(file)
            size += file.size
    return [*tasks, Task(tuple(group))] if group else tasks
