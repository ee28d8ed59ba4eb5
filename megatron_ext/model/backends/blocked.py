"""Attention in bf16 on a CPU, as plain matrix products: torch's fused kernel there is three times as slow."""

import torch
from torch import Tensor

BLOCK = 128
LENGTHS = range(256, 1025)
"""Below, each new shape costs more to set up than it saves. Above, the kept probabilities take too much memory."""


def attend_block(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """The last queries of a document, over all its keys so far."""
    heads, count, size = query.shape
    places, grouped = torch.arange(key.shape[1]), query.reshape(len(key), -1, size)
    behind = places[-count:, None] - places
    mask = query.new_zeros(behind.shape).masked_fill_((behind < 0) | (behind >= (window or len(places))), -torch.inf)
    mask, scale = mask.repeat(heads // len(key), 1), size**-0.5
    # Each row's largest score is taken off inside the product, before rounding, so the scores that count stay exact.
    top = torch.baddbmm(mask, grouped.detach(), key.detach().mT, alpha=scale).amax(-1, keepdim=True)
    shares = torch.baddbmm(mask - top, grouped, key.mT, alpha=scale).softmax(-1)
    return (shares @ value).view(query.shape)


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """One document, as [heads, tokens, head_dim]."""
    blocks = enumerate(query.split(BLOCK, dim=1), 1)
    return torch.cat(
        [attend_block(own, key[:, : n * BLOCK], value[:, : n * BLOCK], window) for n, own in blocks], dim=1
    )
