"""Attention in bf16 on a GPU: cuDNN for long documents, and variable-length flash attention for the rest.

On Hopper, cuDNN's kernel is the faster by far, but torch gives it no document boundaries. So a long document goes to it
alone. cuDNN builds a kernel for each length, so the document is padded to one of a few; under a causal mask, padding at
the end changes nothing before it.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from megatron_ext.model.packed_seq import AttentionChunk, PackedSeqInfo

LENGTHS_TO_AN_OCTAVE = 8


def padded_length(length: int) -> int:
    unit = max((1 << (length.bit_length() - 1)) // LENGTHS_TO_AN_OCTAVE, 1)
    return -(-length // unit) * unit


def equal_documents(query: Tensor, key: Tensor, value: Tensor, length: int) -> Tensor:
    inputs = [heads.unflatten(0, (-1, length)) for heads in (query, key, value)]
    if spare := padded_length(length) - length:
        inputs = [pad(heads, (0, 0, 0, 0, 0, spare)) for heads in inputs]
    query, key, value = (heads.transpose(1, 2) for heads in inputs)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        attended = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)
    return (attended[:, :length] if spare else attended).flatten(0, 1)


def attend_run(query: Tensor, key: Tensor, value: Tensor, run: AttentionChunk, window: int | None) -> Tensor:
    if run.is_long and run.longest <= (window or run.longest):
        return equal_documents(query, key, value, run.longest)
    # The kernel's left bound leaves out the current token.
    reach = (window - 1 if window else -1, 0)
    attended = varlen_attn(query, key, value, run.starts, run.starts, run.longest, run.longest, window_size=reach)
    assert isinstance(attended, Tensor)
    return attended


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: PackedSeqInfo, window: int | None) -> Tensor:
    if len(runs := segments.runs) == 1:
        return attend_run(query, key, value, runs[0], window)
    queries, keys, values = (heads.split([run.tokens for run in runs]) for heads in (query, key, value))
    return torch.cat([attend_run(*inputs, window) for inputs in zip(queries, keys, values, runs, strict=True)])
