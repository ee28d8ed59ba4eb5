"""Which layers each pipeline stage holds, and how many of them wait for their backward pass at once.

There are `pipeline * virtual` stages, in the model's order. Stage `n` is chunk `n // pipeline` of rank `n % pipeline`.
"""

from collections.abc import Sequence
from itertools import accumulate, batched, pairwise

from midtrain_common.errors import MidtrainError
from recipes.schema.training import ParallelConfig, RuntimeConfig


def layer_counts(layout: ParallelConfig, num_layers: int) -> list[int]:
    """Returns the number of layers of each stage: the recipe's `layers`, or as even a split as there is."""
    if layout.layers:
        if sum(layout.layers) != num_layers:
            raise MidtrainError(f"parallel.layers adds up to {sum(layout.layers)}, and the model has {num_layers}.")
        return list(layout.layers)
    if num_layers < layout.stages:
        key = "pipeline x virtual" if layout.virtual > 1 else "pipeline"
        raise MidtrainError(f"parallel.{key} ({layout.stages}) is more than the model's layers ({num_layers}).")
    least, spare = divmod(num_layers, layout.stages)
    # The last rank also runs the head. The first has the embedding, and earlier ranks keep more micro-batches.
    last_rank = layout.pipeline - 1
    ranks_by_room = [*range(last_rank - 1, -1, -1), last_rank]
    stages_by_room = [chunk * layout.pipeline + rank for chunk in range(layout.virtual) for rank in ranks_by_room]
    return [least + (stage in stages_by_room[:spare]) for stage in range(layout.stages)]


def chunks_of_rank(layout: ParallelConfig, num_layers: int, pp_rank: int) -> list[range]:
    """Returns the layers, counted from 0 in the whole model, of each chunk of a pipeline rank."""
    bounds = accumulate(layer_counts(layout, num_layers), initial=0)
    return [range(start, end) for start, end in pairwise(bounds)][pp_rank :: layout.pipeline]


def peak_in_flight(runtime: RuntimeConfig, pp_rank: int, num_micro_batches: int, chunk_sizes: Sequence[float]) -> float:
    """Returns the most that a rank holds between forward and backward passes, under Megatron's 1F1B schedules.

    One micro-batch leaves `chunk_sizes[chunk]` behind in each of the rank's chunks.
    """
    layout = runtime.parallel
    later_ranks = layout.pipeline - pp_rank - 1
    if layout.virtual == 1:
        return min(later_ranks + 1, num_micro_batches) * chunk_sizes[0]
    groups = batched(range(num_micro_batches), runtime.micro_batch_group)
    order = [chunk for group in groups for chunk in range(layout.virtual) for _ in group]
    forward = list(accumulate((chunk_sizes[chunk] for chunk in order), initial=0))
    backward = list(accumulate((chunk_sizes[-1 - chunk] for chunk in order), initial=0))
    lead = min(2 * later_ranks + (layout.virtual - 1) * runtime.micro_batch_group + 1, len(order))
    return max(forward[done] - backward[done - lead] for done in range(lead, len(order) + 1))
