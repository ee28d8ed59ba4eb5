"""What attention needs to know of a row: where documents start, and each token's rotation. Nothing is length²."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_ext.config.architecture import Architecture
from megatron_ext.model.parallel import device
from megatron_ext.ops.rope import rope_cos_sin

LONG_DOCUMENT = 2048
"""From this length, a document is worth an attention call of its own on a GPU."""


def to_device(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    return tensor.pin_memory().to(device(), non_blocking=True) if torch.cuda.is_available() else tensor


@dataclass(frozen=True)
class AttentionChunk:
    """Neighbouring documents that share an attention call: short ones, or long ones of one length."""

    tokens: int
    longest: int
    starts: Tensor

    @property
    def is_long(self) -> bool:
        return self.longest >= LONG_DOCUMENT


@dataclass
class PackedSeqInfo(PackedSeqParams):
    """Megatron hands its PackedSeqParams down to attention, also when it recomputes a layer."""

    cu_seqlens: list[int] = field(default_factory=list)
    rotations: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @cached_property
    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.cu_seqlens)]

    @cached_property
    def runs(self) -> list[AttentionChunk]:
        groups = (list(run) for _, run in groupby(self.lengths, lambda length: length * (length >= LONG_DOCUMENT)))
        return [AttentionChunk(sum(run), max(run), to_device(np.cumsum([0, *run], dtype=np.int32))) for run in groups]


def make_segments(cu_seqlens: np.ndarray, architecture: Architecture, own: slice) -> PackedSeqInfo:
    """Rotations are for `own`, the tokens of this context-parallel rank."""
    lengths = np.diff(cu_seqlens)
    positions = to_device((np.arange(cu_seqlens[-1]) - np.repeat(cu_seqlens[:-1], lengths))[own])
    own_length = to_device(np.repeat(lengths, lengths)[own])
    starts, longest = to_device(cu_seqlens.astype(np.int32)), int(lengths.max())
    rotations = {
        kind: rope_cos_sin(rope, architecture.head_dim, positions, own_length)
        for kind, rope in architecture.ropes.items()
    }
    described = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_seqlen_q": longest, "max_seqlen_kv": longest}
    return PackedSeqInfo(qkv_format="thd", cu_seqlens=cu_seqlens.tolist(), rotations=rotations, **described)
