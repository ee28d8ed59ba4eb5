"""What a run will cost on the cluster. These are sums over the model's shapes, and not measurements."""

import math
from itertools import batched
from typing import TypedDict

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.config.experts import router_losses
from megatron_ext.config.micro_batch import sequences_per_rank
from megatron_ext.config.pipeline import chunks_of_rank, layer_counts, peak_in_flight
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


def stage_state_memory(model: Architecture, settings: StageConfig, ranks: int, pp_rank: int) -> float:
    """Bytes of weights, gradients and optimizer state on a GPU of one pipeline rank."""
    parallel = settings.parallel
    layers = [layer for chunk in chunks_of_rank(parallel, model.num_layers, pp_rank) for layer in chunk]
    params = sum(math.prod(shape) for layer in layers for shape in model.layer_shapes(layer).values())
    # The last rank has the head, or under pipeline parallelism a copy of a tied embedding.
    is_first = pp_rank == 0
    has_own_head = pp_rank == parallel.pipeline - 1 and not (is_first and model.tied_embeddings)
    params += (is_first + has_own_head) * model.vocab_size * model.hidden_size
    experts = model.experts
    in_experts = len(layers) * experts.num_experts * 3 * experts.ffn_hidden_size * model.hidden_size if experts else 0
    on_gpu = (params - in_experts) / parallel.tensor + in_experts / parallel.expert
    value_bytes = bytes_per_value(settings.precision)
    # In fp32 the weights are the main parameters. The distributed optimizer shards its state over the stage's ranks.
    optimizer_bytes = OPTIMIZER_BYTES - FP32_BYTES if value_bytes == FP32_BYTES else OPTIMIZER_BYTES
    return on_gpu * (value_bytes + FP32_BYTES) + params * optimizer_bytes / (ranks / parallel.pipeline)


def state_memory(model: Architecture, settings: StageConfig, ranks: int) -> float:
    """Bytes of weights, gradients and optimizer state on the GPU that has the most."""
    return max(stage_state_memory(model, settings, ranks, pp_rank) for pp_rank in range(settings.parallel.pipeline))


def residual_size(model: Architecture, settings: StageConfig) -> float:
    """The values of a token's hidden state that one tensor-parallel rank holds between layers."""
    return model.hidden_size / (settings.parallel.tensor if settings.parallel.sequence else 1)


def layer_activations(model: Architecture, settings: StageConfig, layer: int) -> dict[str, float]:
    """The values that a layer keeps for each token on one rank, by the module of `recompute` that would drop them."""
    tensor = settings.parallel.tensor
    residual = residual_size(model, settings)
    values = {"inputs": 2 * residual, "layernorm": 2 * residual}
    if layer in model.attention_layers:
        query_size = model.num_heads * model.head_dim
        values["inputs"] += (2 * query_size + 2 * model.num_kv_heads * model.head_dim) / tensor
        values["core_attn"] = 3 * query_size / tensor
    else:
        sizes = DeltaNetSizes.of(model)
        values["inputs"] += (2 * sizes.channels + sizes.value_heads * (3 * sizes.value_dim + 64)) / tensor
    if experts := model.experts:
        values["moe"] = experts.top_k * (model.hidden_size + 3 * experts.ffn_hidden_size) / tensor
    else:
        values["mlp"] = 3 * model.ffn_hidden_size / tensor
    return values


def chunk_activations(model: Architecture, settings: StageConfig, chunk: range) -> tuple[float, float]:
    """For each token, the values that a chunk keeps until its backward pass, and the most that it then recomputes."""
    by_layer = [layer_activations(model, settings, layer) for layer in chunk]
    totals = [sum(values.values()) for values in by_layer]
    if settings.recompute is not True:
        dropped = [[values.get(module, 0) for module in settings.recomputed_modules] for values in by_layer]
        return sum(totals) - sum(map(sum, dropped)), max((size for sizes in dropped for size in sizes), default=0)
    megatron = settings.megatron
    count = megatron.recompute_num_layers or 1
    is_block = megatron.recompute_method == "block"
    segments = totals[:count] if is_block else list(map(sum, batched(totals, count)))
    saved_input = residual_size(model, settings)
    if megatron.distribute_saved_activations:
        saved_input /= settings.parallel.tensor
    return len(segments) * saved_input + (sum(totals[count:]) if is_block else 0), max(segments, default=0)


