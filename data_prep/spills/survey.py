"""Surveys: the counts that a step needs of the whole source. Each task counts its own documents, and passes add up.

The sum is exact, so it does not depend on how the source was divided among tasks.
"""

import copy
import math
import pickle
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import xxhash

from data_prep.read.tasks import RunPass
from data_prep.spills.shuffle import HASH, HashRange, MergeTask, shuffle, write_run
from data_prep.steps.base import Transform
from midtrain_common.files import write_bytes

RUNS_IN_A_SUM = 4
"""A task that adds up a large survey takes about as many keys as this many tasks have counted."""
SCHEMA = pyarrow.schema({HASH: pyarrow.uint64(), "key": pyarrow.binary(), "count": pyarrow.int64()})
"""A key that is a uint64 is its own hash, and its `key` is empty. Any other is pickled."""


def hash_and_pickle(key: Hashable) -> tuple[int, bytes]:
    if type(key) is int and 0 <= key < 2**64:
        return key, b""
    # Equal keys may have different pickles.
    return xxhash.xxh3_64_intdigest(ascii(key).encode()), pickle.dumps(key)


def write_counts(path: Path, counts: Counter[Any]) -> None:
    """Writes one task's counts as a run."""
    hashes, pickles = zip(*map(hash_and_pickle, counts), strict=True) if counts else ((), ())
    write_run(path, pyarrow.table([list(hashes), list(pickles), list(counts.values())], schema=SCHEMA))


def added_up(rows: pyarrow.Table, min_count: int = 0) -> pyarrow.Table:
    """Returns one row for each key whose sum is at least `min_count`."""
    sums = rows.group_by(HASH, use_threads=False).aggregate([("key", "first"), ("count", "sum")])
    sums = pyarrow.table([sums[HASH], sums["key_first"], sums["count_sum"]], schema=SCHEMA)
    return sums.filter(sums["count"].to_numpy() >= min_count)


@dataclass(frozen=True)
class FinishSurveyTask:
    """Gives a step the summed counts, and saves the attributes that it sets from them."""

    output: Path
    transform: Transform
    counts: HashRange

    def do(self) -> None:
        columns = added_up(self.counts.rows()).sort_by(HASH).to_pydict().values()
        counts = {pickle.loads(key) if key else key_hash: count for key_hash, key, count in zip(*columns, strict=True)}
        transform = copy.copy(self.transform)
        transform.finish_survey(Counter(counts))
        # The config may name paths of this one submission.
        state = {name: value for name, value in vars(transform).items() if name != "config"}
        write_bytes(self.output, pickle.dumps(state))


def sum_survey(
    transform: Transform, runs: Sequence[Path], result: Path, scratch: Path, run_pass: RunPass, label: str
) -> None:
    """Adds up the tasks' counts, and writes to `result` what the step keeps of them."""
    if result.is_file():
        return
    # A step that lets rare keys be left out may count more keys than one task can hold.
    is_large = transform.min_survey_count > 1
    num_ranges = math.ceil(len(runs) / RUNS_IN_A_SUM) if is_large else 1
    ranges = shuffle(runs, num_ranges, scratch, run_pass, f"merging {label}", added_up)
    if is_large:
        common = partial(added_up, min_count=transform.min_survey_count)
        sums = [MergeTask(scratch / f"sum-{each.start}", each, common) for each in ranges]
        run_pass(sums, f"adding up {label}")
        ranges = [HashRange(tuple(task.output for task in sums), 0, 1, 1)]
    run_pass([FinishSurveyTask(result, transform, ranges[0])], f"finishing {label}")


def with_survey(transform: Transform, result: Path) -> Transform:
    """Returns a copy of a step as `finish_survey` left it."""
    surveyed = copy.copy(transform)
    vars(surveyed).update(pickle.loads(result.read_bytes()))
    return surveyed
