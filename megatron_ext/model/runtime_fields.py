"""The fields of Megatron's configs that follow from a recipe's pipeline stages, `recompute` and `megatron`."""

from typing import Any

from megatron_ext.config.pipeline import layer_counts
from recipes.schema.training import ParallelConfig, RuntimeConfig


def pipeline_fields(layout: ParallelConfig, num_layers: int) -> dict[str, Any]:
    if layout.pipeline == 1:
        return {}
    stages = [["decoder"] * count for count in layer_counts(layout, num_layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    fields: dict[str, Any] = {"pipeline_model_parallel_layout": stages}
    if layout.virtual > 1:
        # On two ranks, the next is also the previous one, and a batch would confuse activations with gradients.
        fields |= {"batch_p2p_comm": False, "overlap_p2p_comm": True}
        fields |= {"virtual_pipeline_model_parallel_size": layout.virtual}
    return fields


def recompute_fields(runtime: RuntimeConfig) -> dict[str, Any]:
    if runtime.recomputed_modules:
        return {"recompute_granularity": "selective", "recompute_modules": list(runtime.recomputed_modules)}
    if runtime.recompute:
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {}


def transformer_fields(runtime: RuntimeConfig, num_layers: int) -> dict[str, Any]:
    """Returns fields of `TransformerConfig`. What the recipe states under `megatron` replaces midtrain's defaults."""
    defaults = pipeline_fields(runtime.parallel, num_layers) | recompute_fields(runtime)
    return defaults | runtime.megatron.transformer_fields()


def ddp_fields(runtime: RuntimeConfig, has_peers: bool) -> dict[str, Any]:
    """Returns fields of `DistributedDataParallelConfig`. `has_peers` says whether other ranks hold the same weights."""
    overlap = has_peers and runtime.megatron.overlap_grad_reduce is not False
    defaults = {"overlap_grad_reduce": overlap, "overlap_param_gather": overlap}
    return defaults | runtime.megatron.ddp_fields() if has_peers else defaults
