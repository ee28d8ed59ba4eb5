"""What a stage will cost on the cluster. These are sums over its shapes, not measurements."""

import math

from megatron_ext.config.architecture import EMBEDDING, HEAD, Architecture
from midtrain_common.files import Json
from recipes.schema.slurm import Slurm
from recipes.schema.training import StageConfig

# One piece of logits in fp32, and in the model's precision before and after.
LOSS_BYTES = (1 << 28) * 8


def value_bytes(settings: StageConfig) -> int:
    return 4 if settings.precision == "fp32" else 2


def memory_per_rank(model: Architecture, settings: StageConfig, ranks: int) -> float:
    """Of the first pipeline stage, which holds the most activations. A GPU's own overhead is not counted."""
    parallel, size, shapes = settings.parallel, value_bytes(settings), model.shapes()
    tables = [math.prod(shapes[name]) for name in (EMBEDDING, HEAD) if name in shapes]
    layers = (model.parameters - sum(tables)) / parallel.pipeline
    held = (layers + (sum(tables) if parallel.pipeline == 1 else tables[0])) / parallel.tensor
    sharers = ranks / (parallel.tensor * parallel.pipeline)
    # Weights and fp32 gradients on every rank; masters and two moments shared out.
    state = held * (size + 4 + (12 if size == 2 else 8) / sharers)
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    between = model.hidden / (parallel.tensor if parallel.sequence else 1)
    in_layer = 4 * between + (5 * queries + 2 * keys + 3 * model.ffn) / parallel.tensor
    per_token = model.layers * between + in_layer if settings.recompute else model.layers * in_layer
    tokens = settings.micro_batch * settings.seq_len / parallel.context
    loss = min(LOSS_BYTES, 8 * tokens * model.vocab / parallel.tensor) + (4 + size) * tables[0] / parallel.tensor
    return state + size * tokens * per_token + loss


def estimate(model: Architecture, settings: StageConfig, slurm: Slurm, checkpoints_needed: int | None) -> Json:
    """`checkpoints_needed` is None for an arm that keeps only its export."""
    flops = settings.steps * settings.batch_tokens * model.flops_per_token(settings.seq_len)
    hours = flops * (4 / 3 if settings.recompute else 1) / (slurm.tflops * 1e12) / 3600
    # At the peak, the newest checkpoint stands beside those that are kept.
    checkpoints = (
        0 if checkpoints_needed is None else min(settings.keep_checkpoints + 1 + checkpoints_needed, settings.steps)
    )
    return {
        "flops": flops,
        "gpus": slurm.nodes * slurm.gpus_per_node,
        "gpu_hours": hours if slurm.gpus_per_node else None,
        "memory_per_gpu": memory_per_rank(model, settings, max(slurm.ranks, settings.parallel.ranks)),
        "disk": model.parameters * (checkpoints * (12 + value_bytes(settings)) + value_bytes(settings)),
    }


def soup_disk(model: Architecture, has_moments: bool, precision: str) -> int:
    return model.parameters * ((12 if has_moments else 4) + (4 if precision == "fp32" else 2))
