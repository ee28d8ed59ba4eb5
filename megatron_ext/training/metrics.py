"""A step's figures, and the logs that they go to."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from data_prep.batches import NO_LABEL, Row
from megatron_ext.jobs import TrainJob
from megatron_ext.model.gpt import Model
from megatron_ext.model.loss import Scores
from megatron_ext.model.segments import to_device
from megatron_ext.model.world import device
from megatron_ext.stage_folder import METRICS, metric_lines
from recipes.errors import MidtrainError
from recipes.storage import Json, digest, write_bytes


def batch_losses(model: Model, rows: Sequence[Row], scores: Sequence[Scores], sources: Sequence[str]) -> Json:
    """Means over the whole batch, the same on every rank."""
    sums = torch.zeros(4, len(sources), dtype=torch.float64, device=device())
    for row, scored in zip(rows, scores, strict=True) if model.world.reports_loss else ():
        own = model.own_part(row)
        counted = to_device((row.labels[own] != NO_LABEL).astype(np.float32))
        figures = torch.stack([scored.cross_entropy, scored.z_loss, counted]).double()
        sums[:3].index_add_(1, to_device(row.group[own]), figures)
        sums[3, 0] += row.weightless * (model.world.context_rank == 0)
    losses, z_losses, counts, weightless = model.world.sum(sums).tolist()
    divisor = max(sum(counts) + weightless[0], 1)
    return {
        "loss": math.fsum(losses) / divisor,
        "z_loss": math.fsum(z_losses) / divisor,
        "loss_by_source": {name: loss / n for name, loss, n in zip(sources, losses, counts, strict=True) if n},
        "filtered_tokens": int(weightless[0]),
    }


def flattened(row: Json) -> dict[str, float]:
    flat = {key: float(value) for key, value in row.items() if not isinstance(value, dict)}
    return flat | {
        f"{key}/{name}": n for key, inner in row.items() if isinstance(inner, dict) for name, n in inner.items()
    }


class Log:
    """Kept by the first rank. Rows after the step that a run resumes from are taken back."""

    def __init__(self, job: TrainJob, steps_done: int) -> None:
        kept = [line for line in metric_lines(job.folder) if json.loads(line)["step"] <= steps_done]
        write_bytes(job.folder / METRICS, "".join(f"{line}\n" for line in kept).encode())
        self.file = (job.folder / METRICS).open("a", buffering=1)
        self.board = SummaryWriter(str(job.folder / "tensorboard"), purge_step=steps_done + 1)
        self.wandb = start_wandb(job, job.folder) if job.feed.settings.wandb else None

    def write(self, row: Json) -> None:
        print(json.dumps(row), file=self.file)
        for key, value in flattened(row).items():
            if key != "step":
                self.board.add_scalar(key, value, row["step"])
        if self.wandb:
            self.wandb.log(flattened(row))

    def sync(self) -> None:
        os.fsync(self.file.fileno())
        self.board.flush()

    def close(self) -> None:
        self.file.close()
        self.board.close()
        if self.wandb:
            self.wandb.finish()


def start_wandb(job: TrainJob, folder: Path) -> Any:
    import wandb

    settings = job.feed.settings.wandb
    assert settings
    identity = digest([str(folder), job.record])
    try:
        run = wandb.init(
            project=settings.project, entity=settings.entity, name=job.name, id=identity, resume="allow", dir=folder
        )
    except wandb.Error as error:
        raise MidtrainError(f"wandb: {error} Without a network, set WANDB_MODE=offline.") from None
    # Its own step counter only goes up, and a resumed run repeats a few steps.
    run.define_metric("*", step_metric="step")
    return run
