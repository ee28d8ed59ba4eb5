"""The passes of dedup, which list the documents that are copies of an earlier one."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.dedup import search
from data_prep.dedup.signatures import SignatureTask
from data_prep.read.tasks import RunPass

NEAR_REVISION = 1
"""Raise it when near-dedup comes to other verdicts on the same documents, so that builds do not reuse the old ones."""
MAX_PARTS_IN_ONE_TASK = 4


@dataclass(frozen=True)
class DuplicateSearch:
    """A search for the copies within `source`, or else for its copies of the documents of `earlier_sources`."""

    folder: Path
    source: Sequence[SignatureTask]
    earlier_sources: Sequence[SignatureTask] = ()

    @property
    def drop_lists(self) -> list[Path]:
        return [self.folder / f"pass-{index:05d}" for index in range(len(self.source))]

    def remove_scratch(self) -> None:
        shutil.rmtree(self.folder / "candidates", ignore_errors=True)


def max_passes(method: str, num_parts: int) -> int:
    """How often `find_duplicates` calls `run_pass` at most. `num_parts` includes those of earlier sources."""
    if num_parts <= MAX_PARTS_IN_ONE_TASK:
        return 1
    return 9 if method == "near" else 5


def find_duplicates(searches: Sequence[DuplicateSearch], run_pass: RunPass) -> None:
    """Writes the `drop_lists` of each search."""
    for each in searches:
        search.find_duplicates(each.earlier_sources, each.source, each.folder, run_pass)
