"""What `micro_batch: auto` chooses from, and its rules for GPUs and for CPUs."""

from dataclasses import dataclass
from pathlib import Path

from recipes.schema.examples import ExampleTraining
from recipes.schema.training import ParallelConfig, StageConfig

MAX_BUBBLE = 0.05
"""Larger micro-batches are fewer. They may not leave a pipeline idle for more than this share of its working time."""
CPU_TOKENS = 1024
"""The most tokens in a micro-batch on CPUs. It is fixed, so that a run rounds alike on any machine's memory."""


def sequences_per_rank(settings: StageConfig, ranks: int) -> int:
    """Returns a data-parallel rank's share of a batch."""
    dp_size = max(ranks // settings.parallel.ranks_per_sequence, 1)
    return max(settings.batch_sequences // dp_size, 1)


def pipeline_bubble(layout: ParallelConfig, num_micro_batches: int) -> float:
    """Returns how long a rank is idle in a step of Megatron's 1F1B schedules, as a share of the time that it works."""
    return (layout.pipeline - 1) / (layout.virtual * num_micro_batches)


def allowed_sizes(settings: StageConfig, ranks: int) -> list[int]:
    """Returns the sizes that `auto` may take on that many ranks, memory aside. They ascend from 1."""
    # Examples fill a number of sequences that changes with each step, and whole micro-batches are made up by padding.
    if isinstance(settings, ExampleTraining):
        return [1]
    share = sequences_per_rank(settings, ranks)
    counts = {size: share // size for size in range(2, share + 1) if share % size == 0}
    return [1] + [
        size
        for size, count in counts.items()
        if settings.can_schedule(count) and pipeline_bubble(settings.parallel, count) <= MAX_BUBBLE
    ]


@dataclass(frozen=True)
class MicroBatchOptions:
    """The micro-batch sizes that a job may take. The driver lists them, and the ranks choose by their devices."""

    memory_by_size: dict[int, float]
    """The bytes that a GPU must have for each size, a margin included."""
    seq_len: int
    sequences_per_rank: int
    """In the stage itself. Every size divides it."""
    marks: Path
    """With `-SIZE` after it, the path of an empty file which says that this size has run out of memory."""

    def mark(self, size: int) -> Path:
        return self.marks.with_name(f"{self.marks.name}-{size}")

    def choose(self, gpu_memory: float | None) -> int:
        """Returns the largest size for a GPU of that many bytes, or for CPUs with None. If none fits, it returns 1."""
        # Halving, since each try costs a restart.
        limits = [int(path.name.rpartition("-")[2]) // 2 for path in self.marks.parent.glob(f"{self.marks.name}-*")]
        if gpu_memory is None:
            sizes = [size for size in self.memory_by_size if size * self.seq_len <= CPU_TOKENS]
        else:
            sizes = [size for size, memory in self.memory_by_size.items() if memory <= gpu_memory]
        return max((size for size in sizes if all(size <= limit for limit in limits)), default=1)
