"""Core attention, with context parallelism by an all-to-all over heads, as in DeepSpeed Ulysses."""

import math
from typing import Any

from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import all_to_all_hp2sp, all_to_all_sp2hp
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.sizes import FULL_ATTENTION, SLIDING_ATTENTION
from megatron_ext.model.backends.candidates import CANDIDATES
from megatron_ext.model.backends.kernels import TEAttention, TorchAttention
from megatron_ext.model.packed_seq import PackedSeqInfo

AttentionChoice = dict[str, str]
"""The name of a candidate kernel for each `attention_kind`. A kind that is left out keeps torch's kernel."""


def attention_kind(window: int | None) -> str:
    return SLIDING_ATTENTION if window else FULL_ATTENTION


def use_attention(model: nn.Module, choice: AttentionChoice) -> None:
    """Makes the model's layers train with the chosen kernels."""
    for module in model.modules():
        if isinstance(module, TorchAttention) and (name := choice.get(attention_kind(module.window))):
            module.training_kernel = CANDIDATES[name].kernel


def local_heads(sizes: Architecture, tp_size: int, cp_size: int) -> tuple[int, int]:
    """Returns the query heads and the key-value heads that one rank's kernel gets.

    Where key-value heads do not divide among the context-parallel ranks, they are repeated until they do.
    """
    return sizes.num_heads // tp_size // cp_size, math.lcm(sizes.num_kv_heads // tp_size, cp_size) // cp_size


def gather_tokens(states: Tensor) -> Tensor:
    """Turns [tokens / cp, heads, ...] into [tokens, heads / cp, ...]."""
    exchanged = all_to_all_sp2hp(states.flatten(1), parallel_state.get_context_parallel_group())
    return exchanged.unflatten(1, (-1, *states.shape[2:]))


def gather_heads(states: Tensor) -> Tensor:
    """Turns [tokens, heads / cp, ...] into [tokens / cp, heads, ...]."""
    exchanged = all_to_all_hp2sp(states.flatten(1), parallel_state.get_context_parallel_group())
    return exchanged.unflatten(1, (-1, *states.shape[2:]))


class CoreAttention(nn.Module):
    """One layer's attention kernel. Around it, context-parallel ranks trade their tokens for a share of the heads.

    Megatron's `DotProductAttention` refuses both context parallelism and packed sequences.
    `te_attention_class` is Megatron's `TEDotProductAttention`, or None for the torch back end.
    """

    def __init__(
        self, sizes: Architecture, te_attention_class: Any, config: TransformerConfig, layer_number: int, **_: Any
    ) -> None:
        super().__init__()
        self.cp_size = config.context_parallel_size
        self.rope_key = sizes.rope_key(layer_number - 1)
        window = sizes.window_of(layer_number - 1)
        tp_size = config.tensor_model_parallel_size
        heads, kv_heads = local_heads(sizes, tp_size, self.cp_size)
        self.kv_repeats = kv_heads * self.cp_size // (sizes.num_kv_heads // tp_size)
        self.kernel: nn.Module
        if te_attention_class:
            self.kernel = TEAttention(te_attention_class, config, layer_number, heads, kv_heads, window)
        else:
            self.kernel = TorchAttention(window)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo) -> Tensor:
        """Takes [tokens / cp, heads / tp, head_dim], after RoPE. Returns [tokens / cp, heads / tp * head_dim]."""
        if self.cp_size == 1:
            return self.kernel(query, key, value, packed_seq).flatten(1)
        key = key.repeat_interleave(self.kv_repeats, dim=1)
        value = value.repeat_interleave(self.kv_repeats, dim=1)
        query, key, value = map(gather_tokens, (query, key, value))
        return gather_heads(self.kernel(query, key, value, packed_seq)).flatten(1)
