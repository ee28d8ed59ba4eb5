"""What attention needs to know of a packed sequence: `cu_seqlens`, and each token's RoPE."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from megatron_ext.config.architecture import Architecture
from megatron_ext.model.parallel import current_device
from megatron_ext.ops.rope import CosSin, rope_cos_sin

LONG_DOCUMENT = 2048
"""From this length, a document is worth an attention call of its own on a GPU."""


def to_device(array: np.ndarray) -> Tensor:
    """Returns the array as a tensor on this rank's device. The host does not wait for the copy."""
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    return tensor.pin_memory().to(current_device(), non_blocking=True) if torch.cuda.is_available() else tensor


@dataclass(frozen=True)
class AttentionChunk:
    """Neighbouring documents that share one attention call on a GPU: short ones, or long ones of one length."""

    num_tokens: int
    max_seqlen: int
    cu_seqlens: Tensor
    """[documents + 1] in int32, counted from the chunk's first token."""

    @property
    def is_long(self) -> bool:
        return self.max_seqlen >= LONG_DOCUMENT


@dataclass
class PackedSeqInfo(PackedSeqParams):
    """Megatron's `PackedSeqParams` with more fields. Megatron passes it to attention, also when recomputing."""

    cu_seqlens: list[int] = field(default_factory=list)
    """`cu_seqlens_q` on the host, so that reading it does not wait for the device."""
    cos_sin_by_layer_type: dict[str, CosSin] = field(default_factory=dict)
    block_masks: dict[int | None, BlockMask] = field(default_factory=dict)
    """FlexAttention's, by window. The first layer that needs one builds it."""

    @cached_property
    def seqlens(self) -> list[int]:
        return [end - start for start, end in pairwise(self.cu_seqlens)]

    @cached_property
    def chunks(self) -> list[AttentionChunk]:
        chunks = []
        for _, group in groupby(self.seqlens, key=lambda seqlen: seqlen if seqlen >= LONG_DOCUMENT else "short"):
            seqlens = list(group)
            cu_seqlens = to_device(np.cumsum([0, *seqlens], dtype=np.int32))
            chunks.append(AttentionChunk(sum(seqlens), max(seqlens), cu_seqlens))
        return chunks


def make_packed_seq_info(cu_seqlens: np.ndarray, architecture: Architecture, cp_slice: slice) -> PackedSeqInfo:
    """Describes a whole packed sequence. RoPE covers only `cp_slice`, the tokens of this context-parallel rank.

    Positions restart at 0 in each document.
    """
    seqlens = np.diff(cu_seqlens)
    position_ids = to_device((np.arange(cu_seqlens[-1]) - np.repeat(cu_seqlens[:-1], seqlens))[cp_slice])
    document_lengths = to_device(np.repeat(seqlens, seqlens)[cp_slice])
    device_cu_seqlens = to_device(cu_seqlens.astype(np.int32))
    max_seqlen = int(seqlens.max())
    return PackedSeqInfo(
        qkv_format="thd",
        cu_seqlens_q=device_cu_seqlens,
        cu_seqlens_kv=device_cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_kv=max_seqlen,
        cu_seqlens=cu_seqlens.tolist(),
        cos_sin_by_layer_type={
            layer_type: rope_cos_sin(rope, architecture.head_dim, position_ids, document_lengths)
            for layer_type, rope in architecture.ropes.items()
        },
    )
