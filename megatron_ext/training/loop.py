"""The training loop: one stage, from its parent or its newest checkpoint to its last step."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import torch

from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.needed_steps import read_needed_steps
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.record import CheckpointRecord, reading_after
from megatron_ext.checkpoint.stage_folder import MetricsRow, StepMetrics, checkpoint_path, saved_steps
from megatron_ext.config.experts import router_losses
from megatron_ext.curves.divergence import Rise, rewind_command
from megatron_ext.job_specs import TrainJob
from megatron_ext.model.attention import AttentionChoice, use_attention
from megatron_ext.model.parallel import ParallelState, model_parallel
from megatron_ext.model.tp_overlap import user_buffers
from megatron_ext.ops.skip_step import SpikeGuard
from megatron_ext.throughput import current_gpu_name, throughput
from megatron_ext.training.attention_choice import attention_for
from megatron_ext.training.callbacks import Callback, default_callbacks
from megatron_ext.training.checkpointer import Checkpointer
from megatron_ext.training.divergence_guard import DivergenceGuard
from megatron_ext.training.kernel_check import check_kernels
from megatron_ext.training.live_scoring import LiveScorer, ScoringAbandoned
from megatron_ext.training.micro_batch import stepping_down, with_micro_batch
from megatron_ext.training.objective import Objective, make_objective
from megatron_ext.training.resume import find_resume_checkpoint, remove_partial_checkpoints, verify_parent
from megatron_ext.training.timing import RankTimer, tracing
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import Diverged, Stopped
from midtrain_common.files import partial_name
from midtrain_common.processes import Reporter


def train(job: TrainJob, reporter: Reporter) -> Diverged | None:
    """Runs a `TrainJob` on this rank. It returns None once the last step's checkpoint is on disk.

    It returns a divergence for the driver to raise. An error on the ranks would end a Slurm job before it can report.
    """
    config = job.loader_config.settings
    with model_parallel(config) as parallel:
        if parallel.rank == 0:
            remove_partial_checkpoints(job.folder)
        resumed = find_resume_checkpoint(job, parallel, reporter)
        if not resumed:
            verify_parent(job, parallel)
        elif resumed.record["step"] >= job.last_step:
            return None
        if config.profile and (absent := config.profile.ranks_beyond(parallel.world_size)):
            reporter.echo(f"Note: profile.ranks names {absent}, and the ranks are 0 to {parallel.world_size - 1}.")
        job = with_micro_batch(job, parallel)
        micro_batch = job.loader_config.settings.micro_batch_size
        if job.micro_batch_options:
            reporter.echo(f"{job.name}: micro_batch is {micro_batch}.")
        attention = attention_for(job, parallel, reporter, resumed.record["step"] + 1 if resumed else 1)
        if torch.cuda.is_available():
            # Among the checkpoints, so that it is on their storage, and is removed if a kill leaves it.
            scratch = partial_name(checkpoint_path(job.folder, 0))
            reporter.echo(check_kernels(job.architecture, config, parallel, scratch, attention))
        with stepping_down(job), user_buffers(job.architecture, config, micro_batch * config.seq_len):
            return load_and_train(job, resumed, attention, parallel, reporter)


def load_and_train(
    job: TrainJob, resumed: Checkpoint | None, attention: AttentionChoice, parallel: ParallelState, reporter: Reporter
) -> Diverged | None:
    config = job.loader_config.settings
    trainer = Trainer(
        job.architecture, config, config.optimizer, parallel, router_losses(job.architecture, config.router)
    )
    use_attention(trainer.model, attention)
    with closing(make_objective(job, trainer, reporter)) as objective:
        if objective.needs_parent():
            if resumed:
                verify_parent(job, parallel)
            trainer.load(open_reader(job.parent), load_optimizer_state=False)
            objective.measure_parent()
        reader = open_reader(resumed or job.parent)
        trainer.load(reader, load_optimizer_state=resumed is not None or job.keep_optimizer_state)
        if reader.note and job.keep_optimizer_state:
            reporter.echo(reader.note)
        loop = TrainLoop(job, trainer, objective, reporter, resumed.record if resumed else {})
        try:
            loop.run(default_callbacks(job, parallel.rank, loop.resumed_step, reporter))
        except Diverged as diverged:
            # Without its traceback, which would keep the model in memory.
            return Diverged(str(diverged))
    return None


def prefetch[Batch](
    read: Callable[[int], Batch], steps: range, on_wait: Callable[[int, float], None]
) -> Iterator[tuple[int, Batch]]:
    """Yields each step with its batch, while a thread reads that of the next step.

    `on_wait` is told each step, and the seconds that its batch was waited for.
    """
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(read, steps[0])
        for step in steps:
            start = time.monotonic()
            batch = upcoming.result()
            on_wait(step, time.monotonic() - start)
            if step < steps[-1]:
                upcoming = thread.submit(read, step + 1)
            yield step, batch


class TrainLoop[Batch]:
    """Takes a stage's remaining steps, scores and saves along the way, and stops when it must. Steps count from 1.

    `resumed` is the record of the stage's own checkpoint that the trainer holds, and empty at the stage's start.
    """

    def __init__(
        self,
        job: TrainJob,
        trainer: Trainer,
        objective: Objective[Batch],
        reporter: Reporter,
        resumed: CheckpointRecord,
    ) -> None:
        self.job = job
        self.config = job.loader_config.settings
        self.trainer = trainer
        self.parallel = trainer.parallel
        self.reporter = reporter
        self.objective = objective
        self.checkpointer = Checkpointer(job, trainer, self._steps_to_keep)
        self.resumed_step = resumed.get("step", 0)
        self.spike_guard = SpikeGuard(self.config.optimizer.skip_step, resumed.get("spike_history", ()))
        self.scorer = LiveScorer(job, job.evals, trainer, reporter) if job.evals else None
        self.timer = RankTimer(job, trainer.model, reporter, self.resumed_step + 1)
        self.divergence_guard: DivergenceGuard | None = None
        """Only rank 0 has one."""
        self.callbacks: list[Callback] = []
        self.last_step_time = 0.0
        self.last_save_time = 0.0

    def run(self, callbacks: Iterable[Callback]) -> None:
        """Trains to the last step, or raises `Stopped` or `Diverged`. Every callback is closed, however it ends."""
        with ExitStack() as cleanup:
            for callback in callbacks:
                cleanup.callback(callback.on_close)
                self.callbacks.append(callback)
            self._catch_up()
            self.last_step_time = time.monotonic()
            self.last_save_time = self.last_step_time
            steps = range(self.resumed_step + 1, self.job.last_step + 1)
            for step, batch in prefetch(self.objective.read, steps, self.timer.add_data_wait):
                is_traced = self.config.profile is not None and self.config.profile.traces(step)
                # The profiler slows its ranks down, so a traced step is not used to compare them.
                with (
                    tracing(self.job, step, self.parallel.rank, self.reporter) if is_traced else self.timer.timing(step)
                ):
                    metrics = self._metrics_row(step, self._train_step(step, batch))
                for callback in self.callbacks:
                    callback.on_step(metrics)
                if step == self.config.steps:
                    self.objective.measure_result()
                self._between_steps(metrics)
                if is_traced:
                    # Writing the trace is no part of the next step.
                    self.last_step_time = time.monotonic()
            self.checkpointer.finish()

    def _catch_up(self) -> None:
        """Takes up the logs, which the callbacks have cut back, and scores the resumed step if a stop prevented it."""
        if self.parallel.rank == 0:
            self.divergence_guard = DivergenceGuard(self.job, self.resumed_step)
            if self.scorer:
                self.scorer.catch_up()
        (should_score,) = self.parallel.on_any_rank(self._scoring_is_due(self.resumed_step))
        if should_score and not self._score(self.resumed_step):
            raise self._stopped(self.resumed_step)

    def _train_step(self, step: int, batch: Batch) -> StepMetrics:
        metrics = self.objective.train_step(step, batch, self.config.schedule.at(step), self.spike_guard.thresholds())
        loss = metrics["loss"]
        grad_norm = metrics["grad_norm"]
        if not math.isfinite(loss + grad_norm):
            self.checkpointer.finish()
            saved = saved_steps(self.job.folder)
            what_is_kept = f", and the checkpoint of step {saved[-1]} is kept" if saved else ""
            raise Diverged(
                f"{self.job.name}: at step {step} the loss is {loss} and the gradient norm {grad_norm}. "
                f"That update was not made{what_is_kept}. "
                f"`midtrain explain RECIPE {self.job.name} --step {step}` shows the batch. If the hardware was at "
                f"fault, run again. Otherwise `{rewind_command(self.job.name, step, step, saved)}` leaves it out."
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
        if self.scorer:
            self.scorer.unscored_seconds += seconds
        tokens = self.objective.tokens(step)
        return {
            "step": step,
            "tokens": tokens,
            **metrics,
            "sequences": self.objective.counts(step),
            **throughput(self.config, metrics["flops"] / self.parallel.world_size, seconds, current_gpu_name()),
            "tokens_per_second": (tokens - self.objective.tokens(step - 1)) / seconds,
        }

    def _between_steps(self, metrics: MetricsRow) -> None:
        """Scores, begins a checkpoint and stops, as far as each is due, and finishes a save that all have written."""
        step = metrics["step"]
        # A stage that has taken its last step has nothing left to burn.
        rise = self.divergence_guard.check(metrics) if self.divergence_guard and step < self.config.steps else None
        # Signals, clocks and disks differ between ranks. Each of these counts if it is true on any rank.
        should_stop, has_diverged, should_score, should_save, is_writing = self.parallel.on_any_rank(
            self.reporter.stop_requested,
            rise is not None,
            self._scoring_is_due(step),
            self._save_is_due(step),
            self.checkpointer.is_writing,
        )
        # A step's row is written before its checkpoint is begun, so a kill cannot leave the checkpoint without it.
        if should_score and not self._score(step):
            should_stop = True
        self.timer.report(step, is_last=should_stop or has_diverged or step == self.job.last_step)
        if has_diverged:
            raise self._save_diverged(step, rise)
        if should_stop or should_save:
            self._begin_save(step)
        if should_stop:
            self.checkpointer.finish()
            raise self._stopped(step)
        if not should_save and not is_writing:
            self.checkpointer.finish()

    def _scoring_is_due(self, step: int) -> bool:
        return self.parallel.rank == 0 and self.scorer is not None and self.scorer.is_due(step)

    def _score(self, step: int) -> bool:
        """Scores the model. Returns False if it gave way to a stop, and the job that resumes will then do it."""
        assert self.scorer
        start = time.monotonic()
        try:
            # No job resumes from the last step.
            row = self.scorer.score(step, may_abandon=step < self.job.last_step)
        except ScoringAbandoned:
            return False
        if row:
            for callback in self.callbacks:
                callback.on_eval(row)
        # The next step's speed is that of training alone.
        self.last_step_time += time.monotonic() - start
        return True

    def _needed_steps(self) -> frozenset[int]:
        return self.job.needed_steps | read_needed_steps(self.job.needs_folder)

    def _save_is_due(self, step: int) -> bool:
        interval = self.config.save_every
        if step == self.job.last_step or (self.parallel.rank == 0 and step in self._needed_steps()):
            return True
        if interval.unit == "seconds":
            return time.monotonic() - self.last_save_time >= interval.amount
        return step % self.config.steps_in(interval) == 0

    def _begin_save(self, step: int) -> None:
        for callback in self.callbacks:
            callback.on_save(step)
        reading = reading_after(self.job.record, self.objective.counts(step))
        self.checkpointer.begin(step, reading | {"spike_history": list(self.spike_guard.history)})
        self.last_save_time = time.monotonic()

    def _steps_to_keep(self) -> set[int]:
        """The checkpoints that must not be pruned. Rank 0 asks each time that it prunes."""
        assert self.divergence_guard
        return self.divergence_guard.steps_to_keep() | self._needed_steps()

    def _save_diverged(self, step: int, rise: Rise | None) -> Diverged:
        """Records the rise, which only rank 0 knows, and saves. Returns the error that ends the job."""
        self.checkpointer.finish()
        message = self.divergence_guard.record(step, rise).message if self.divergence_guard and rise else ""
        self._begin_save(step)
        self.checkpointer.finish()
        return Diverged(message)

    def _stopped(self, step: int) -> Stopped:
        return Stopped(f"Stopped '{self.job.name}' with step {step} saved. Run again to go on.")
