"""The training loop's callbacks: the stage's logs, TensorBoard, Weights & Biases, and progress."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from megatron_ext.checkpoint.stage_folder import (
    METRICS,
    SPIKES,
    MetricsRow,
    drop_metrics_after,
    headline,
    metrics_from_start,
    recent_metrics,
)
from megatron_ext.curves.dashboards import TENSORBOARD, TensorBoardRun, WandbRun, wandb_run_id
from megatron_ext.curves.eval_rows import EvalRow, add_eval_row, drop_eval_rows_after, flattened, scalars_of
from megatron_ext.curves.spikes import MEMORY_STEPS, SpikeFinder
from megatron_ext.job_specs import TrainJob
from midtrain_common.files import digest
from midtrain_common.processes import Reporter
from midtrain_common.spares import keep_spare, write_with_spare
from recipes.schema.training import Wandb


class Callback:
    """Hooks into the training loop. One that runs a collective must be installed on every rank."""

    def on_step(self, metrics: MetricsRow) -> None:
        """Called after each optimizer step, also a skipped one, and before that step's checkpoint is begun."""

    def on_eval(self, row: EvalRow) -> None:
        """Called on rank 0 with the losses that were scored after a step."""

    def on_save(self, step: int) -> None:
        """Called just before the checkpoint of `step` is begun. A run may resume from there, so flush now."""

    def on_close(self) -> None:
        """Called once, when the loop ends for any reason: its last step, a stop or an error."""


class StepLog(Callback):
    """A file of JSON lines that each have a `step`. It first drops those after the step that the run resumes from."""

    def __init__(self, stage_folder: Path, name: str, resumed_step: int) -> None:
        drop_metrics_after(stage_folder, resumed_step, name)
        self.path = stage_folder / name
        self.file = self.path.open("a", buffering=1)

    def append(self, line: Mapping[str, object]) -> None:
        print(json.dumps(line), file=self.file)

    def on_save(self, step: int) -> None:
        os.fsync(self.file.fileno())
        keep_spare(self.path)

    def on_close(self) -> None:
        self.file.close()


class MetricsLogger(StepLog):
    """Appends each step to `metrics.jsonl`."""

    def __init__(self, stage_folder: Path, resumed_step: int) -> None:
        super().__init__(stage_folder, METRICS, resumed_step)

    def on_step(self, metrics: MetricsRow) -> None:
        self.append(metrics)


class SpikeLogger(StepLog):
    """Appends spikes and skipped steps to `spikes.jsonl`. If that is missing, it is made from `metrics.jsonl`."""

    def __init__(self, stage_folder: Path, resumed_step: int) -> None:
        self.finder = SpikeFinder()
        if (stage_folder / SPIKES).is_file():
            for metrics in recent_metrics(stage_folder, MEMORY_STEPS):
                self.finder.add(metrics)
        else:
            odd_steps = filter(None, map(self.finder.add, metrics_from_start(stage_folder)))
            lines = "".join(json.dumps(odd_step) + "\n" for odd_step in odd_steps)
            write_with_spare(stage_folder / SPIKES, lines.encode())
        super().__init__(stage_folder, SPIKES, resumed_step)

    def on_step(self, metrics: MetricsRow) -> None:
        if odd_step := self.finder.add(metrics):
            self.append(odd_step)


class EvalLogger(Callback):
    """Adds scores to `evals.jsonl`. It first drops the rows after the step that the run resumes from."""

    def __init__(self, stage_folder: Path, resumed_step: int) -> None:
        self.stage_folder = stage_folder
        drop_eval_rows_after(stage_folder, resumed_step)

    def on_eval(self, row: EvalRow) -> None:
        add_eval_row(self.stage_folder, row)


class DashboardLogger[Run: (TensorBoardRun, WandbRun)](Callback):
    """Logs each step's metrics and the scores along the way as scalars."""

    def __init__(self, stage_folder: Path, run: Run) -> None:
        self.stage_folder = stage_folder
        self.run: Run = run

    def on_step(self, metrics: MetricsRow) -> None:
        self.run.log(dict(flattened(metrics)))

    def on_eval(self, row: EvalRow) -> None:
        self.run.log(scalars_of(self.stage_folder, row))

    def on_close(self) -> None:
        self.run.close()


class TensorBoardLogger(DashboardLogger[TensorBoardRun]):
    """Logs to TensorBoard, which hides what was logged after the step that the run resumes from."""

    def __init__(self, stage_folder: Path, resumed_step: int) -> None:
        super().__init__(stage_folder, TensorBoardRun(stage_folder / TENSORBOARD, resumed_step + 1))


def training_run_id(job: TrainJob, resumed_step: int) -> str:
    """The id of the stage's run in Weights & Biases."""
    # The first release stored no id, and its stages go on under the one that it derived.
    released_id = digest([str(job.folder), job.record["ancestors"]]) if resumed_step else None
    return wandb_run_id(job.folder, "run-id", released_id)


class WandbLogger(DashboardLogger[WandbRun]):
    """Logs to Weights & Biases. A resumed stage continues the same run there."""

    def __init__(self, job: TrainJob, config: Wandb, resumed_step: int, reporter: Reporter) -> None:
        run_id = training_run_id(job, resumed_step)
        super().__init__(job.folder, WandbRun(job.folder, job.name, run_id, config, reporter.echo))


class ProgressReporter(Callback):
    """Sends each step's loss and speed to the command's progress bar."""

    def __init__(self, reporter: Reporter, total_steps: int) -> None:
        self.reporter = reporter
        self.total_steps = total_steps

    def on_step(self, metrics: MetricsRow) -> None:
        figure, value = headline(metrics)
        detail = f"{figure} {value:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in metrics:
            detail += f", MFU {metrics['mfu']:.0%}"
        self.reporter.progress(metrics["step"], self.total_steps, detail)


def default_callbacks(job: TrainJob, rank: int, resumed_step: int, reporter: Reporter) -> Iterator[Callback]:
    """Yields the callbacks that a rank runs during a stage, in the order in which they are called."""
    config = job.loader_config.settings
    if rank == 0:
        yield MetricsLogger(job.folder, resumed_step)
        yield SpikeLogger(job.folder, resumed_step)
        yield TensorBoardLogger(job.folder, resumed_step)
        if config.wandb:
            yield WandbLogger(job, config.wandb, resumed_step, reporter)
        # After the dashboards, since a step that has its row is not scored again.
        yield EvalLogger(job.folder, resumed_step)
        yield ProgressReporter(reporter, job.last_step)
