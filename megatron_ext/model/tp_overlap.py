"""Transformer Engine's user buffers, through which `tp_comm_overlap` sends while the matrix products run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron_ext.config.architecture import Architecture
from megatron_ext.model.gpt import uses_te
from midtrain_common.errors import MidtrainError
from recipes.schema.training import RuntimeConfig


@contextmanager
def user_buffers(architecture: Architecture, runtime: RuntimeConfig, micro_batch_tokens: int) -> Iterator[None]:
    """Holds the buffers, if the recipe asks for the overlap. All ranks must enter, before they build the model.

    The buffers have one shape, so every micro-batch of that model must have `micro_batch_tokens`.
    """
    settings = runtime.megatron
    if not settings.tp_comm_overlap:
        yield
        return
    if not uses_te(runtime):
        raise MidtrainError("megatron.tp_comm_overlap needs GPUs and Transformer Engine. Take the key out.")
    from transformer_engine.pytorch import UserBufferQuantizationMode, destroy_ub, initialize_ub

    is_fp8 = runtime.precision == "fp8"
    initialize_ub(
        shape=[micro_batch_tokens // runtime.parallel.context, architecture.hidden_size],
        tp_size=runtime.parallel.tensor,
        quantization_modes=[UserBufferQuantizationMode.FP8 if is_fp8 else UserBufferQuantizationMode.NONE],
        dtype=torch.bfloat16,
        bootstrap_backend=settings.tp_comm_bootstrap_backend or "nccl",
    )
    try:
        yield
    finally:
        # A rank goes on to other jobs, and Transformer Engine refuses to set up a second set.
        destroy_ub()
