"""The arithmetic between matrix products. On a GPU each function is compiled, and so passes over memory once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from megatron_ext.ops.rope import apply_rope


def compiled[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For fixed shapes: the kernel check's miniature would otherwise leave the real model with general kernels."""
    return torch.compile(function, dynamic=False) if torch.cuda.is_available() else function


@compiled
def normalized(hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
    return rms_norm(hidden, gain.shape, gain, eps)


@compiled
def gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return silu(gate) * up


def split_heads(mixed: Tensor, groups: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Megatron keeps each key-value head's queries, key and value together."""
    grouped = mixed.view(len(mixed), groups, -1, size)
    query, key, value = grouped.split([grouped.shape[2] - 2, 1, 1], dim=2)
    return query.flatten(1, 2), key.squeeze(2), value.squeeze(2)


def rotated(heads: Tensor, gain: Tensor | None, eps: float, table: tuple[Tensor, Tensor]) -> Tensor:
    """The norm spans as many values as it has gains: one head, or all of them."""
    if gain is not None:
        heads = rms_norm(heads.reshape(len(heads), -1, len(gain)), gain.shape, gain, eps).view(heads.shape)
    return apply_rope(heads, *table)


@compiled
def attention_inputs(
    mixed: Tensor, groups: int, gains: tuple[Tensor | None, Tensor | None], eps: float, table: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = split_heads(mixed, groups, 2 * table[0].shape[1])
    return rotated(query, gains[0], eps, table), rotated(key, gains[1], eps, table), value.contiguous()


@compiled
def top_and_total(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, and its sum of exponentials measured from there."""
    wide = logits.to(torch.float32, copy=True)
    top = wide.amax(1, keepdim=True)
    return top[:, 0], wide.sub_(top).exp_().sum(1)


@compiled
def scaled_softmax(logits: Tensor, log_sum: Tensor, scale: Tensor) -> Tensor:
    return (logits - log_sum[:, None]).exp_().mul_(scale[:, None]).to(logits.dtype)
