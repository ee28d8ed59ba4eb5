"""The training loop's callbacks: `metrics.jsonl`, TensorBoard, Weights & Biases, and progress."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from megatron_ext.checkpoint.stage_folder import METRICS, MetricsRow, drop_metrics_after
from megatron_ext.job_specs import TrainJob
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest
from midtrain_common.processes import Reporter
from recipes.schema.training import Wandb


class Callback:
    """Hooks into the training loop. One that runs a collective must be installed on every rank."""

    def on_step(self, metrics: MetricsRow) -> None:
        """Called after each optimizer step, also a skipped one, and before that step's checkpoint is begun."""

    def on_save(self, step: int) -> None:
        """Called just before the checkpoint of `step` is begun. A run may resume from there, so flush now."""

    def on_close(self) -> None:
        """Called once, when the loop ends for any reason: its last step, a stop or an error."""


def scalars(metrics: MetricsRow) -> dict[str, float]:
    """Returns the metrics as one flat dict, with keys such as `loss_by_source/web`."""
    flat: dict[str, float] = {}
    for key, value in metrics.items():
        if isinstance(value, dict):
            flat |= {f"{key}/{source}": number for source, number in value.items()}
        elif isinstance(value, int | float):
            flat[key] = float(value)
    return flat


class JsonlLogger(Callback):
    """Appends each step to `metrics.jsonl`. It first drops the lines after the step that the run resumes from."""

    def __init__(self, stage_folder: Path, resumed_step: int) -> None:
        drop_metrics_after(stage_folder, resumed_step)
        self.file = (stage_folder / METRICS).open("a", buffering=1)

    def on_step(self, metrics: MetricsRow) -> None:
        print(json.dumps(metrics), file=self.file)

    def on_save(self, step: int) -> None:
        os.fsync(self.file.fileno())

    def on_close(self) -> None:
        self.file.close()


class TensorBoardLogger(Callback):
    """Writes each step's scalars for TensorBoard, which hides those logged after the step that the run resumes from."""

    def __init__(self, stage_folder: Path, resumed_step: int) -> None:
        self.writer = SummaryWriter(str(stage_folder / "tensorboard"), purge_step=resumed_step + 1)

    def on_step(self, metrics: MetricsRow) -> None:
        for key, value in scalars(metrics).items():
            if key != "step":
                self.writer.add_scalar(key, value, metrics["step"])

    def on_save(self, step: int) -> None:
        self.writer.flush()

    def on_close(self) -> None:
        self.writer.close()


class WandbLogger(Callback):
    """Logs each step to Weights & Biases. A resumed stage continues the same run there."""

    def __init__(self, job: TrainJob, config: Wandb) -> None:
        import wandb

        run_id = digest([str(job.folder), job.record["ancestors"]])
        try:
            self.run = wandb.init(
                project=config.project, entity=config.entity, name=job.name, id=run_id, resume="allow", dir=job.folder
            )
        except wandb.Error as error:
            raise MidtrainError(f"wandb: {error} Without a network, set WANDB_MODE=offline.") from None
        # wandb's own step counter only goes up, and a resumed run repeats a few steps.
        self.run.define_metric("*", step_metric="step")

    def on_step(self, metrics: MetricsRow) -> None:
        self.run.log(scalars(metrics))

    def on_close(self) -> None:
        self.run.finish()


class ProgressReporter(Callback):
    """Sends each step's loss and speed to the command's progress bar."""

    def __init__(self, reporter: Reporter, total_steps: int) -> None:
        self.reporter = reporter
        self.total_steps = total_steps

    def on_step(self, metrics: MetricsRow) -> None:
        detail = f"loss {metrics['loss']:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in metrics:
            detail += f", MFU {metrics['mfu']:.0%}"
        self.reporter.progress(metrics["step"], self.total_steps, detail)


def default_callbacks(job: TrainJob, rank: int, resumed_step: int, reporter: Reporter) -> Iterator[Callback]:
    """Yields the callbacks that a rank runs during a stage, in the order in which they are called."""
    config = job.loader_config.settings
    if rank == 0:
        yield JsonlLogger(job.folder, resumed_step)
        yield TensorBoardLogger(job.folder, resumed_step)
        if config.wandb:
            yield WandbLogger(job, config.wandb)
        yield ProgressReporter(reporter, config.steps)
