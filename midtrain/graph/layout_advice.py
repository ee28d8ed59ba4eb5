"""The parallel layout that `plan` suggests: the cheapest that fits a stage's GPUs, by the memory estimate."""

from collections.abc import Iterator
from itertools import product

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.experts import check_expert_runtime
from megatron_ext.config.micro_batch import MAX_BUBBLE, pipeline_bubble, sequences_per_rank
from midtrain.graph.estimates import recomputed_share
from midtrain.graph.memory_budget import MemoryBudget
from midtrain_common.errors import MidtrainError
from recipes.schema.megatron import MegatronSettings
from recipes.schema.slurm import Slurm
from recipes.schema.training import ParallelConfig, StageConfig


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def possible_layouts(model: Architecture, settings: StageConfig, slurm: Slurm) -> Iterator[ParallelConfig]:
    """The layouts that divide the model, the ranks and the batch, with each tensor-parallel group inside a node."""
    sizes = divisors(slurm.ranks)
    expert_sizes = sizes if model.experts else [1]
    for tensor, pipeline, context in product(divisors(slurm.ranks_per_node), sizes, sizes):
        dp_size, rest = divmod(slurm.ranks, tensor * pipeline * context)
        if rest or settings.batch_sequences % dp_size:
            continue
        for expert in expert_sizes:
            layout = ParallelConfig(tensor=tensor, pipeline=pipeline, context=context, expert=expert)
            try:
                model.check_layout(layout, settings.seq_len)
                check_expert_runtime(model, settings.model_copy(update={"parallel": layout}))
            except MidtrainError:
                continue
            if slurm.ranks % layout.ranks == 0:
                yield layout


def cost_order(model: Architecture, settings: StageConfig, slurm: Slurm) -> tuple[float, ...]:
    """A key that sorts cheaper layouts first. The time of communication is not known, so it only breaks ties."""
    layout = settings.parallel
    bubble = pipeline_bubble(layout, sequences_per_rank(settings, slurm.ranks))
    # A forward pass costs a third of a forward and a backward pass.
    time = (1 + recomputed_share(model, settings) / 3) * (1 + max(bubble - MAX_BUBBLE, 0))
    layers_cross_nodes = max(layout.tensor * layout.context, layout.expert) > slurm.ranks_per_node
    return time, layers_cross_nodes, layout.ranks, layout.ranks_per_sequence


def cheapest_layout(model: Architecture, settings: StageConfig, slurm: Slurm, gpu_memory: float) -> StageConfig | None:
    """The settings with the cheapest `parallel` and `recompute` in which one sequence at a time fits, if any does."""
    candidates = [
        settings.model_copy(update={"parallel": layout, "recompute": recompute, "megatron": MegatronSettings()})
        for layout in possible_layouts(model, settings, slurm)
        for recompute in (False, True)
    ]
    # Among equals, tensor parallelism comes first, since it divides the weights too and leaves no rank idle.
    candidates.sort(key=lambda each: (*cost_order(model, each, slurm), each.parallel.pipeline, each.parallel.context))
    fitting = (each for each in candidates if MemoryBudget(model, each).with_margin(1, slurm.ranks) <= gpu_memory)
    return next(fitting, None)
