"""Marks that tell a running job which of its steps other stages need.

A job has the recipe as it was when the job was submitted, so it learns of a later branch only from these. Each run has
a folder of them. A mark is an empty file, so that one listing reads them all.
"""

import re
from collections.abc import Collection
from pathlib import Path

MARK = re.compile(r"step-(?P<step>\d+)-for-(?P<stage>.+)")


def mark_path(folder: Path, step: int, stage: str) -> Path:
    return folder / f"step-{step}-for-{stage}"


def read_marks(folder: Path | None) -> list[tuple[int, str]]:
    """Returns each marked step with the stage that needs it."""
    names = [path.name for path in folder.iterdir()] if folder and folder.is_dir() else []
    return [(int(mark["step"]), mark["stage"]) for mark in map(MARK.fullmatch, names) if mark]


def read_needed_steps(folder: Path | None) -> frozenset[int]:
    """Returns the steps that are to be saved, and never pruned."""
    return frozenset(step for step, _ in read_marks(folder))


def write_marks(folder: Path, wanted: Collection[tuple[int, str]], replaced: Collection[str]) -> None:
    """Adds the `wanted` marks, and removes any others of the `replaced` stages. Another recipe's stages keep theirs."""
    present = read_marks(folder)
    for step, stage in wanted:
        if (step, stage) not in present:
            folder.mkdir(parents=True, exist_ok=True)
            mark_path(folder, step, stage).touch()
    for step, stage in present:
        if stage in replaced and (step, stage) not in wanted:
            remove_mark(folder, step, stage)


def remove_mark(folder: Path, step: int, stage: str) -> None:
    mark_path(folder, step, stage).unlink(missing_ok=True)
