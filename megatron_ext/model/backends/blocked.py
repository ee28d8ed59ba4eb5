"""Causal attention in bf16 on a CPU, as plain matrix products: torch's fused kernel there is three times as slow.

Queries are taken a block at a time, so that keys after the block's end, which are all masked, are never multiplied.
`TorchAttention` calls it for each document whose length is in `SEQLENS`.
"""

import torch
from torch import Tensor

QUERY_BLOCK = 128
SEQLENS = range(256, 1025)
"""The document lengths to use it for. For shorter ones, torch's set-up for each new matrix shape costs more than is
saved. For longer ones, the probabilities that are kept for the backward pass take too much memory."""


def attend_block(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """Returns the attention output of a block of queries, [heads, queries, head_dim].

    `key` and `value` are [kv_heads, keys, head_dim], and reach from the document's start to the block's last query.
    """
    num_heads, num_queries, head_dim = query.shape
    num_kv_heads, num_keys, _ = key.shape
    positions = torch.arange(num_keys)
    # The queries of all heads of one group become rows of one matrix.
    grouped = query.reshape(num_kv_heads, -1, head_dim)
    distance = positions[-num_queries:, None] - positions
    is_masked = (distance < 0) | (distance >= (window or num_keys))
    mask = query.new_zeros(distance.shape).masked_fill_(is_masked, -torch.inf).repeat(num_heads // num_kv_heads, 1)
    softmax_scale = head_dim**-0.5
    # bf16 rounds large scores coarsely. So a first product finds each row's largest, and the second subtracts it before
    # its result is rounded, which leaves the scores that dominate the softmax near zero.
    row_max = torch.baddbmm(mask, grouped.detach(), key.detach().mT, alpha=softmax_scale).amax(-1, keepdim=True)
    probs = torch.baddbmm(mask - row_max, grouped, key.mT, alpha=softmax_scale).softmax(-1)
    return (probs @ value).view(query.shape)


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """Returns the attention output of one document, [heads, tokens, head_dim] like `query`.

    `key` and `value` are [kv_heads, tokens, head_dim]. `window` is the sliding window in tokens, the query's own
    included, or None for full attention.
    """
    outputs = []
    for number, block in enumerate(query.split(QUERY_BLOCK, dim=1), 1):
        end = number * QUERY_BLOCK
        outputs.append(attend_block(block, key[:, :end], value[:, :end], window))
    return torch.cat(outputs, dim=1)
