"""The tasks of data preparation, and the division of a source's files among them.

A pass is a list of independent tasks. The division depends on the files alone, never on the number of workers.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Protocol

import xxhash

from data_prep.read.inputs import InputFile
from data_prep.read.readers import Entry, read_entries
from data_prep.read.splitting import SplitFileTask

TASK_BYTES = 64 << 20
"""About how many stored bytes of input one task reads, unless `data.task_bytes` says otherwise."""
MIN_GROUPS = 4
"""A small source's files make at least about this many groups, so that one changed file redoes little of it."""
MIN_GROUP_BYTES = 1 << 18
MAX_PATHS_TO_STAT = 16
"""Of more paths in one folder, it is quicker to list the folder than to ask for each."""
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


@dataclass(frozen=True)
class FilePiece:
    """One of the splits of a large file. The task that reads it looks it up, so listing it opens no file."""

    splitting: SplitFileTask
    index: int

    @property
    def files(self) -> tuple[InputFile, ...]:
        return (self.splitting.file,)

    def records(self) -> Iterator[Entry]:
        return self.splitting.pieces()[self.index].records()


InputSplit = FileGroup | FilePiece
"""The input of one task."""


class Task(Protocol):
    """A picklable piece of work. Its output appears whole or not at all, so the task is done if the output exists."""

    @property
    def output(self) -> Path: ...

    def do(self) -> None: ...


RunPass = Callable[[Sequence[Task], str], None]
"""run_pass(tasks, label): runs the tasks whose output is missing, and returns when all outputs exist."""


def names_in(folder: Path) -> set[str]:
    """The names in a folder, which need not exist."""
    try:
        return set(os.listdir(folder))  # noqa: PTH208, since a Path for each name costs ten times as much.
    except FileNotFoundError:
        return set()


def missing_paths(paths: Iterable[Path]) -> set[Path]:
    """Those of the paths that do not exist. On a shared file system, one listing costs far less than a stat of each."""
    by_folder = defaultdict[str, list[Path]](list)
    for path in paths:
        by_folder[str(path).removesuffix(path.name)].append(path)
    missing = set[Path]()
    for folder, in_folder in by_folder.items():
        if len(in_folder) <= MAX_PATHS_TO_STAT:
            missing.update(path for path in in_folder if not path.exists())
        else:
            names = names_in(Path(folder))
            missing.update(path for path in in_folder if path.name not in names)
    return missing


def group_bytes(files: Sequence[InputFile], max_bytes: int) -> int:
    """The most bytes in a group of small files. It is a power of four, so that an added file seldom changes it."""
    wanted = max(sum(file.size for file in files) // MIN_GROUPS, MIN_GROUP_BYTES)
    return min(1 << ((wanted.bit_length() - 1) & ~1), max_bytes)


def count_splits(files: Sequence[InputFile], max_bytes: int) -> int:
    """About how many splits of up to `max_bytes` the files make, from their sizes alone."""
    sizes = (sum(file.size for file in group) for group in group_files(files, group_bytes(files, max_bytes)))
    return sum(max(math.ceil(size / max_bytes), 1) for size in sizes)


def group_files(files: Sequence[InputFile], max_bytes: int, root: str = "") -> list[tuple[InputFile, ...]]:
    """The files in consecutive groups of up to `max_bytes`. A larger file is a group of its own. No files give one.

    A run of files that is too large is cut before the file whose name has the lowest hash, and so are both halves,
    until all fit. So a file that is added, removed or resized moves no cut that is over `max_bytes` away from it.
    Names are taken without the folder `root`.
    """
    # The last name decides first, so that moving the files' folder keeps their groups.
    names = (file.url.removeprefix(root).encode(errors="surrogateescape") for file in files)
    hashes = [(xxhash.xxh3_64_intdigest(name.rpartition(b"/")[2]), xxhash.xxh3_64_intdigest(name)) for name in names]
    bytes_before = list(accumulate((file.size for file in files), initial=0))
    # The run in which file i has the lowest hash reaches from the nearest lower hash before it to the nearest after.
    starts = [0] * len(files)
    ends = [len(files)] * len(files)
    rising: list[int] = []
    for index in range(1, len(files)):
        while rising and hashes[rising[-1]] > hashes[index]:
            ends[rising.pop()] = index
        starts[index] = rising[-1] if rising else 0
        rising.append(index)
    cuts = [i for i in range(1, len(files)) if bytes_before[ends[i]] - bytes_before[starts[i]] > max_bytes]
    return [tuple(files[start:end]) for start, end in pairwise([0, *cuts, len(files)])]
