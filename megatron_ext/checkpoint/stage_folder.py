"""The checkpoints and the logs of steps in one stage's folder."""

import json
import math
import re
import time
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from midtrain_common import spares
from midtrain_common.files import remove_folder

METRICS = "metrics.jsonl"
SPIKES = "spikes.jsonl"
METRICS_BLOCK_BYTES = 1 << 18


class LayerRouting(TypedDict, total=False):
    """How one step's tokens were routed. Each field has a value for each layer, and padding takes no part."""

    max_load: list[float]
    """The tokens of the busiest expert, as a multiple of an even share."""
    min_load: list[float]
    load_entropy: list[float]
    """The entropy of the experts' loads, scaled: 1 if they are even, and 0 if all tokens choose the same experts."""
    token_entropy: list[float]
    """The mean entropy of a token's softmax over the experts, in nats."""


class RoutingMetrics(TypedDict, total=False):
    """The fields that a mixture of experts adds to a step's metrics. Both losses include their coefficients."""

    balance_loss: float
    router_z_loss: float
    router: LayerRouting


class StepMetrics(RoutingMetrics):
    """What one optimizer step measures over the global batch. It is the same on every rank."""

    lr: float
    loss: float
    """The mean cross-entropy, without the z-loss and the routers' losses."""
    z_loss: float
    loss_by_source: dict[str, float]
    filtered_tokens: int
    """Tokens of the sequences whose loss `instance_filter` masked."""
    grad_norm: float
    """Before clipping."""
    skipped: bool
    """Whether the update was left out."""
    flops: float
    probe: NotRequired[dict[str, float]]
    """What a DPO or RL probe measures besides. Its `loss` is that of its own objective."""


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


def headline(metrics: StepMetrics) -> tuple[str, float]:
    """Returns the name and value of the figure that shows how a run is doing. RL's loss stays near zero throughout."""
    reward = metrics.get("probe", {}).get("reward")
    return ("loss", metrics["loss"]) if reward is None else ("reward", reward)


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


def lines_from_end(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the lines of a log of steps, the newest first, each with the offset at which the next line starts.

    A last line that a kill cut short is left out. The file of a long run has gigabytes, so it is read only as needed.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        unread_bytes = path.stat().st_size
        pending = b""
        while unread_bytes:
            block_bytes = min(unread_bytes, METRICS_BLOCK_BYTES)
            unread_bytes -= block_bytes
            file.seek(unread_bytes)
            pending = file.read(block_bytes) + pending
            line_end = unread_bytes + len(pending)
            lines = pending.splitlines(keepends=True)
            # The block's first line may have begun in the block before it.
            pending = lines.pop(0) if unread_bytes and lines else b""
            for line in reversed(lines):
                if line.endswith(b"\n"):
                    yield line_end, line
                line_end -= len(line)


def parse_row(line: bytes) -> Any:
    """Returns the row in a line of a log of steps, or None if the line is damaged. The next run mends the log."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None


def rows_from_end(path: Path) -> Iterator[tuple[int, Any]]:
    """`lines_from_end`, with each line's row."""
    return ((end, row) for end, line in lines_from_end(path) if (row := parse_row(line)))


def metrics_from_end(stage: Path) -> Iterator[MetricsRow]:
    """Yields the logged steps, the newest first."""
    return (row for _, row in rows_from_end(stage / METRICS))


def metrics_from_start(stage: Path) -> Iterator[MetricsRow]:
    """Yields all logged steps, in order."""
    with (stage / METRICS).open("rb") as file:
        yield from filter(None, (parse_row(line) for line in file if line.endswith(b"\n")))


def recent_metrics(stage: Path, count: int | None, stride: int = 1) -> list[MetricsRow]:
    """Returns every `stride`-th of the last `count` logged steps, or of all. They are in order, and end in the last."""
    newest_first = islice(lines_from_end(stage / METRICS), 0, count, stride)
    return [row for _, line in newest_first if (row := parse_row(line))][::-1]


def last_metrics(stage: Path) -> MetricsRow | None:
    """Returns the metrics of the last logged step, if there is one."""
    return next(metrics_from_end(stage), None)


def drop_metrics_after(stage: Path, step: int, name: str = METRICS) -> None:
    """Cuts `metrics.jsonl`, or another log of steps, back to the line of `step`, and creates it if it is missing."""
    path = stage / name
    stage.mkdir(parents=True, exist_ok=True)
    spares.mend(path)
    spared_bytes = spares.spared_bytes(path)
    spared_steps = (row["step"] for end, row in rows_from_end(path) if end <= spared_bytes)
    # Lines since the last save have no spare, so one of them may be damaged and show an earlier step.
    is_spare_enough = not step or (spared_bytes and next(spared_steps, 0) >= step)
    limit = spared_bytes if is_spare_enough else math.inf
    line_ends = (end for end, row in rows_from_end(path) if end <= limit and row["step"] <= step)
    spares.cut(path, next(line_ends, 0))
