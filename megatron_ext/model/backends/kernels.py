"""The two attention back ends: causal attention within each document, with an optional sliding window.

Each module takes query, key and value as [tokens, heads, head_dim], and returns the shape of the query.
"""

import copy
import functools
import math
from collections.abc import Callable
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
AttentionKernel = Callable[[Tensor, Tensor, Tensor, PackedSeqInfo, int | None], Tensor]
"""Takes the query, key, value, packed sequence and window. A window counts the query's own token."""


@functools.lru_cache(maxsize=4)
def band_mask(window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the additive mask, [QUERY_BLOCK, keys], of a block of queries over the key blocks in its window."""
    num_key_blocks = 1 + math.ceil((window - 1) / QUERY_BLOCK)
    positions = torch.arange(num_key_blocks * QUERY_BLOCK, device=device)
    distance = positions[-QUERY_BLOCK:, None] - positions
    return torch.zeros_like(distance, dtype=dtype).masked_fill((distance < 0) | (distance >= window), -torch.inf)


def sliding_window_attention(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    """Returns windowed attention over one document. All tensors are [1, heads, tokens, head_dim].

    A block of queries meets only the key blocks in its window, so one small mask serves the whole document.
    """
    band = band_mask(window, query.dtype, query.device)
    blocks_back = band.shape[1] // QUERY_BLOCK - 1
    key_blocks = key.split(QUERY_BLOCK, dim=2)
    value_blocks = value.split(QUERY_BLOCK, dim=2)
    outputs = []
    for index, queries in enumerate(query.split(QUERY_BLOCK, dim=2)):
        visible = slice(max(index - blocks_back, 0), index + 1)
        keys = torch.cat(key_blocks[visible], dim=2)
        values = torch.cat(value_blocks[visible], dim=2)
        # The first blocks of a document have fewer blocks before them, and the last one may be short.
        first_column = max(blocks_back - index, 0) * QUERY_BLOCK
        mask = band[: queries.shape[2], first_column : first_column + keys.shape[2]]
        outputs.append(scaled_dot_product_attention(queries, keys, values, attn_mask=mask))
    return torch.cat(outputs, dim=2)


class TorchAttention(nn.Module):
    """Attention with torch's own kernels. In bf16 on a GPU it is packed; otherwise each document runs alone."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.training_kernel: AttentionKernel | None = None
        """Replaces torch's in training. Scoring has other shapes than those that it was checked and timed on."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo) -> Tensor:
        if self.training_kernel and self.training:
            return self.training_kernel(query, key, value, packed_seq, self.window)
        if query.is_cuda and query.dtype == torch.bfloat16:
            return flash_attention(query, key, value, packed_seq, self.window)
        by_document = (states.transpose(0, 1).split(packed_seq.seqlens, dim=1) for states in (query, key, value))
        return torch.cat([self._attend_document(*inputs).transpose(0, 1) for inputs in zip(*by_document, strict=True)])

    def _attend_document(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns the attention output of one document. Tensors are [heads or kv_heads, tokens, head_dim]."""
        seqlen = query.shape[1]
        if query.dtype == torch.bfloat16 and seqlen in blocked.SEQLENS:
            return blocked.blocked_attention(query, key, value, self.window)
        # A GPU's fp32 kernel wants as many key heads as query heads.
        repeats = len(query) // len(key)
        key = key.repeat_interleave(repeats, dim=0)
        value = value.repeat_interleave(repeats, dim=0)
        if self.window and seqlen > self.window:
            return sliding_window_attention(query[None], key[None], value[None], self.window)[0]
        return scaled_dot_product_attention(query[None], key[None], value[None], is_causal=True)[0]


class TEAttention(nn.Module):
    """Transformer Engine's attention, told of no context parallelism: it gets all tokens, and this rank's heads."""

    def __init__(
        self,
        attention_class: Any,
        config: TransformerConfig,
        layer_number: int,
        local_heads: int,
        local_kv_heads: int,
        window: int | None,
    ) -> None:
        super().__init__()
        layer_config = copy.copy(config)
        # It divides these by the tensor-parallel size again.
        layer_config.num_attention_heads = local_heads * config.tensor_model_parallel_size
        layer_config.num_query_groups = local_kv_heads * config.tensor_model_parallel_size
        layer_config.context_parallel_size = 1
        # Its left bound leaves out the current token.
        layer_config.window_size = (window - 1, 0) if window else None
        self.attention = attention_class(layer_config, layer_number, AttnMaskType.causal, "self")

    def forward(self, query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo) -> Tensor:
        inputs = (states.contiguous() for states in (query, key, value))
        return self.attention(*inputs, None, AttnMaskType.causal, packed_seq_params=packed_seq).view_as(query)
