"""A trial of a stage: a few steps of the real model on random tokens, a save and a resume, with speed and memory."""

import math
import resource
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.stage_folder import StepMetrics, checkpoint_path
from megatron_ext.config.experts import router_losses
from megatron_ext.job_specs import OutOfMemory, TrialJob, TrialResult
from megatron_ext.model.attention import use_attention
from megatron_ext.model.parallel import ParallelState, current_device, model_parallel
from megatron_ext.model.scoring import score_sequences
from megatron_ext.model.tp_overlap import user_buffers
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.throughput import current_gpu_name, throughput
from megatron_ext.training.attention_choice import attention_for
from megatron_ext.training.checkpointer import Checkpointer
from megatron_ext.training.live_scoring import model_for_scoring
from megatron_ext.training.micro_batch import device_memory, stepping_down, with_micro_batch
from megatron_ext.training.state_check import reload_fault, state_digests
from megatron_ext.training.step import train_step
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import Reporter

PHASES = ("load", "steps", "save", "resume")
WARMUP_STEPS = 2
"""They compile the kernels and fill the allocator's cache: one on packed documents, and one on whole sequences."""
TIMED_STEPS = 3
SAVED_STEP = WARMUP_STEPS + TIMED_STEPS
LEARNING_RATE = 1e-5
RESUME_TOLERANCES = {"cpu": 1e-6, "cuda": 1e-2}
"""The relative difference allowed between two runs of one step. A GPU's backward pass sums in no fixed order."""


def peak_memory() -> int:
    """Returns the most bytes that this rank has held: on a GPU, torch's tensors and what CUDA and NCCL keep."""
    if not torch.cuda.is_available():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()


class Trial:
    """One rank's part of a `TrialJob`. All ranks call each method together."""

    def __init__(self, job: TrialJob, parallel: ParallelState) -> None:
        self.training = job.training
        self.settings = job.training.loader_config.settings
        self.num_micro_batches = job.num_micro_batches
        if options := job.training.micro_batch_options:
            in_stage = options.sequences_per_rank // self.settings.micro_batch_size
            self.num_micro_batches = min(job.num_micro_batches, in_stage)
        self.parallel = parallel
        architecture = job.training.architecture
        losses = router_losses(architecture, self.settings.router)
        self.trainer = Trainer(architecture, self.settings, self.settings.optimizer, parallel, losses)

    def load(self) -> float:
        """Loads the checkpoint that the stage starts from, and returns the seconds that this took."""
        start = time.monotonic()
        self.trainer.load(open_reader(self.training.parent), self.training.keep_optimizer_state)
        return time.monotonic() - start

    def micro_batches(self, step: int) -> list[PackedBatch]:
        """Returns random tokens. After the first step one document fills each sequence, which is the slowest case."""
        settings = self.settings
        rng = np.random.default_rng([step, self.parallel.dp_rank])

        def sequence() -> PackedBatch:
            tokens = rng.integers(self.training.architecture.vocab_size, size=settings.seq_len)
            # Each document is half as long as the next, so that they take the kernels for all lengths.
            boundaries = [settings.seq_len >> shift for shift in range(6, 0, -1) if settings.seq_len >> shift]
            is_packed = step == 1 and settings.mask_documents
            return make_batch(np.split(tokens, boundaries) if is_packed else [tokens], settings.seq_len)

        sequences = range(settings.micro_batch_size)
        return [PackedBatch.join([sequence() for _ in sequences]) for _ in range(self.num_micro_batches)]

    def step(self, step: int) -> tuple[StepMetrics, float]:
        """Takes one optimizer step, and returns its metrics and its seconds."""
        micro_batches = self.micro_batches(step)
        start = time.monotonic()
        metrics = train_step(
            self.trainer, micro_batches, ["random"], self.settings.z_loss, LEARNING_RATE, SkipThresholds()
        )
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            raise MidtrainError(f"at step {step} the loss is {metrics['loss']}, and the norm {metrics['grad_norm']}.")
        return metrics, time.monotonic() - start

    def speed(self) -> tuple[float, float | None]:
        """Takes the steps up to the save. Returns the tokens per second of one rank, and the MFU if it is known."""
        timed = [self.step(step) for step in range(1, SAVED_STEP + 1)][WARMUP_STEPS:]
        seconds = statistics.median(seconds for _, seconds in timed)
        world_size = self.parallel.world_size
        sequences = self.num_micro_batches * self.settings.micro_batch_size * self.parallel.dp_size
        flops_per_rank = timed[0][0]["flops"] / world_size
        mfu = throughput(self.settings, flops_per_rank, seconds, current_gpu_name()).get("mfu")
        return sequences * self.settings.seq_len / seconds / world_size, mfu

    def score(self) -> None:
        """Scores a micro-batch on the live model, as `eval_every` does. `resume` would show any harm."""
        # Every rank must be given the same sequences.
        micro_batch = self.parallel.all_gather_object(self.micro_batches(1)[0])[0]
        with model_for_scoring(self.trainer, self.settings, self.settings.for_scoring()) as model:
            (scores,) = score_sequences(model, [micro_batch])
        if not np.isfinite(scores).all():
            raise MidtrainError("scoring between two steps gives a loss that is not finite.")

    def save(self) -> tuple[StepMetrics, float]:
        """Saves while the next step runs, as training does. Returns that step's metrics, and the seconds of both."""
        start = time.monotonic()
        checkpointer = Checkpointer(self.training, self.trainer)
        checkpointer.begin(SAVED_STEP, {})
        metrics, _ = self.step(SAVED_STEP + 1)
        checkpointer.finish()
        return metrics, time.monotonic() - start

    def resume(self, saved_digests: dict[str, str], unbroken: StepMetrics) -> None:
        """Loads the save, and refuses it unless the state has the same bits and the next step the same result."""
        if fault := reload_fault(self.trainer, checkpoint_path(self.training.folder, SAVED_STEP), saved_digests):
            raise MidtrainError(fault)
        resumed, _ = self.step(SAVED_STEP + 1)
        for key in ("loss", "grad_norm"):
            if not math.isclose(resumed[key], unbroken[key], rel_tol=RESUME_TOLERANCES[current_device().type]):
                raise MidtrainError(f"the next step's {key} is {resumed[key]}, and was {unbroken[key]} unbroken.")


