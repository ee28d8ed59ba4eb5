"""What the command line asks of the ranks. Needs neither torch nor Megatron."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from data_prep.loader.batch import PackedBatch
from data_prep.loader.data_loader import DataLoaderConfig
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.config.architecture import Architecture
from midtrain_common.files import Json
from midtrain_common.processes import Reporter  # noqa: F401 (until its users import it from there)
from recipes.schema.rope import Rope
from recipes.schema.training import RuntimeConfig


@dataclass(frozen=True)
class TrainJob:
    function: ClassVar[str] = "megatron_ext.training.loop:train"
    name: str
    folder: Path
    parent: Checkpoint
    architecture: Architecture
    keep_moments: bool
    feed: DataLoaderConfig
    needed_steps: frozenset[int]
    """Checkpoints to save, and never to prune."""
    tokenizer: Path | None
    record: Json


@dataclass(frozen=True)
class SoupSpec:
    """A soup that is not written anywhere. Its maker verifies the ingredients, once for all that it tries."""

    checkpoints: list[Checkpoint]
    shares: list[float]


@dataclass(frozen=True)
class ScoreJob:
    function: ClassVar[str] = "megatron_ext.jobs.scoring:score"
    checkpoint: Checkpoint | SoupSpec
    execution: RuntimeConfig
    rows: list[PackedBatch]


@dataclass(frozen=True)
class SearchJob:
    function: ClassVar[str] = "megatron_ext.jobs.rope_search:search"
    parent: Checkpoint
    rope: Rope
    execution: RuntimeConfig
    rows: list[PackedBatch]
    memory: Path
    """Where the candidates' losses are kept, so that a stopped search goes on."""


@dataclass(frozen=True)
class CosineJob:
    function: ClassVar[str] = "megatron_ext.jobs.gradient_cosine:cosine"
    checkpoint: Checkpoint
    execution: RuntimeConfig
    target: list[PackedBatch]
    anchor: list[PackedBatch]


@dataclass(frozen=True)
class KernelCheckJob:
    function: ClassVar[str] = "megatron_ext.training.kernel_check:run_check"
    architecture: Architecture
    execution: RuntimeConfig
