"""Causal attention within segments, with an optional window. Tensors are [tokens, heads, head_dim]."""

import copy
import functools
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from megatron_ext.model.backends import blocked
from megatron_ext.model.backends.flash import flash_attention
from megatron_ext.model.packed_seq import PackedSeqInfo

QUERY_BLOCK = 256


@functools.lru_cache(maxsize=4)
def window_band(window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The additive mask of one block of queries over its own block of keys and those before it that it can reach."""
    places = torch.arange((1 - (1 - window) // QUERY_BLOCK) * QUERY_BLOCK, device=device)
    behind = places[-QUERY_BLOCK:, None] - places
    return torch.zeros_like(behind, dtype=dtype).masked_fill((behind < 0) | (behind >= window), -torch.inf)


class TorchAttention(nn.Module):
    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window

    def forward(self, query: Tensor, key: Tensor, value: Tensor, segments: PackedSeqInfo) -> Tensor:
        if query.is_cuda and query.dtype == torch.bfloat16:
            return flash_attention(query, key, value, segments, self.window)
        inputs = (heads.transpose(0, 1).split(segments.lengths, dim=1) for heads in (query, key, value))
        return torch.cat([self._document(*document).transpose(0, 1) for document in zip(*inputs, strict=True)])

    def _document(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.dtype == torch.bfloat16 and query.shape[1] in blocked.LENGTHS:
            return blocked.blocked_attention(query, key, value, self.window)
        # A GPU's fp32 kernel wants as many key heads as query heads.
        key, value = (heads.repeat_interleave(len(query) // len(key), dim=0) for heads in (key, value))
        return self._fused(query[None], key[None], value[None])[0]

    def _fused(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self.window or query.shape[2] <= self.window:
            return scaled_dot_product_attention(query, key, value, is_causal=True)
        # A block of queries meets only the keys in its window, so one small mask serves the whole document.
        band = window_band(self.window, query.dtype, query.device)
        reach = band.shape[1] // QUERY_BLOCK - 1
        keys, values, blocks = key.split(QUERY_BLOCK, dim=2), value.split(QUERY_BLOCK, dim=2), []
        for number, block in enumerate(query.split(QUERY_BLOCK, dim=2)):
            near = slice(max(number - reach, 0), number + 1)
            near_keys, near_values = torch.cat(keys[near], dim=2), torch.cat(values[near], dim=2)
            mask = band[: block.shape[2], max(reach - number, 0) * QUERY_BLOCK :][:, : near_keys.shape[2]]
            blocks.append(scaled_dot_product_attention(block, near_keys, near_values, attn_mask=mask))
        return torch.cat(blocks, dim=2)


class TEAttention(nn.Module):
    """Transformer Engine's attention. It is told of no parallelism: it gets whole rows, and this rank's heads."""

    def __init__(
        self, attention: Any, config: TransformerConfig, heads: tuple[int, int], layer: int, window: int | None
    ):
        super().__init__()
        own = copy.copy(config)
        own.num_attention_heads, own.num_query_groups = (count * config.tensor_model_parallel_size for count in heads)
        own.context_parallel_size = 1
        # Its left bound leaves out the current token.
        own.window_size = (window - 1, 0) if window else None
        self.attention = attention(own, layer + 1, AttnMaskType.causal, "self")

    def forward(self, query: Tensor, key: Tensor, value: Tensor, segments: PackedSeqInfo) -> Tensor:
        inputs = (heads.contiguous() for heads in (query, key, value))
        return self.attention(*inputs, None, AttnMaskType.causal, packed_seq_params=segments).view_as(query)
