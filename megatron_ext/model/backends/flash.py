"""Attention in bf16 on a GPU: cuDNN for long documents, and variable-length flash attention for the rest.

On Hopper, cuDNN's kernel is the faster by far, but torch gives it no `cu_seqlens`. So a long document goes to it alone.
cuDNN builds a kernel for each length, so the document is padded to one of a few; under a causal mask, padding at the
end changes nothing before it. Queries, keys, values and outputs are [tokens, heads, head_dim].
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from megatron_ext.model.packed_seq import AttentionChunk, PackedSeqInfo

LENGTHS_PER_DOUBLING = 8


def padded_length(seqlen: int) -> int:
    """Rounds a length up to one of LENGTHS_PER_DOUBLING values between one power of two and the next."""
    multiple = max((1 << (seqlen.bit_length() - 1)) // LENGTHS_PER_DOUBLING, 1)
    return -(-seqlen // multiple) * multiple


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, seqlen: int) -> Tensor:
    """Returns full causal attention over documents that all have `seqlen` tokens, computed as one batch."""
    inputs = [states.unflatten(0, (-1, seqlen)) for states in (query, key, value)]
    if padding := padded_length(seqlen) - seqlen:
        inputs = [pad(states, (0, 0, 0, 0, 0, padding)) for states in inputs]
    query, key, value = (states.transpose(1, 2) for states in inputs)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)
    return (output[:, :seqlen] if padding else output).flatten(0, 1)


def attend_chunk(query: Tensor, key: Tensor, value: Tensor, chunk: AttentionChunk, window: int | None) -> Tensor:
    """Returns the attention output of one chunk's documents, from the kernel that suits them."""
    if chunk.is_long and (not window or chunk.max_seqlen <= window):
        return cudnn_attention(query, key, value, chunk.max_seqlen)
    # The kernel's left bound leaves out the current token, and -1 means none.
    window_size = (window - 1 if window else -1, 0)
    cu_seqlens = chunk.cu_seqlens
    max_seqlen = chunk.max_seqlen
    output = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, window_size=window_size)
    assert isinstance(output, Tensor)
    return output


def flash_attention(query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo, window: int | None) -> Tensor:
    """Returns causal attention within each document of a packed sequence."""
    chunks = packed_seq.chunks
    if len(chunks) == 1:
        return attend_chunk(query, key, value, chunks[0], window)
    queries, keys, values = (states.split([chunk.num_tokens for chunk in chunks]) for states in (query, key, value))
    return torch.cat([attend_chunk(*inputs, window) for inputs in zip(queries, keys, values, chunks, strict=True)])
