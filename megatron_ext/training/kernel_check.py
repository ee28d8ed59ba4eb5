"""The kernel check: a miniature of the model takes one step with the run's kernels, and is saved.

Its gradient and its update are compared with plain references, and the checkpoint is read back.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep.loader.batch import IGNORE_INDEX, make_batch
from megatron_ext.checkpoint.reader import StateDictReader
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.config.miniature import miniature_config
from megatron_ext.config.sizes import FULL_ATTENTION, LINEAR_ATTENTION, SLIDING_ATTENTION
from megatron_ext.job_specs import KernelCheckJob
from megatron_ext.model.attention import AttentionChoice, use_attention
from megatron_ext.model.backends import blocked, delta
from megatron_ext.model.gpt import transformer_config, uses_te
from megatron_ext.model.packed_seq import LONG_DOCUMENT
from megatron_ext.model.parallel import ParallelState, current_device, model_parallel
from megatron_ext.model.tp_overlap import user_buffers
from megatron_ext.ops.reference import reference_logits, sensitive_state_dict
from megatron_ext.training.fp8_check import PRODUCT_TOLERANCE, fp8_product_error
from megatron_ext.training.state_check import CHECKED_OPTIMIZER, save_fault, update_fault
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import Reporter
from recipes.schema.training import ParallelConfig, RuntimeConfig

SHORT_SEQLENS = (1, 7, 13, 43)
# A long document takes another kernel. It is checked separately, since it would drown a fault among short ones.
SEQLENS_WITH_LONG = {"cuda": (5, LONG_DOCUMENT + 37, 9, 13), "cpu": (5, blocked.SEQLENS[37], 9, 13)}
WINDOW = 4
VOCAB_SIZE = 251
Z_LOSS_COEFF = 1e-2
TOKENS_MULTIPLE = 80
"""Each rank's share of the packed sequence is padded to a multiple of this."""
TOLERANCES = {"fp32": 2e-3, "bf16": 0.1, "fp8": 0.4}
"""The allowed relative error of the gradient. A window one token too wide, or no document mask, gives over 0.5.

That for FP8 is Transformer Engine's. On the torch back end, the gradient of an FP8 run is checked in bf16.
"""


