"""The recipe's `attention` in the ranks: agreeing on the fastest sound kernel, and keeping it for a resume."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from data_prep.loader.data_loader import DataLoader
from megatron_ext.config.architecture import Architecture
from megatron_ext.job_specs import TrainJob
from megatron_ext.model.attention import AttentionChoice, attention_kind
from megatron_ext.model.backends.candidates import CANDIDATES, pool_of
from megatron_ext.model.gpt import uses_te
from megatron_ext.model.parallel import ParallelState
from megatron_ext.training.attention_trial import AttentionTrial, Outcome
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.files import read_json, write_json
from midtrain_common.processes import Reporter
from recipes.schema.training import RuntimeConfig

CHOICE_FILE = "attention.json"
TIMED_MICRO_BATCHES = 4


def has_choice(runtime: RuntimeConfig) -> bool:
    """Whether the candidates apply: on a GPU, on the torch back end, and in bf16, as attention is under FP8 too."""
    return torch.cuda.is_available() and runtime.precision != "fp32" and not uses_te(runtime)


def windows_by_kind(architecture: Architecture) -> dict[str, int | None]:
    return {attention_kind(window): window for window in map(architecture.window_of, architecture.attention_layers)}


def shared_outcome(trial: AttentionTrial, name: str, parallel: ParallelState) -> Outcome:
    """Tries a candidate on every rank. Returns any rank's problem, or else the slowest rank's outcome."""
    outcomes = parallel.all_gather_object(trial.outcome(CANDIDATES[name]))
    return max(outcomes, key=lambda outcome: (outcome.problem is not None, outcome.seconds or 0))


def describe(outcomes: Mapping[str, Outcome]) -> str:
    return "; ".join(
        f"{name} {outcome.problem or f'takes {1000 * (outcome.seconds or 0):.3g} ms'}"
        for name, outcome in outcomes.items()
    )


def choose_kernels(
    architecture: Architecture,
    runtime: RuntimeConfig,
    parallel: ParallelState,
    batches: Sequence[np.ndarray],
    earlier: AttentionChoice,
    echo: Callable[[str], None],
) -> AttentionChoice:
    """Returns the kernel for each kind of layer: the `earlier` one if it is still allowed and sound, or the fastest.

    `batches` are the `cu_seqlens` of some micro-batches. All ranks must call it, and they get the same answer.
    """
    pool = pool_of(runtime.attention)
    choice = {}
    for kind, window in windows_by_kind(architecture).items():
        trial = AttentionTrial(architecture, runtime.parallel, window, batches)
        if earlier.get(kind) in pool and not shared_outcome(trial, earlier[kind], parallel).problem:
            choice[kind] = earlier[kind]
            echo(f"{kind} runs on {choice[kind]}, as before.")
            continue
        outcomes = {name: shared_outcome(trial, name, parallel) for name in pool}
        seconds = {name: outcome.seconds for name, outcome in outcomes.items() if outcome.seconds is not None}
        if not seconds:
            raise MidtrainError(f"attention: no kernel can run {kind}: {describe(outcomes)}. Set attention to auto.")
        choice[kind] = min(seconds, key=seconds.__getitem__)
        echo(f"{kind} runs on {choice[kind]}: {describe(outcomes)}.")
    return choice


def stored_choice(folder: Path) -> AttentionChoice:
    if (folder / CHOICE_FILE).is_file():
        with suppress(Damaged):
            return read_json(folder / CHOICE_FILE)["kernels"]
    return {}


def upcoming_batches(job: TrainJob, parallel: ParallelState, step: int | None) -> list[np.ndarray]:
    """Returns the `cu_seqlens` of a step's first micro-batches. Without a step or a mix, they are whole sequences."""
    settings = job.loader_config.settings
    if step is None or job.objective:
        return [np.arange(settings.micro_batch_size + 1) * settings.seq_len]
    micro_batches = DataLoader(job.loader_config).micro_batches(step, parallel.dp_rank, parallel.dp_size)
    return [batch.cu_seqlens for batch in micro_batches[:TIMED_MICRO_BATCHES]]


def attention_for(job: TrainJob, parallel: ParallelState, reporter: Reporter, step: int | None) -> AttentionChoice:
    """Returns the kernels of a job that begins with `step`, or with None of a trial. All ranks must call it."""
    settings = job.loader_config.settings

    def echo(message: str) -> None:
        reporter.echo(f"{job.name}: {message}")

    if not has_choice(settings):
        if settings.attention != ("auto",):
            echo("`attention` has no effect on CPUs or in fp32.")
        return {}
    # The model has this kernel anyway, and the kernel check covers it.
    if pool_of(settings.attention) == ["torch"]:
        echo("attention runs on torch.")
        return {}
    # All ranks go by rank 0's file, since a shared file system may show each node another.
    earlier = parallel.all_gather_object(stored_choice(job.folder) if step and step > 1 else {})[0]
    choice = choose_kernels(job.architecture, settings, parallel, upcoming_batches(job, parallel, step), earlier, echo)
    if parallel.rank == 0 and step:
        job.folder.mkdir(parents=True, exist_ok=True)
        write_json(job.folder / CHOICE_FILE, {"kernels": choice})
    if torch.cuda.is_available():
        # The trials' memory is no part of the run's.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return choice
