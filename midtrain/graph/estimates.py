"""What a run will cost on the cluster. These are sums over the model's shapes, and not measurements."""

import math
from typing import TypedDict

from megatron_ext.config.architecture import EMBEDDING, HEAD, Architecture
from recipes.schema.slurm import Slurm
from recipes.schema.training import StageConfig

FP32_BYTES = 4
OPTIMIZER_BYTES = 3 * FP32_BYTES
"""For each parameter: the fp32 main parameter and Adam's two moments."""
BYTES_PER_LOGIT = 8
"""A logit in fp32, and in bf16 before and after."""
LOGITS_PER_CHUNK = 1 << 28
"""The most logits that the fused loss holds at once."""


class TrainingCost(TypedDict):
    """A training run's `estimate` in `plan --json`. Memory and disk are in bytes."""

    flops: float
    gpus: int
    gpu_hours: float | None
    memory_per_gpu: float
    disk: int


def bytes_per_value(precision: str) -> int:
    return FP32_BYTES if precision == "fp32" else 2


def state_memory(model: Architecture, settings: StageConfig, ranks: int) -> float:
    """Bytes of weights, gradients and optimizer state on a rank of the first pipeline stage."""
    parallel = settings.parallel
    shapes = model.shapes()
    embedding_params = [math.prod(shapes[name]) for name in (EMBEDDING, HEAD) if name in shapes]
    layer_params = (model.parameters - sum(embedding_params)) / parallel.pipeline
    own_embedding_params = sum(embedding_params) if parallel.pipeline == 1 else embedding_params[0]
    params = (layer_params + own_embedding_params) / parallel.tensor
    value_bytes = bytes_per_value(settings.precision)
    # In fp32 the weights are the main parameters. The distributed optimizer shards its state over the other ranks.
    optimizer_bytes = OPTIMIZER_BYTES - FP32_BYTES if value_bytes == FP32_BYTES else OPTIMIZER_BYTES
    optimizer_shards = ranks / (parallel.tensor * parallel.pipeline)
    return params * (value_bytes + FP32_BYTES + optimizer_bytes / optimizer_shards)


def activation_memory(model: Architecture, settings: StageConfig) -> float:
    """Bytes of activations and of the loss's buffers on a rank of the first pipeline stage, which holds the most."""
    parallel = settings.parallel
    value_bytes = bytes_per_value(settings.precision)
    query_size = model.num_heads * model.head_dim
    kv_size = model.num_kv_heads * model.head_dim
    residual = model.hidden_size / (parallel.tensor if parallel.sequence else 1)
    in_layer = 4 * residual + (5 * query_size + 2 * kv_size + 3 * model.ffn_hidden_size) / parallel.tensor
    per_token = model.num_layers * residual + in_layer if settings.recompute else model.num_layers * in_layer
    tokens = settings.micro_batch * settings.seq_len / parallel.context
    logits = min(LOGITS_PER_CHUNK, tokens * model.vocab_size / parallel.tensor)
    head_grad = (FP32_BYTES + value_bytes) * math.prod(model.shapes()[EMBEDDING]) / parallel.tensor
    return value_bytes * tokens * per_token + BYTES_PER_LOGIT * logits + head_grad


def training_cost(
    model: Architecture, settings: StageConfig, slurm: Slurm, checkpoints_needed: int | None
) -> TrainingCost:
    """`checkpoints_needed` counts those that other runs start from. It is None if only the export is kept."""
    flops = settings.steps * settings.batch_tokens * model.flops_per_token(settings.seq_len)
    # Recomputation adds a forward pass, which costs a third of a forward and a backward pass.
    executed_flops = flops * 4 / 3 if settings.recompute else flops
    gpu_hours = executed_flops / (slurm.tflops * 1e12) / 3600
    checkpoints = 0
    if checkpoints_needed is not None:
        # At the peak, the checkpoint being written stands beside those that are kept.
        checkpoints = min(settings.keep_checkpoints + 1 + checkpoints_needed, settings.steps)
    value_bytes = bytes_per_value(settings.precision)
    ranks = max(slurm.ranks, settings.parallel.ranks)
    return TrainingCost(
        flops=flops,
        gpus=slurm.nodes * slurm.gpus_per_node,
        gpu_hours=gpu_hours if slurm.gpus_per_node else None,
        memory_per_gpu=state_memory(model, settings, ranks) + activation_memory(model, settings),
        disk=model.parameters * (checkpoints * (OPTIMIZER_BYTES + value_bytes) + value_bytes),
    )


def soup_disk(model: Architecture, has_optimizer_state: bool, precision: str) -> int:
    """Bytes of a soup's checkpoint and export."""
    checkpoint_bytes = OPTIMIZER_BYTES if has_optimizer_state else FP32_BYTES
    return model.parameters * (checkpoint_bytes + bytes_per_value(precision))
