"""The checkpoints and metrics of one stage, on disk."""

import json
import re
import time
from collections.abc import Collection
from pathlib import Path

from midtrain_common.files import Json, remove_folder

METRICS = "metrics.jsonl"


def checkpoint_path(stage: Path, step: int) -> Path:
    return stage / "checkpoints" / f"step-{step}"


def saved_steps(stage: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in stage.glob("checkpoints/step-*"))
    return sorted(int(name[1]) for name in names if name)


def set_aside(damaged: Path) -> Path:
    return damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))


def prune(stage: Path, keep_last: int, needed: Collection[int]) -> None:
    for step in saved_steps(stage)[:-keep_last]:
        if step not in needed:
            remove_folder(checkpoint_path(stage, step))


def metric_lines(stage: Path) -> list[str]:
    """Without a last line that a kill cut short."""
    path = stage / METRICS
    return path.read_text().split("\n")[:-1] if path.is_file() else []


def last_metrics(stage: Path) -> Json | None:
    lines = metric_lines(stage)
    return json.loads(lines[-1]) if lines else None
