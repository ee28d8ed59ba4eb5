"""The two back ends of Gated DeltaNet: the Triton kernels of flash-linear-attention (`fla`), and plain torch."""

import functools
import importlib.util
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.model.parallel import current_device
from megatron_ext.ops import delta_rule

TRIAL_SEQLENS = (1, 2, 150, 7, 64, 96)
"""Documents that are shorter than the convolution, and that start and end within chunks and on their edges."""
TRIAL_TOLERANCE = 0.03
"""The allowed relative error of `fla`'s output and of each of its gradients, in bf16."""


class DeltaKernel(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        conv_weight: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        cu_seqlens: Tensor,
        sizes: DeltaNetSizes,
    ) -> Tensor:
        """Applies the short convolution and the gated delta rule. Returns [tokens, value heads, value_dim].

        `qkv` is [tokens, channels] and `conv_weight` [channels, width], with each key head's query, key and values
        together. `log_decay` and `beta` are [tokens, value heads].
        """


def split_heads(qkv: Tensor, sizes: DeltaNetSizes) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [tokens, channels] into query, key and value, each [tokens, value heads, size]."""
    widths = [sizes.key_dim, sizes.key_dim, sizes.values_per_key * sizes.value_dim]
    query, key, value = qkv.unflatten(1, (-1, sum(widths))).split(widths, dim=2)
    query, key = (states.repeat_interleave(sizes.values_per_key, dim=1) for states in (query, key))
    return query, key, value.reshape(len(qkv), -1, sizes.value_dim)


def plain_kernel(
    qkv: Tensor, conv_weight: Tensor, log_decay: Tensor, beta: Tensor, cu_seqlens: Tensor, sizes: DeltaNetSizes
) -> Tensor:
    """The `DeltaKernel` in plain torch. It is recomputed for the backward pass: its fp32 tensors are large."""

    def run(qkv: Tensor, conv_weight: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        query, key, value = split_heads(delta_rule.short_convolution(qkv, conv_weight, cu_seqlens), sizes)
        return delta_rule.gated_delta_rule(query, key, value, log_decay, beta, cu_seqlens)

    return checkpoint(run, qkv, conv_weight, log_decay, beta, use_reentrant=False, preserve_rng_state=False)


def fla_kernel(
    qkv: Tensor, conv_weight: Tensor, log_decay: Tensor, beta: Tensor, cu_seqlens: Tensor, sizes: DeltaNetSizes
) -> Tensor:
    """The `DeltaKernel` of flash-linear-attention, whose tensors have a batch dimension of 1."""
    from fla.modules.convolution import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    convolved, _ = causal_conv1d(x=qkv[None], weight=conv_weight, activation="silu", cu_seqlens=cu_seqlens)
    query, key, value = (states[None].contiguous() for states in split_heads(convolved[0], sizes))
    output, _ = chunk_gated_delta_rule(
        q=query,
        k=key,
        v=value,
        g=log_decay[None],
        beta=beta[None].to(value.dtype),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=cu_seqlens,
    )
    return output[0]


def trial_error(kernel: DeltaKernel, sizes: DeltaNetSizes, dtype: torch.dtype) -> float:
    """Returns the largest relative error of a kernel's output and four gradients, against the plain one's in fp32."""
    rng = torch.Generator().manual_seed(0)
    num_tokens = sum(TRIAL_SEQLENS)
    cu_seqlens = torch.tensor([0, *accumulate(TRIAL_SEQLENS)], dtype=torch.int32, device=current_device())

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return (low + (high - low) * torch.rand(shape, generator=rng)).to(current_device(), dtype)

    qkv = uniform(-1, 1, num_tokens, sizes.channels)
    conv_weight = uniform(-1, 1, sizes.channels, sizes.conv_width)
    # A slow decay, so that a state that is lost between chunks, or kept between documents, shows.
    log_decay = uniform(-0.05, 0, num_tokens, sizes.value_heads).float()
    beta = uniform(0, sizes.max_beta, num_tokens, sizes.value_heads).float()
    grad_output = uniform(-1, 1, num_tokens, sizes.value_heads, sizes.value_dim)

    @torch.enable_grad()
    def results(kernel: DeltaKernel, dtype: torch.dtype) -> list[Tensor]:
        inputs = [tensor.clone().requires_grad_() for tensor in (qkv.to(dtype), conv_weight.to(dtype), log_decay, beta)]
        output = kernel(inputs[0], inputs[1], inputs[2], inputs[3], cu_seqlens, sizes)
        return [output.detach(), *torch.autograd.grad(output, inputs, grad_output.to(dtype))]

    pairs = zip(results(kernel, dtype), results(plain_kernel, torch.float32), strict=True)
    return torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()


@dataclass(frozen=True)
class KernelChoice:
    kernel: DeltaKernel
    description: str
    """A sentence for the user, which says which kernel it is and why."""


def can_try_fla(dtype: torch.dtype) -> bool:
    """Whether `fla` is meant for this device and precision. In fp32 its products would be rounded to TF32."""
    return torch.cuda.is_available() and dtype == torch.bfloat16


@functools.cache
def choose_kernel(sizes: DeltaNetSizes, dtype: torch.dtype) -> KernelChoice:
    """Returns `fla`'s kernel if it is installed and agrees with the plain one at these sizes, and else the plain."""
    if not can_try_fla(dtype):
        return KernelChoice(plain_kernel, "Gated DeltaNet runs in plain torch.")
    if not importlib.util.find_spec("fla"):
        problem = "is not installed"
    else:
        try:
            error = trial_error(fla_kernel, sizes, dtype)
        # A Triton kernel that does not suit the GPU or Triton's release fails in many ways.
        except Exception as failure:
            problem = f"failed with {failure!r}"
        else:
            if error <= TRIAL_TOLERANCE:
                return KernelChoice(fla_kernel, "Gated DeltaNet runs on flash-linear-attention.")
            problem = f"is off by {error:.2g}, and {TRIAL_TOLERANCE} is allowed"
    return KernelChoice(plain_kernel, f"Gated DeltaNet runs in plain torch, SLOWLY: flash-linear-attention {problem}.")
