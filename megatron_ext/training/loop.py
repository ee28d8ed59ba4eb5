"""The training loop: one stage, from its parent or its newest checkpoint to its last step."""

import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

from data_prep.loader.batch import PackedBatch
from data_prep.loader.data_loader import DataLoader
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.record import CheckpointRecord
from megatron_ext.checkpoint.stage_folder import MetricsRow, StepMetrics, saved_steps
from megatron_ext.job_specs import TrainJob
from megatron_ext.model.parallel import ParallelState, current_device, model_parallel
from megatron_ext.ops.skip_step import SpikeGuard
from megatron_ext.throughput import current_gpu_name, throughput
from megatron_ext.training.callbacks import Callback, default_callbacks
from megatron_ext.training.checkpointer import Checkpointer
from megatron_ext.training.kernel_check import check_kernels
from megatron_ext.training.resume import find_resume_checkpoint, remove_partial_checkpoints, verify_parent
from megatron_ext.training.step import train_step
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.processes import Reporter


def train(job: TrainJob, reporter: Reporter) -> None:
    """Runs a `TrainJob` on this rank. It returns once the last step's checkpoint is on disk."""
    config = job.loader_config.settings
    with model_parallel(config) as parallel:
        if parallel.rank == 0:
            remove_partial_checkpoints(job.folder)
        resumed = find_resume_checkpoint(job, parallel, reporter)
        if not resumed:
            verify_parent(job, parallel)
        elif resumed.record["step"] == config.steps:
            return
        if torch.cuda.is_available():
            reporter.echo(check_kernels(job.architecture, config, parallel))
        trainer = Trainer(job.architecture, config, config.optimizer, parallel)
        reader = open_reader(resumed or job.parent)
        trainer.load(reader, load_optimizer_state=resumed is not None or job.keep_optimizer_state)
        if reader.note and job.keep_optimizer_state:
            reporter.echo(reader.note)
        loop = TrainLoop(job, trainer, reporter, resumed.record if resumed else {})
        loop.run(default_callbacks(job, parallel.rank, loop.resumed_step, reporter))


def prefetch(data_loader: DataLoader, steps: range, parallel: ParallelState) -> Iterator[tuple[int, list[PackedBatch]]]:
    """Yields each step with this rank's micro-batches, while a thread reads those of the next step."""
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(data_loader.micro_batches, steps[0], parallel.dp_rank, parallel.dp_size)
        for step in steps:
            micro_batches = upcoming.result()
            if step < steps[-1]:
                upcoming = thread.submit(data_loader.micro_batches, step + 1, parallel.dp_rank, parallel.dp_size)
            yield step, micro_batches


class TrainLoop:
    """Takes a stage's remaining steps, saves its checkpoints, and stops when asked. Steps count from 1.

    `resumed` is the record of the stage's own checkpoint that the trainer holds, and empty at the stage's start.
    """

    def __init__(self, job: TrainJob, trainer: Trainer, reporter: Reporter, resumed: CheckpointRecord) -> None:
        self.job = job
        self.config = job.loader_config.settings
        self.trainer = trainer
        self.parallel = trainer.parallel
        self.reporter = reporter
        self.data_loader = DataLoader(job.loader_config)
        self.checkpointer = Checkpointer(job, trainer)
        self.resumed_step = resumed.get("step", 0)
        self.spike_guard = SpikeGuard(self.config.optimizer.skip_step, resumed.get("spike_history", ()))
        self.callbacks: list[Callback] = []
        self.last_step_time = 0.0
        self.last_save_time = 0.0

    def run(self, callbacks: Iterable[Callback]) -> None:
        """Trains to the last step, or raises `Stopped` after saving. Every callback is closed, however it ends."""
        with ExitStack() as cleanup:
            for callback in callbacks:
                cleanup.callback(callback.on_close)
                self.callbacks.append(callback)
            self.last_step_time = time.monotonic()
            self.last_save_time = self.last_step_time
            steps = range(self.resumed_step + 1, self.config.steps + 1)
            for step, micro_batches in prefetch(self.data_loader, steps, self.parallel):
                metrics = self._metrics_row(step, self._train_step(step, micro_batches))
                for callback in self.callbacks:
                    callback.on_step(metrics)
                self._save_or_stop(step)
            self.checkpointer.finish()

    def _train_step(self, step: int, micro_batches: list[PackedBatch]) -> StepMetrics:
        lr = self.config.schedule.at(step)
        thresholds = self.spike_guard.thresholds()
        metrics = train_step(self.trainer, micro_batches, self.data_loader.sources, self.config.z_loss, lr, thresholds)
        loss = metrics["loss"]
        grad_norm = metrics["grad_norm"]
        if not math.isfinite(loss + grad_norm):
            self.checkpointer.finish()
            last_saved = max(saved_steps(self.job.folder), default=None)
            what_is_kept = f", and the checkpoint of step {last_saved} is kept" if last_saved else ""
            raise MidtrainError(
                f"{self.job.name}: at step {step} the loss is {loss} and the gradient norm {grad_norm}. "
                f"That update was not made{what_is_kept}. "
                f"`midtrain explain RECIPE {self.job.name} --step {step}` shows the batch."
            )
        # A batch that is all padding has a loss of zero, which would widen the thresholds for a whole window.
        if metrics["loss_by_source"] or metrics["filtered_tokens"]:
            self.spike_guard.record(loss, grad_norm)
        return metrics

    def _metrics_row(self, step: int, metrics: StepMetrics) -> MetricsRow:
        """Returns a step's metrics with its position and its speed, which is timed from the end of the step before."""
        now = time.monotonic()
        seconds = now - self.last_step_time
        self.last_step_time = now
        return {
            "step": step,
            "tokens": step * self.config.batch_tokens,
            **metrics,
            "sequences": self.data_loader.counts(step),
            **throughput(self.config, metrics["flops"] / self.parallel.world_size, seconds, current_gpu_name()),
        }

    def _save_is_due(self, step: int) -> bool:
        interval = self.config.save_every
        if step == self.config.steps or step in self.job.needed_steps:
            return True
        if interval.unit == "seconds":
            return time.monotonic() - self.last_save_time >= interval.amount
        return step % self.config.steps_in(interval) == 0

    def _save_or_stop(self, step: int) -> None:
        """Begins a checkpoint if one is due or a stop was requested, and finishes one that all ranks have written."""
        # Signals, clocks and disks differ between ranks. Each of these counts if it is true on any rank.
        local_flags = [self.reporter.stop_requested, self._save_is_due(step), self.checkpointer.is_writing]
        flags = self.parallel.all_reduce(torch.tensor(local_flags, device=current_device()).int())
        should_stop, should_save, is_writing = flags.tolist()
        if should_stop or should_save:
            for callback in self.callbacks:
                callback.on_save(step)
            self.checkpointer.begin(step, list(self.spike_guard.history))
            self.last_save_time = time.monotonic()
        if should_stop:
            self.checkpointer.finish()
            raise Stopped(f"Stopped '{self.job.name}' with step {step} saved. Run again to go on.")
        if not should_save and not is_writing:
            self.checkpointer.finish()
