"""The tasks of data preparation, and the division of a source's files among them.

A pass is a list of independent tasks. The division depends on the files alone, never on the number of workers.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from data_prep.read.inputs import InputFile
from data_prep.read.readers import Entry, read_entries
from data_prep.read.splitting import FileSplit

TASK_BYTES = 64 << 20
"""About how many stored bytes of input one task reads."""
Map = Callable[[Callable[[Any], Any], Sequence[Any], str], list[Any]]
"""map(function, items, label): applies the function to each item, perhaps in parallel. The label is for progress."""


def map_here(function: Callable[[Any], Any], items: Sequence[Any], _label: str) -> list[Any]:
    """The `Map` that works in this process, one item after another."""
    return [function(item) for item in items]


@dataclass(frozen=True)
class FileGroup:
    """Small files that one task reads whole."""

    files: tuple[InputFile, ...]

    def records(self) -> Iterator[Entry]:
        for file in self.files:
            yield from read_entries(file)


InputSplit = FileGroup | FileSplit
"""The input of one task."""


class Task(Protocol):
    """A picklable piece of work. Its output appears whole or not at all, so the task is done if the output exists."""

    @property
    def output(self) -> Path: ...

    def do(self) -> None: ...


RunPass = Callable[[Sequence[Task], str], None]
"""run_pass(tasks, label): runs the tasks whose output is missing, and returns when all outputs exist."""


def estimate_tasks(files: Sequence[InputFile]) -> int:
    """About how many splits `split` will give, from the files' sizes alone."""
    placeholders = {file.url: [FileSplit(file, 1)] * math.ceil(file.size / TASK_BYTES) for file in large_files(files)}
    return len(split(files, placeholders))


def large_files(files: Iterable[InputFile]) -> list[InputFile]:
    """The files that are too large for one task."""
    return [file for file in files if file.size > TASK_BYTES]


def split(files: Sequence[InputFile], splits_by_url: dict[str, list[FileSplit]]) -> list[InputSplit]:
    """Each task's input, in the order of the files: groups of small files, and the given splits of large ones.

    There is always at least one, so that an empty source still has a part.
    """
    splits: list[InputSplit] = []
    group: list[InputFile] = []
    group_bytes = 0
    for file in files:
        is_large = file.url in splits_by_url
        if group and (is_large or group_bytes + file.size > TASK_BYTES):
            splits.append(FileGroup(tuple(group)))
            group = []
            group_bytes = 0
        if is_large:
            splits += splits_by_url[file.url]
        else:
            group.append(file)
            group_bytes += file.size
    if group or not splits:
        splits.append(FileGroup(tuple(group)))
    return splits