def micro_batches_per_rank(settings: StageConfig, ranks: int) -> int:
    return max(sequences_per_rank(settings, ranks) // settings.micro_batch_size, 1)


def stage_activation_memory(model: Architecture, settings: StageConfig, ranks: int, pp_rank: int) -> float:
    """Bytes of activations and of the loss's buffers on a GPU of one pipeline rank."""
    parallel = settings.parallel
    value_bytes = bytes_per_value(settings.precision)
    chunks = chunks_of_rank(parallel, model.num_layers, pp_rank)
    kept, recomputed = zip(*(chunk_activations(model, settings, chunk) for chunk in chunks), strict=True)
    per_token = peak_in_flight(settings, pp_rank, micro_batches_per_rank(settings, ranks), kept) + max(recomputed)
    tokens = settings.micro_batch_size * settings.seq_len / parallel.context
    memory = value_bytes * tokens * per_token
    if pp_rank == parallel.pipeline - 1:
        memory += BYTES_PER_LOGIT * min(LOGITS_PER_CHUNK, tokens * model.vocab_size / parallel.tensor)
    if pp_rank in (0, parallel.pipeline - 1):
        # The gradient of the embedding or the head, before it is added to the main one.
        memory += (FP32_BYTES + value_bytes) * model.vocab_size * model.hidden_size / parallel.tensor
    return memory


def memory_per_gpu(model: Architecture, settings: StageConfig, ranks: int) -> float:
    """Bytes on the GPU that needs the most."""
    return max(
        stage_state_memory(model, settings, ranks, pp_rank) + stage_activation_memory(model, settings, ranks, pp_rank)
        for pp_rank in range(settings.parallel.pipeline)
    )


def sampler_memory(model: Architecture, settings: StageConfig, batch_size: int) -> float:
    """Bytes of an RLVR probe's whole copy of the model on each GPU, with a full key-value cache for a batch."""
    cached_per_token = 2 * len(model.attention_layers) * model.num_kv_heads * model.head_dim
    return bytes_per_value(settings.precision) * (model.parameters + batch_size * settings.seq_len * cached_per_token)


def recomputed_share(model: Architecture, settings: StageConfig) -> float:
    """The share of the forward pass's FLOPs that the backward pass repeats."""
    if settings.recompute is True:
        if settings.megatron.recompute_method != "block":
            return 1
        count = settings.megatron.recompute_num_layers or 1
        return (
            sum(min(layers, count) for layers in layer_counts(settings.parallel, model.num_layers)) / model.num_layers
        )
    flops = model.flops_per_token(settings.seq_len)
    # A lone token attends to next to nothing, so its FLOPs are those of the weights.
    in_attention = flops - model.flops_per_token(1)
    experts = model.experts
    mlp_shapes = [shape for name, shape in model.layer_shapes(0).items() if name.startswith("mlp.")]
    in_mlps = (
        6 * model.num_layers * sum(map(math.prod, mlp_shapes)) * (experts.top_k / experts.num_experts if experts else 1)
    )
    by_module = {"core_attn": in_attention, "mlp": in_mlps, "moe": in_mlps, "layernorm": 0}
    return sum(by_module[module] for module in settings.recomputed_modules) / flops


def training_cost(
    model: Architecture, settings: StageConfig, slurm: Slurm, checkpoints_needed: int | None
) -> TrainingCost:
    """`checkpoints_needed` counts those that other runs start from. It is None if only the export is kept."""
    flops = settings.steps * settings.batch_tokens * model.flops_per_token(settings.seq_len)
    ranks = max(slurm.ranks, settings.parallel.ranks)
    extra_passes = recomputed_share(model, settings)
    if (losses := router_losses(model, settings.router)) and losses.counts_ahead(
        micro_batches_per_rank(settings, ranks)
    ):
        extra_passes += 1
    # A forward pass costs a third of a forward and a backward pass.
    executed_flops = flops * (1 + extra_passes / 3)
    gpu_hours = executed_flops / (slurm.tflops * 1e12) / 3600
    checkpoints = 0
    if checkpoints_needed is not None:
        # At the peak, the checkpoint being written stands beside those that are kept.
        checkpoints = min(settings.keep_checkpoints + 1 + checkpoints_needed, settings.steps)
    value_bytes = bytes_per_value(settings.precision)
    return TrainingCost(
        flops=flops,
        gpus=slurm.nodes * slurm.gpus_per_node,
        gpu_hours=gpu_hours if slurm.gpus_per_node else None,
        memory_per_gpu=memory_per_gpu(model, settings, ranks),
        disk=model.parameters * (checkpoints * (OPTIMIZER_BYTES + value_bytes) + value_bytes),
    )


def soup_disk(model: Architecture, has_optimizer_state: bool, precision: str) -> int:
    """Bytes of a soup's checkpoint and export."""
    checkpoint_bytes = OPTIMIZER_BYTES if has_optimizer_state else FP32_BYTES
    return model.parameters * (checkpoint_bytes + bytes_per_value(precision))
