"""The elementwise work between matrix products. On a GPU each function is compiled into one pass over memory.

Megatron fuses norms and RoPE only through Transformer Engine or Apex.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from megatron_ext.ops.rope import CosSin, apply_rope


def compiled[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Applies `torch.compile` where there is a GPU.

    Shapes are static, or the kernel check's miniature would leave the real model with slower, dynamic kernels.
    """
    return torch.compile(function, dynamic=False) if torch.cuda.is_available() else function


@compiled
def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, eps)


@compiled
def layer_norm(hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(hidden, weight.shape, weight, bias, eps)


def split_qkv(mixed_qkv: Tensor, num_query_groups: int, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `linear_qkv`'s output, [tokens, 1, features], into query, key and value, each [tokens, heads, head_dim].

    Megatron keeps each key-value head's queries, key and value together.
    """
    grouped = mixed_qkv.view(len(mixed_qkv), num_query_groups, -1, head_dim)
    query, key, value = grouped.split([grouped.shape[2] - 2, 1, 1], dim=2)
    return query.flatten(1, 2), key.squeeze(2), value.squeeze(2)


def norm_and_rope(states: Tensor, norm_weight: Tensor | None, eps: float, cos_sin: CosSin | None) -> Tensor:
    """Applies the QK-norm and RoPE, each if there is one, to [tokens, heads, head_dim].

    The norm spans as many values as its weight has: one head, or all of them.
    """
    if norm_weight is not None:
        spans = states.reshape(len(states), -1, len(norm_weight))
        states = functional.rms_norm(spans, norm_weight.shape, norm_weight, eps).view(states.shape)
    return apply_rope(states, *cos_sin) if cos_sin else states.contiguous()


@compiled
def attention_inputs(
    mixed_qkv: Tensor,
    num_query_groups: int,
    head_dim: int,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    eps: float,
    cos_sin: CosSin | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns query, key and value, each [tokens, heads, head_dim], with the QK-norm and RoPE applied."""
    query, key, value = split_qkv(mixed_qkv, num_query_groups, head_dim)
    query = norm_and_rope(query, q_norm_weight, eps, cos_sin)
    key = norm_and_rope(key, k_norm_weight, eps, cos_sin)
    return query, key, value.contiguous()


@compiled
def max_and_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's largest logit, and its sum of `exp(logit - largest)`. Both are [tokens], in fp32."""
    fp32_logits = logits.to(torch.float32, copy=True)
    logits_max = fp32_logits.amax(1, keepdim=True)
    return logits_max[:, 0], fp32_logits.sub_(logits_max).exp_().sum(1)


@compiled
def scaled_softmax(logits: Tensor, log_z: Tensor, scale: Tensor) -> Tensor:
    """Returns `softmax(logits) * scale`, [tokens, vocab]. `log_z` is each token's log-sum-exp over all ranks."""
    return (logits - log_z[:, None]).exp_().mul_(scale[:, None]).to(logits.dtype)
