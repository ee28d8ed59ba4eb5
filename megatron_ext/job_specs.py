"""The jobs that a command sends to the ranks, and their results. Importing them loads neither torch nor Megatron."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NotRequired, TypedDict

from data_prep.loader.batch import PackedBatch
from data_prep.loader.data_loader import DataLoaderConfig
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.record import CheckpointRecord
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.micro_batch import MicroBatchOptions
from megatron_ext.curves.losses import LossSuite
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import WorkerDied
from recipes.schema.rope import Rope
from recipes.schema.training import RuntimeConfig
from recipes.schema.units import Span


@dataclass(frozen=True)
class LiveEvals:
    """What a `TrainJob` scores along the way, and how often."""

    suite: LossSuite
    interval: Span
    runtime: RuntimeConfig
    """That of a `ScoreJob` on the stage's checkpoints. Its precision applies, in the stage's own layout."""


@dataclass(frozen=True)
class ObjectiveSpec:
    """What a `TrainJob` trains for, if not the next token of a mix. A subclass holds that objective's settings."""

    objective_class: ClassVar[str]
    """The `Objective` that the ranks make, as `module:Class`."""


@dataclass(frozen=True)
class DpoSpec(ObjectiveSpec):
    """The settings of a DPO probe."""

    objective_class: ClassVar[str] = "megatron_ext.training.dpo:Dpo"
    beta: float
    figures: Path
    """The file that gets the held-out accuracy and margin."""


@dataclass(frozen=True)
class TrainJob:
    """Trains one stage to its last step, resuming from its newest checkpoint if it has one.

    The result is None, or a `Diverged` for the sender to raise.
    """

    function: ClassVar[str] = "megatron_ext.training.loop:train"
    name: str
    folder: Path
    """The stage's folder, where its checkpoints and metrics go."""
    parent: Checkpoint
    """What the stage starts from."""
    architecture: Architecture
    """The parent's, after any change of RoPE."""
    keep_optimizer_state: bool
    """Whether to load the parent's Adam moments and step count."""
    loader_config: DataLoaderConfig
    """The stage's data, and its training settings."""
    needed_steps: frozenset[int]
    """Steps whose checkpoints later stages need. They are saved, and never pruned."""
    tokenizer: Path | None
    """A folder that is copied into each checkpoint."""
    record: CheckpointRecord
    """The lineage that each checkpoint's record starts from."""
    needs_folder: Path | None = None
    """Where later commands mark more such steps while the job runs."""
    stop_step: int | None = None
    """The step after which it saves and returns, if only a branch needs the stage."""
    evals: LiveEvals | None = None
    settings_digest: str = ""
    """Goes into the record of a divergence, so that a later command can tell whether the user has changed anything."""
    micro_batch_options: MicroBatchOptions | None = None
    """What the ranks choose from under `micro_batch: auto`."""
    objective: ObjectiveSpec | None = None

    @property
    def last_step(self) -> int:
        return self.stop_step or self.loader_config.settings.steps


@dataclass(frozen=True)
class SoupSpec:
    """A soup that is averaged as it is loaded, and written nowhere. The sender verifies the ingredients' checksums."""

    checkpoints: list[Checkpoint]
    shares: list[float]


@dataclass(frozen=True)
class ScoreJob:
    """Scores packed sequences. The result has a [3, tokens] array for each: cross-entropy, z-loss and `is_greedy`."""

    function: ClassVar[str] = "megatron_ext.jobs.scoring:score"
    checkpoint: Checkpoint | SoupSpec
    runtime: RuntimeConfig
    sequences: list[PackedBatch]


@dataclass(frozen=True)
class SearchJob:
    """Searches for the LongRoPE factors with the lowest loss on these sequences. The result is a `SearchResult`."""

    function: ClassVar[str] = "megatron_ext.jobs.rope_search:search"
    parent: Checkpoint
    rope: Rope
    runtime: RuntimeConfig
    sequences: list[PackedBatch]
    loss_cache: Path
    """A file that keeps each candidate's loss, so that a stopped search goes on where it was."""


class SearchResult(TypedDict):
    """The best factors, one for each RoPE frequency, with their loss and that of YaRN's, where the search starts."""

    long_factor: list[float]
    loss: float
    yarn_loss: float


@dataclass(frozen=True)
class CosineJob:
    """Compares the gradients of the mean loss on two sets of sequences. The result is a `CosineResult`."""

    function: ClassVar[str] = "megatron_ext.jobs.gradient_cosine:cosine"
    checkpoint: Checkpoint
    runtime: RuntimeConfig
    target: list[PackedBatch]
    anchor: list[PackedBatch]


class CosineResult(TypedDict):
    """The cosine between two gradients, and the norm of each."""

    cosine: float
    target_norm: float
    anchor_norm: float


@dataclass(frozen=True)
class GradientProductsJob:
    """Computes the gradient of each batch's mean loss. The result is their inner products, [batches, batches].

    Each rank keeps only a `count_sketch` of its part of each gradient, so the products are estimates.
    """

    function: ClassVar[str] = "megatron_ext.jobs.gradient_products:gradient_products"
    checkpoint: Checkpoint
    architecture: Architecture
    """The checkpoint's, after any change of RoPE."""
    runtime: RuntimeConfig
    batches: list[list[PackedBatch]]
    sketch_size: int


@dataclass(frozen=True)
class KernelCheckJob:
    """Runs the kernel check for a model and its layout. The result is a sentence for the user."""

    function: ClassVar[str] = "megatron_ext.training.kernel_check:run_check"
    architecture: Architecture
    runtime: RuntimeConfig
    scratch: Path | None = None
    """A folder to save into, which is then deleted. Ranks on several machines need one that they share."""


@dataclass(frozen=True)
class CollectivesJob:
    """Checks the values that each collective gives on every process group of a layout.

    The result is the bus bandwidth of an all-reduce over all ranks in bytes per second, or None with one rank.
    """

    function: ClassVar[str] = "megatron_ext.jobs.collectives:check_collectives"
    runtime: RuntimeConfig


@dataclass(frozen=True)
class TrialJob:
    """Takes a few steps of a stage on random tokens, saves, and resumes. The result is a `TrialResult`.

    The `detail` of each report of progress names the phase that begins: `load`, `steps`, `save` or `resume`.
    """

    function: ClassVar[str] = "megatron_ext.jobs.trial:run_trial"
    training: TrainJob
    """The stage, with a scratch folder and no data."""
    num_micro_batches: int
    """How many micro-batches each data-parallel rank takes in a step, unless the stage itself has fewer."""


class TrialResult(TypedDict):
    """What a `TrialJob` measures. Memory is in bytes, on the rank that needs the most."""

    device: str
    micro_batch: NotRequired[int]
    tokens_per_second_per_rank: float
    mfu: float | None
    peak_memory: int
    device_memory: int | None
    """None on CPUs."""
    load_seconds: float
    save_seconds: float


class MicroBatchTooLarge(WorkerDied):
    """The size that `micro_batch: auto` chose did not fit. The ranks must end, and new ones will take a smaller one."""


class OutOfMemory(MidtrainError):
    """A `TrialJob` did not fit a GPU's memory."""
