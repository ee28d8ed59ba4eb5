"""How much memory a run needs with each micro-batch size: by the estimate, and by its doctor job where one has run."""

from contextlib import suppress
from dataclasses import dataclass

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.micro_batch import MicroBatchOptions, allowed_sizes, sequences_per_rank
from megatron_ext.job_specs import TrialResult
from midtrain.graph.estimates import memory_per_gpu
from midtrain.workdir.layout import Layout
from midtrain_common.errors import Damaged
from midtrain_common.files import digest, read_json, write_json
from recipes.expand.runs import TrainRun
from recipes.schema.training import StageConfig

ESTIMATE_MARGIN = 1.25
"""The estimate leaves out what CUDA and NCCL hold, the kernels' scratch memory, and the allocator's gaps."""
MEASURED_MARGIN = 1.05
"""A measurement leaves out only the gaps."""


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of one set-up, for any micro-batch size and number of ranks."""

    model: Architecture
    settings: StageConfig
    trial: TrialResult | None = None
    """What a doctor job measured. The estimate then gives only the difference from that job's size and ranks."""
    trial_ranks: int = 0

    def _estimate(self, size: int, ranks: int) -> float:
        return memory_per_gpu(self.model, self.settings.with_micro_batch(size), ranks)

    def expected(self, size: int, ranks: int) -> float:
        """Bytes on the GPU that needs the most."""
        if not self.trial:
            return self._estimate(size, ranks)
        in_trial = self._estimate(self.trial.get("micro_batch", self.settings.micro_batch_size), self.trial_ranks)
        return self.trial["peak_memory"] + (self._estimate(size, ranks) - in_trial)

    def with_margin(self, size: int, ranks: int) -> float:
        """The bytes that a GPU must have for the size to count as fitting."""
        measured = self.trial["peak_memory"] if self.trial else 0
        estimated = self.expected(size, ranks) - measured
        return MEASURED_MARGIN * measured + max(estimated, ESTIMATE_MARGIN * estimated)


def memory_key(model: Architecture, settings: StageConfig) -> str:
    """A digest of what decides a set-up's memory. Unlike a doctor result's key, it is the same inside a container."""
    runtime = settings.runtime_config().model_dump(mode="json", exclude={"timeout", "peak_tflops"})
    return digest([model.parameters, runtime, settings.seq_len])


def store_budget(layout: Layout, budget: MemoryBudget) -> None:
    """Keeps a doctor job's measurement for the training jobs."""
    path = layout.measured_memory(memory_key(budget.model, budget.settings))
    write_json(path, {"trial": budget.trial, "ranks": budget.trial_ranks})


def stored_budget(layout: Layout, model: Architecture, settings: StageConfig) -> MemoryBudget:
    """The budget by the set-up's last doctor job, or by the estimate alone if there is none to read."""
    path = layout.measured_memory(memory_key(model, settings))
    if path.is_file():
        with suppress(Damaged):
            stored = read_json(path)
            return MemoryBudget(model, settings, stored["trial"], stored["ranks"])
    return MemoryBudget(model, settings)


def micro_batch_options(
    layout: Layout, run: TrainRun, budget: MemoryBudget, stage_ranks: int, job_ranks: int
) -> MicroBatchOptions | None:
    """What a job's ranks choose from, or None if the recipe states a size. A doctor job has fewer than its stage."""
    settings = run.settings
    if settings.micro_batch != "auto":
        return None
    # A stage's seeds and arms share what they have learnt. Another layout or number of ranks begins anew.
    key = digest([run.stage, memory_key(budget.model, settings), job_ranks])
    return MicroBatchOptions(
        memory_by_size={size: budget.with_margin(size, job_ranks) for size in allowed_sizes(settings, stage_ranks)},
        seq_len=settings.seq_len,
        sequences_per_rank=sequences_per_rank(settings, stage_ranks),
        marks=layout.out_of_memory / key,
    )
