"""The checkpoints and the metrics file in one stage's folder."""

import json
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import NotRequired, TypedDict

from midtrain_common.files import remove_folder

METRICS = "metrics.jsonl"


class StepMetrics(TypedDict):
    """What one optimizer step measures over the global batch. It is the same on every rank."""

    lr: float
    loss: float
    """The mean cross-entropy, without the z-loss."""
    z_loss: float
    loss_by_source: dict[str, float]
    filtered_tokens: int
    """Tokens of the sequences whose loss `instance_filter` masked."""
    grad_norm: float
    """Before clipping."""
    skipped: bool
    """Whether the update was left out."""
    flops: float


class Throughput(TypedDict):
    """The speed of one step. `tflops` is per GPU, and `mfu` is its share of the GPU's peak."""

    tokens_per_second: float
    tflops: NotRequired[float]
    mfu: NotRequired[float]


class MetricsRow(StepMetrics, Throughput):
    """One line of `metrics.jsonl`."""

    step: int
    tokens: int
    """Tokens that the stage has trained on so far."""
    sequences: dict[str, int]
    """Sequences that the stage has read so far, by source."""


def checkpoint_path(stage: Path, step: int) -> Path:
    return stage / "checkpoints" / f"step-{step}"


def saved_steps(stage: Path) -> list[int]:
    """Returns the steps that have a checkpoint, in ascending order."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in stage.glob("checkpoints/step-*"))
    return sorted(int(match[1]) for match in matches if match)


def set_aside(damaged: Path) -> Path:
    """Renames a damaged checkpoint so that no run resumes from it, and returns its new path."""
    return damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))


def prune(stage: Path, keep_last: int, needed: Collection[int]) -> None:
    """Deletes all checkpoints but the newest `keep_last` and those of the `needed` steps."""
    for step in saved_steps(stage)[:-keep_last]:
        if step not in needed:
            remove_folder(checkpoint_path(stage, step))


def metric_lines(stage: Path) -> list[str]:
    """Returns the lines of `metrics.jsonl`, without a last one that a kill cut short."""
    path = stage / METRICS
    return path.read_text().split("\n")[:-1] if path.is_file() else []


def last_metrics(stage: Path) -> MetricsRow | None:
    """Returns the metrics of the last logged step, if there is one."""
    lines = metric_lines(stage)
    return json.loads(lines[-1]) if lines else None
