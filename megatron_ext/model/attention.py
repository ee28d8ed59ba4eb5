"""Core attention. Context-parallel ranks trade their tokens for a share of the heads."""

import math
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import all_to_all
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_ext.config.architecture import Architecture
from megatron_ext.model.backends.kernels import TEAttention, TorchAttention
from megatron_ext.model.packed_seq import PackedSeqInfo


class CoreAttention(nn.Module):
    def __init__(self, architecture: Architecture, engine: Any, config: TransformerConfig, layer_number: int, **_: Any):
        super().__init__()
        layer, self.ranks = layer_number - 1, config.context_parallel_size
        self.kind, window = architecture.layer_types[layer], architecture.window_of(layer)
        heads, kv_heads = (n // config.tensor_model_parallel_size for n in (architecture.heads, architecture.kv_heads))
        # Where key-value heads do not divide among the ranks, they are repeated until they do.
        self.kv_repeats = self.ranks // math.gcd(kv_heads, self.ranks)
        own = (heads // self.ranks, kv_heads * self.kv_repeats // self.ranks)
        self.kernel = TEAttention(engine, config, own, layer, window) if engine else TorchAttention(window)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, segments: PackedSeqInfo) -> Tensor:
        if self.ranks > 1:
            key, value = (heads.repeat_interleave(self.kv_repeats, dim=1) for heads in (key, value))
            query, key, value = map(self._whole_row, (query, key, value))
        attended = self.kernel(query, key, value, segments)
        return (self._own_tokens(attended) if self.ranks > 1 else attended).flatten(1)

    def _whole_row(self, heads: Tensor) -> Tensor:
        by_rank = torch.cat(heads.chunk(self.ranks, dim=1))
        return all_to_all(parallel_state.get_context_parallel_group(), by_rank)

    def _own_tokens(self, heads: Tensor) -> Tensor:
        by_rank = all_to_all(parallel_state.get_context_parallel_group(), heads.contiguous())
        return torch.cat(by_rank.chunk(self.ranks), dim=1)
