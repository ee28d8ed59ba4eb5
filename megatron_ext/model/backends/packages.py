"""The `AttentionKernel`s of optional packages. Each imports its package when it is first called."""

import functools
from typing import Any

import torch
from torch import Tensor

from megatron_ext.model.packed_seq import PackedSeqInfo


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def cudnn_frontend(query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo, window: int | None) -> Tensor:
    import cudnn

    # It builds a graph for each number of documents and each longest length. So both are rounded up, the former with
    # empty documents.
    num_documents = len(packed_seq.seqlens)
    empty_documents = packed_seq.cu_seqlens_q[-1:].expand(next_power_of_two(num_documents) - num_documents)
    cu_seqlens = torch.cat([packed_seq.cu_seqlens_q, empty_documents])
    max_seqlen = min(next_power_of_two(packed_seq.max_seqlen_q), len(query))
    output, _ = cudnn.sdpa_torch(
        query,
        key,
        value,
        is_causal=True,
        # Unlike the others' left bound, this one counts the current token.
        window_left=window or -1,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_kv=max_seqlen,
        # Its backward pass needs this.
        return_lse=True,
    )
    return output


def flash_arguments(packed_seq: PackedSeqInfo) -> dict[str, Any]:
    return {
        "cu_seqlens_q": packed_seq.cu_seqlens_q,
        "cu_seqlens_k": packed_seq.cu_seqlens_q,
        "max_seqlen_q": packed_seq.max_seqlen_q,
        "max_seqlen_k": packed_seq.max_seqlen_q,
        "causal": True,
    }


def flash_3(query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo, window: int | None) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    window_size = (window - 1, 0) if window else (-1, -1)
    output = flash_attn_varlen_func(query, key, value, **flash_arguments(packed_seq), window_size=window_size)
    # Early releases return the log-sum-exp too.
    return output[0] if isinstance(output, tuple) else output


def flash_4(query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo, window: int | None) -> Tensor:
    from flash_attn.cute import flash_attn_varlen_func

    window_size = (window - 1, 0) if window else (None, None)
    output, _ = flash_attn_varlen_func(query, key, value, **flash_arguments(packed_seq), window_size=window_size)
    return output


@functools.cache
def te_module(heads: int, kv_heads: int, head_dim: int, window: int | None) -> Any:
    """It has no weights, so all layers of one shape share it."""
    from transformer_engine.pytorch import DotProductAttention

    return DotProductAttention(
        heads,
        head_dim,
        num_gqa_groups=kv_heads,
        qkv_format="thd",
        attn_mask_type="padding_causal",
        window_size=(window - 1 if window else -1, 0),
    )


def transformer_engine(
    query: Tensor, key: Tensor, value: Tensor, packed_seq: PackedSeqInfo, window: int | None
) -> Tensor:
    _, heads, head_dim = query.shape
    output = te_module(heads, key.shape[1], head_dim, window)(
        *(states.contiguous() for states in (query, key, value)),
        cu_seqlens_q=packed_seq.cu_seqlens_q,
        cu_seqlens_kv=packed_seq.cu_seqlens_q,
        max_seqlen_q=packed_seq.max_seqlen_q,
        max_seqlen_kv=packed_seq.max_seqlen_q,
    )
    return output.view(query.shape)
