"""FlexAttention, with one block mask for the causal order, the documents and the window.

All three come down to one number for each query: the first key that it sees. The mask's blocks are worked out from
those on the host, since torch's `create_block_mask` would evaluate the mask for every pair of tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from megatron_ext.model.packed_seq import PackedSeqInfo, to_device

BLOCK = 128


def first_keys(cu_seqlens: list[int], window: int | None) -> np.ndarray:
    """Returns the first key that each query sees. One more document pads the queries to whole blocks."""
    boundaries = np.array([*cu_seqlens, -(-cu_seqlens[-1] // BLOCK) * BLOCK])
    document_starts = np.repeat(boundaries[:-1], np.diff(boundaries))
    return np.maximum(document_starts, np.arange(boundaries[-1]) - window + 1) if window else document_starts


def block_lists(is_listed: np.ndarray) -> tuple[Tensor, Tensor]:
    """Turns [query blocks, key blocks] into `BlockMask`'s form: each row's count, and its listed blocks first."""
    counts = is_listed.sum(1, dtype=np.int32)
    indices = np.argsort(~is_listed, axis=1, kind="stable").astype(np.int32)
    return to_device(counts[None, None]), to_device(indices[None, None])


def block_mask(cu_seqlens: list[int], window: int | None) -> BlockMask:
    first_key = first_keys(cu_seqlens, window)
    starts = np.arange(0, len(first_key), BLOCK)
    # `first_key` never falls, so a block's first query sees furthest back, and its last query least far.
    is_seen = (starts <= starts[:, None]) & (starts + BLOCK > first_key[starts, None])
    is_full = (starts < starts[:, None]) & (starts >= first_key[starts + BLOCK - 1, None])
    first_key_on_device = to_device(first_key.astype(np.int32))

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_key_on_device[query])

    return BlockMask.from_kv_blocks(*block_lists(is_seen & ~is_full), *block_lists(is_full), BLOCK, sees)


@functools.cache
def compiled_kernel() -> Callable[..., Any]:
    # Uncompiled, it would hold every score. With `fullgraph`, torch raises where it would fall back to that.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def attend(query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo, window: int | None) -> Tensor:
    if window not in packed_seq.block_masks:
        packed_seq.block_masks[window] = block_mask(packed_seq.cu_seqlens, window)
    inputs = [query, key, value]
    if padding := -len(query) % BLOCK:
        inputs = [pad(states, (0, 0, 0, 0, 0, padding)) for states in inputs]
    inputs = [states.transpose(0, 1)[None] for states in inputs]
    output = compiled_kernel()(*inputs, block_mask=packed_seq.block_masks[window], enable_gqa=True)
    return output[0].transpose(0, 1)[: len(query)]
