"""Splitting a source into tasks. The split depends on the files alone, never on the number of workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from data_prep.read.inputs import InputFile
from data_prep.read.readers import Entry, read_entries
from data_prep.read.splitting import FileSplit

TASK_BYTES = 64 << 20
Map = Callable[[Callable[[Any], Any], Sequence[Any], str], list[Any]]
"""Applies a function to items, perhaps in parallel, under a label for progress."""


def map_here(function: Callable[[Any], Any], items: Sequence[Any], _label: str) -> list[Any]:
    return [function(item) for item in items]


@dataclass(frozen=True)
class Files:
    files: tuple[InputFile, ...]

    def records(self) -> Iterator[Entry]:
        for file in self.files:
            yield from read_entries(file)


InputSplit = Files | FileSplit


class Task(Protocol):
    """A pure task. Its output appears whole or not at all, so whoever finds it there need not do it."""

    @property
    def output(self) -> Path: ...

    def do(self) -> None: ...


RunPass = Callable[[Sequence[Task], str], None]
"""Returns only when every output is there."""


def do(work: Task) -> None:
    work.do()


def estimate_tasks(files: Sequence[InputFile]) -> int:
    pieces = {file.url: [FileSplit(file, 1)] * -(-file.size // TASK_BYTES) for file in large_files(files)}
    return len(split(files, pieces))


def large_files(files: Iterable[InputFile]) -> list[InputFile]:
    return [file for file in files if file.size > TASK_BYTES]


def split(files: Sequence[InputFile], pieces_by_url: dict[str, list[FileSplit]]) -> list[InputSplit]:
    """Group small files, and take the large ones' pieces."""
    tasks: list[InputSplit] = []
    group: list[InputFile] = []
    size = 0
    for file in files:
        if group and (file.url in pieces_by_url or size + file.size > TASK_BYTES):
            tasks.append(Files(tuple(group)))
            group, size = [], 0
        if file.url in pieces_by_url:
            tasks += pieces_by_url[file.url]
        else:
            group.append(file)
            size += file.size
    return [*tasks, Files(tuple(group))] if group or not tasks else tasks
