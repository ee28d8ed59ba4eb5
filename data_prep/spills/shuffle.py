"""A shuffle through the disk: each task writes a *run* of rows sorted by hash, and later tasks read ranges of hashes.

If each reader opened every run, n tasks would open n² files. So a pass in between merges about √n runs at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow

from data_prep.read.tasks import RunPass
from midtrain_common.files import new_file

HASH = "hash"
"""The uint64 column that every run has."""
MAX_RUNS_UNMERGED = 32


def write_run(path: Path, rows: pyarrow.Table) -> None:
    """Writes rows as a run. Those with the same hash keep their order."""
    with new_file(path) as tmp_path, pyarrow.ipc.new_file(str(tmp_path), rows.schema) as writer:
        writer.write_table(rows.sort_by(HASH).combine_chunks())


@dataclass(frozen=True)
class HashRange:
    """The rows of some runs whose hashes are in ranges `start` to `end`, of `num_ranges` equal ranges of all hashes."""

    runs: tuple[Path, ...]
    start: int
    end: int
    num_ranges: int

    def rows(self) -> pyarrow.Table:
        """Returns the rows run by run. They are mapped into memory, so the rest of each run is not read."""
        first, last = (np.uint64(2**64 * self.start // self.num_ranges), 2**64 * self.end // self.num_ranges - 1)
        slices = []
        for path in self.runs:
            with pyarrow.memory_map(str(path)) as file:
                run = pyarrow.ipc.open_file(file).read_all()
            hashes = run[HASH].to_numpy()
            slices.append(run[hashes.searchsorted(first) : hashes.searchsorted(np.uint64(last), side="right")])
        return pyarrow.concat_tables(slices)


Combine = Callable[[pyarrow.Table], pyarrow.Table]


@dataclass(frozen=True)
class MergeTask:
    """Writes a range of several runs as one run."""

    output: Path
    hash_range: HashRange
    combine: Combine | None

    def do(self) -> None:
        rows = self.hash_range.rows()
        write_run(self.output, self.combine(rows) if self.combine else rows)


def shuffle(
    runs: Sequence[Path], num_ranges: int, folder: Path, run_pass: RunPass, label: str, combine: Combine | None = None
) -> list[HashRange]:
    """Returns all rows of the runs in `num_ranges` ranges, after at most one pass, which writes into `folder`.

    Rows with one hash come in the order of the runs. `combine` may shrink each merged run, as by adding up counts.
    """
    if len(runs) <= MAX_RUNS_UNMERGED:
        return [HashRange(tuple(runs), index, index + 1, num_ranges) for index in range(num_ranges)]
    fan_in = math.isqrt(len(runs))
    blocks = list(batched(runs, fan_in))
    tasks = []
    ranges = []
    for indices in batched(range(num_ranges), math.ceil(num_ranges / fan_in)):
        merged = tuple(folder / f"merged-{indices[0]}-{block}" for block in range(len(blocks)))
        tasks += [
            MergeTask(output, HashRange(block, indices[0], indices[-1] + 1, num_ranges), combine)
            for output, block in zip(merged, blocks, strict=True)
        ]
        ranges += [HashRange(merged, index, index + 1, num_ranges) for index in indices]
    run_pass(tasks, label)
    return ranges
