"""A tiny model with a run's features goes through the run's kernels and layout, and through a plain reference."""

import numpy as np
import torch
from torch import Tensor

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch, make_batch
from megatron_ext.checkpoint.reader import TensorReader
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.rope_config import FULL
from megatron_ext.job_specs import KernelCheckJob, Reporter
from megatron_ext.model.backends import blocked
from megatron_ext.model.gpt import uses_te
from megatron_ext.model.packed_seq import LONG_DOCUMENT
from megatron_ext.model.parallel import ParallelState, device, model_parallel
from megatron_ext.ops.reference import awkward_tensors, reference_logits
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError
from recipes.schema.training import OptimizerSettings, RuntimeConfig

DOCUMENTS = (1, 7, 13, 43)
# A long document takes another kernel. It is checked apart, since it would drown a fault among short ones.
WITH_A_LONG_ONE = {"cuda": (5, LONG_DOCUMENT + 37, 9, 13), "cpu": (5, blocked.LENGTHS[37], 9, 13)}
WINDOW, VOCABULARY, Z_WEIGHT = 4, 251, 1e-2
# Relative errors of the gradient. A window one token too wide, or no document mask, gives more than 0.5.
TOLERANCES = {"fp32": 2e-3, "bf16": 0.1, "fp8": 0.4}


def miniature(architecture: Architecture, execution: RuntimeConfig) -> Architecture:
    """The same family, head size and RoPE, since those choose the kernels."""
    parallel = execution.parallel
    layers, kv_heads = parallel.pipeline * (2 if parallel.pipeline == 1 else 1), 2 * parallel.tensor
    return architecture.with_config(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64 * parallel.tensor,
        head_dim=architecture.head_dim,
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * parallel.context * min(architecture.heads // architecture.kv_heads, 2),
        num_hidden_layers=layers,
        layer_types=[FULL if layer % 2 else max(architecture.layer_types) for layer in range(layers)],
        **({"sliding_window": WINDOW} if architecture.window else {}),
    )


def reference_gradients(
    architecture: Architecture, tensors: dict[str, Tensor], documents: list[np.ndarray]
) -> dict[str, Tensor]:
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    for tokens in map(torch.from_numpy, documents):
        logits = reference_logits(architecture, leaves, tokens)[:-1]
        loss = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="sum")
        (loss + Z_WEIGHT * logits.logsumexp(-1).square().sum()).backward()
    return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def gradient_error(
    architecture: Architecture, execution: RuntimeConfig, world: ParallelState, lengths: tuple[int, ...]
) -> float:
    small = miniature(architecture, execution)
    # Rounded, so that what is compared is the arithmetic and not the weights.
    tensors = {name: tensor.bfloat16().float() for name, tensor in awkward_tensors(small).items()}
    documents = [np.arange(length) * (37 + length) % VOCABULARY for length in lengths]
    unit = 80 * execution.parallel.sequence_shards
    row: PackedBatch = make_batch(documents, -(-sum(lengths) // unit) * unit, 0)
    trainer = Trainer(small, execution, OptimizerSettings(clip=0), world)
    trainer.load(TensorReader(small, tensors), with_moments=False)
    trainer.gradients([row, row], Z_WEIGHT)
    expected, counted = (
        TensorReader(small, reference_gradients(small, tensors, documents)),
        int((row.labels != IGNORE_INDEX).sum()),
    )
    squares = torch.zeros(2, device=device())
    for one in trainer.slices:
        wanted = one.placement.read(expected, "param", one.start, one.end).to(device()) / counted
        squares += torch.stack([(one.gradient - wanted).square().sum(), wanted.square().sum()])
    error, size = world.sum(squares).tolist()
    return (error / size) ** 0.5


def check_kernels(architecture: Architecture, execution: RuntimeConfig, world: ParallelState) -> str:
    cases = [DOCUMENTS, WITH_A_LONG_ONE[device().type]]
    error = float(np.max([gradient_error(architecture, execution, world, lengths) for lengths in cases]))
    allowed = TOLERANCES[execution.precision]
    maker = "Transformer Engine" if uses_te(execution) else "torch"
    kernels = f"{maker} kernels in {execution.precision} on {device().type}"
    if not error <= allowed:
        raise MidtrainError(
            f"The {kernels} disagree with a plain fp32 model: the gradient is off by {error:.2g} of its size, and "
            f"{allowed} is allowed. Nothing was trained. Try another backend or precision, and please report this."
        )
    return f"The {kernels} agree with a plain fp32 model (gradient error {error:.2g}, allowed {allowed})."


def run_check(job: KernelCheckJob, _link: Reporter) -> str:
    with model_parallel(job.execution) as world:
        return check_kernels(job.architecture, job.execution, world)
