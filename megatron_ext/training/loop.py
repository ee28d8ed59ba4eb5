"""One training stage, from its parent or its newest checkpoint to its last step."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from data_prep.loader.batch import PackedBatch
from data_prep.loader.data_loader import DataLoader
from megatron_ext.checkpoint.reader import open_weights
from megatron_ext.checkpoint.stage_folder import saved_steps
from megatron_ext.job_specs import Reporter, TrainJob
from megatron_ext.model.parallel import ParallelState, device, model_parallel
from megatron_ext.training.checkpointer import Checkpointer
from megatron_ext.training.kernel_check import check_kernels
from megatron_ext.training.metrics import Log, speed
from megatron_ext.training.resume import clear_drafts, newest_whole
from megatron_ext.training.skip_step import SpikeGuard
from megatron_ext.training.step import take_step
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.files import Json


def train(job: TrainJob, link: Reporter) -> None:
    settings = job.feed.settings
    with model_parallel(settings) as world:
        if world.rank == 0:
            clear_drafts(job)
        own = newest_whole(job, world, link)
        if own and own.record["step"] == settings.steps:
            return
        if torch.cuda.is_available():
            link.echo(check_kernels(job.architecture, settings, world))
        trainer, weights = (
            Trainer(job.architecture, settings, settings.optimizer, world),
            open_weights(own or job.parent),
        )
        trainer.load(weights, with_moments=bool(own) or job.keep_moments)
        if weights.remark and job.keep_moments:
            link.echo(weights.remark)
        Loop(job, trainer, link, own.record if own else {}).run()


def read_ahead(feed: DataLoader, steps: range, world: ParallelState) -> Iterator[tuple[int, list[PackedBatch]]]:
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(feed.micro_batches, steps[0], world.dp_rank, world.dp_size)
        for step in steps:
            rows = coming.result()
            if step < steps[-1]:
                coming = thread.submit(feed.micro_batches, step + 1, world.dp_rank, world.dp_size)
            yield step, rows


class Loop:
    def __init__(self, job: TrainJob, trainer: Trainer, link: Reporter, resumed: Json) -> None:
        self.job, self.trainer, self.link, self.world = job, trainer, link, trainer.world
        self.settings, self.feed, self.saver = job.feed.settings, DataLoader(job.feed), Checkpointer(job, trainer)
        self.first_step = resumed.get("step", 0) + 1
        self.guard = SpikeGuard(self.settings.optimizer.skip_step, resumed.get("spike_history", ()))
        self.log = Log(job, self.first_step - 1) if self.world.rank == 0 else None
        self.last_step_at = self.last_save_at = time.monotonic()

    def run(self) -> None:
        try:
            for step, rows in read_ahead(self.feed, range(self.first_step, self.settings.steps + 1), self.world):
                figures = self._step(step, rows)
                self._report(step, figures)
                self._save_or_stop(step)
            self.saver.finish()
        finally:
            if self.log:
                self.log.close()

    def _step(self, step: int, rows: list[PackedBatch]) -> Json:
        rate, limits = self.settings.schedule.at(step), self.guard.limits()
        figures = take_step(self.trainer, rows, self.feed.sources, self.settings.z_loss, rate, limits)
        if not math.isfinite(figures["loss"] + (grad_norm := figures["grad_norm"])):
            self.saver.finish()
            kept = max(saved_steps(self.job.folder), default=None)
            raise MidtrainError(
                f"{self.job.name}: at step {step} the loss is {figures['loss']} and the gradient norm {grad_norm}. "
                f"That update was not made{f', and the checkpoint of step {kept} is kept' if kept else ''}. "
                f"`midtrain explain RECIPE {self.job.name} --step {step}` shows the batch."
            )
        # A batch that is all padding has a loss of zero, which would widen the guard's limits for a whole window.
        if figures["loss_by_source"] or figures["filtered_tokens"]:
            self.guard.record(figures["loss"], grad_norm)
        return figures

    def _report(self, step: int, figures: Json) -> None:
        now = time.monotonic()
        pace, self.last_step_at = speed(self.settings, figures["flops"], now - self.last_step_at, self.world.ranks), now
        if self.log:
            place = {"step": step, "tokens": step * self.settings.batch_tokens}
            self.log.write(place | figures | {"sequences": self.feed.counts(step)} | pace)
        detail = f"loss {figures['loss']:.3f}, {pace['tokens_per_second']:,.0f} tokens/s"
        self.link.progress(step, self.settings.steps, detail + (f", MFU {pace['mfu']:.0%}" if "mfu" in pace else ""))

    def _save_is_due(self, step: int) -> bool:
        every = self.settings.save_every
        if step == self.settings.steps or step in self.job.needed_steps:
            return True
        if every.unit == "seconds":
            return time.monotonic() - self.last_save_at >= every.amount
        return step % self.settings.steps_in(every) == 0

    def _save_or_stop(self, step: int) -> None:
        # Signals and clocks differ between ranks, so they vote.
        votes = torch.tensor([self.link.stop_requested, self._save_is_due(step), self.saver.writing], device=device())
        stop, save, writing = self.world.sum(votes.int()).tolist()
        if stop or save:
            if self.log:
                self.log.sync()
            self.saver.begin(step, {"spike_history": list(self.guard.history)})
            self.last_save_at = time.monotonic()
        if stop or not (save or writing):
            self.saver.finish()
        if stop:
            raise Stopped(f"Stopped '{self.job.name}' with step {step} saved. Run again to go on.")