def measure(job: TrialJob, parallel: ParallelState, reporter: Reporter) -> TrialResult:
    def begin(phase: str) -> None:
        reporter.progress(PHASES.index(phase), len(PHASES), phase)

    begin("load")
    attention = attention_for(job.training, parallel, reporter, step=None)
    trial = Trial(job, parallel)
    use_attention(trial.trainer.model, attention)
    load_seconds = trial.load()
    begin("steps")
    tokens_per_second, mfu = trial.speed()
    if trial.settings.eval_every:
        trial.score()
    begin("save")
    saved_digests = state_digests(trial.trainer)
    unbroken, save_seconds = trial.save()
    begin("resume")
    trial.resume(saved_digests, unbroken)
    return TrialResult(
        device=current_gpu_name() or "CPU",
        micro_batch=trial.settings.micro_batch_size,
        tokens_per_second_per_rank=tokens_per_second,
        mfu=mfu,
        peak_memory=max(parallel.all_gather_object(peak_memory())),
        device_memory=device_memory(),
        load_seconds=load_seconds,
        save_seconds=save_seconds,
    )


def run_trial(job: TrialJob, reporter: Reporter) -> TrialResult:
    """Runs a `TrialJob` on this rank."""
    settings = job.training.loader_config.settings
    with model_parallel(settings) as parallel:
        training = with_micro_batch(job.training, parallel)
        tokens = training.loader_config.settings.micro_batch_size * settings.seq_len
        try:
            with stepping_down(training), user_buffers(training.architecture, settings, tokens):
                return measure(replace(job, training=training), parallel, reporter)
        except torch.OutOfMemoryError as error:
            # torch's first two sentences say that, and how much was asked for. Advice on its allocator follows.
            raise OutOfMemory(". ".join(str(error).split(". ")[:2]).rstrip(".") + ".") from None
