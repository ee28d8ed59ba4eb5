"""A step's figures, and the logs that they go to."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from megatron_ext.checkpoint.stage_folder import METRICS, metric_lines
from megatron_ext.job_specs import TrainJob
from megatron_ext.training.peaks import peak_tflops
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, write_bytes
from recipes.schema.training import TrainConfig


def speed(settings: TrainConfig, flops: float, seconds: float, ranks: int) -> Json:
    """On GPUs, with what each of them sustains, and that as a share of its peak."""
    figures = {"tokens_per_second": settings.batch_tokens / seconds}
    if torch.cuda.is_available():
        figures["tflops"] = flops / seconds / ranks / 1e12
        if peak := settings.peak_tflops or peak_tflops(torch.cuda.get_device_name()):
            figures["mfu"] = figures["tflops"] / peak
    return figures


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
    identity = digest([str(folder), job.record["ancestors"]])
    try:
        run = wandb.init(
            project=settings.project, entity=settings.entity, name=job.name, id=identity, resume="allow", dir=folder
        )
    except wandb.Error as error:
        raise MidtrainError(f"wandb: {error} Without a network, set WANDB_MODE=offline.") from None
    # Its own step counter only goes up, and a resumed run repeats a few steps.
    run.define_metric("*", step_metric="step")
    return run