def miniature_for(architecture: Architecture, layout: ParallelConfig) -> Architecture:
    """Returns a tiny model that the layout divides. It keeps the head size and RoPE, since those choose the kernels."""
    num_kv_heads = 2 * layout.tensor
    heads_per_group = layout.context * min(architecture.num_heads // architecture.num_kv_heads, 2)
    even_layer_type = SLIDING_ATTENTION if SLIDING_ATTENTION in architecture.layer_types else FULL_ATTENTION
    config = miniature_config(
        architecture,
        ffn_hidden_size=64 * layout.tensor,
        head_dim=architecture.head_dim,
        num_heads=num_kv_heads * heads_per_group,
        num_kv_heads=num_kv_heads,
        layer_types=[FULL_ATTENTION if layer % 2 else even_layer_type for layer in range(max(layout.stages, 2))],
        sliding_window=WINDOW,
    )
    if architecture.experts:
        # Rounding changes which expert a token picks last. With so many picks, that one has almost no weight.
        num_experts = math.lcm(config["num_experts"], layout.expert)
        config |= {"num_experts": num_experts, "num_experts_per_tok": num_experts * 3 // 4}
    return Architecture.from_config(config | {"vocab_size": VOCAB_SIZE})


def reference_grads(
    architecture: Architecture, state_dict: dict[str, Tensor], documents: list[np.ndarray]
) -> dict[str, Tensor]:
    """Returns autograd's gradient of the summed cross-entropy and z-loss, with each document run alone."""
    params = {name: tensor.clone().requires_grad_() for name, tensor in state_dict.items()}
    for tokens in map(torch.from_numpy, documents):
        logits = reference_logits(architecture, params, tokens)[:-1]
        cross_entropy = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="sum")
        (cross_entropy + Z_LOSS_COEFF * logits.logsumexp(-1).square().sum()).backward()
    return {name: param.grad for name, param in params.items() if param.grad is not None}


class Gradient(NamedTuple):
    """A miniature's gradient, which is in its trainer's buffers."""

    trainer: Trainer
    norm: Tensor
    error: float
    """`|grad - reference| / |reference|` over all parameters."""


def miniature_gradient(
    miniature: Architecture,
    runtime: RuntimeConfig,
    parallel: ParallelState,
    seqlens: tuple[int, ...],
    attention: AttentionChoice | None = None,
) -> Gradient:
    """Computes the gradient on packed documents of these lengths, with the run's kernels and by the reference."""
    # The weights are exact in bf16, so that only the arithmetic is compared.
    state_dict = {name: tensor.bfloat16().float() for name, tensor in sensitive_state_dict(miniature).items()}
    documents = [np.arange(seqlen) * (37 + seqlen) % VOCAB_SIZE for seqlen in seqlens]
    multiple = TOKENS_MULTIPLE * runtime.parallel.sequence_shards
    batch = make_batch(documents, math.ceil(sum(seqlens) / multiple) * multiple)
    with user_buffers(miniature, runtime, len(batch.tokens)):
        trainer = Trainer(miniature, runtime, CHECKED_OPTIMIZER, parallel)
        use_attention(trainer.model, attention or {})
        trainer.load(StateDictReader(miniature, state_dict), load_optimizer_state=False)
        # Two micro-batches, so that accumulation is checked too. Their mean loss is that of one.
        _, grad_norm = trainer.compute_grads([batch, batch], Z_LOSS_COEFF)
    reference = StateDictReader(miniature, reference_grads(miniature, state_dict, documents))
    num_labels = int((batch.labels != IGNORE_INDEX).sum())
    squared_norms = torch.zeros(2, device=current_device())
    for shard in trainer.optimizer_shards:
        expected = shard.param_shard.read(reference, "param", shard.start, shard.end).to(current_device()) / num_labels
        squared_norms += torch.stack([(shard.main_grad - expected).square().sum(), expected.square().sum()])
    squared_error, squared_reference = parallel.all_reduce(squared_norms).tolist()
    return Gradient(trainer, grad_norm, (squared_error / squared_reference) ** 0.5)


def check_fp8_products(miniature: Architecture, runtime: RuntimeConfig, parallel: ParallelState) -> str:
    """Returns a sentence for the user if the torch back end's FP8 products are sound, and raises if not."""
    error = fp8_product_error(miniature, runtime, parallel)
    if not error <= PRODUCT_TOLERANCE:
        raise MidtrainError(
            f"The FP8 products disagree with those in bf16: one is off by {error:.2g} of its size, and "
            f"{PRODUCT_TOLERANCE} is allowed. Nothing was trained. Set precision to bf16, and please report this."
        )
    return f"The FP8 products are within {error:.2g} of those in bf16 (allowed {PRODUCT_TOLERANCE})."


def check_kernels(
    architecture: Architecture,
    runtime: RuntimeConfig,
    parallel: ParallelState,
    scratch: Path | None = None,
    attention: AttentionChoice | None = None,
) -> str:
    """Returns a sentence for the user if all is sound, and raises if not. `scratch` is as for `save_fault`."""
    device_type = current_device().type
    miniature = miniature_for(architecture, runtime.parallel)
    # The miniature has one layer in each stage.
    runtime = runtime.model_copy(update={"parallel": runtime.parallel.model_copy(update={"layers": None})})
    fp8_verdict = ""
    if runtime.precision == "fp8" and not uses_te(runtime):
        fp8_verdict = " " + check_fp8_products(miniature, runtime, parallel)
        runtime = runtime.model_copy(update={"precision": "bf16"})
    short = miniature_gradient(miniature, runtime, parallel, SHORT_SEQLENS, attention)
    long = miniature_gradient(miniature, runtime, parallel, SEQLENS_WITH_LONG[device_type], attention)
    # Unlike Python's max, numpy's keeps a NaN.
    error = float(np.max([short.error, long.error]))
    tolerance = TOLERANCES[runtime.precision]
    backend = "Transformer Engine" if uses_te(runtime) else "torch"
    kernels = f"{backend} kernels in {runtime.precision} on {device_type}"
    if attention:
        kernels += f", with attention by {' and '.join(sorted(set(attention.values())))},"
    if not error <= tolerance:
        raise MidtrainError(
            f"The {kernels} disagree with a plain fp32 model: the gradient is off by {error:.2g} of its size, and "
            f"{tolerance} is allowed. Nothing was trained. Try another backend or precision, and please report this."
        )
    if fault := update_fault(short.trainer, short.norm):
        raise MidtrainError(
            f"The optimizer disagrees with plain AdamW: {fault} Nothing was trained. Please report this."
        )
    if fault := save_fault(short.trainer, scratch):
        raise MidtrainError(f"A trial save failed: {fault} Nothing was trained. Check the workdir's file system.")
    verdict = (
        f"The {kernels} agree with a plain fp32 model (gradient error {error:.2g}, allowed {tolerance}). "
        "An optimizer step and a save are sound too."
    )
    if LINEAR_ATTENTION in architecture.layer_types:
        rank_sizes = DeltaNetSizes.of(architecture).split(parallel.tp_size * parallel.cp_size)
        verdict += (
            " " + delta.choose_kernel(rank_sizes, transformer_config(architecture, runtime).params_dtype).description
        )
    return verdict + fp8_verdict


def run_check(job: KernelCheckJob, _reporter: Reporter) -> str:
    """Runs a `KernelCheckJob` on this rank."""
    with model_parallel(job.runtime) as parallel:
        return check_kernels(job.architecture, job.runtime, parallel, job.scratch)
