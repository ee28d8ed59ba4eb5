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
from megatron_ext.ops.rope import rotation

LONG_DOCUMENT = 2048
"""From this length, a document is worth an attention call of its own on a GPU."""


def to_device(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    return tensor.pin_memory().to(device(), non_blocking=True) if torch.cuda.is_available() else tensor


@dataclass(frozen=True)
class Run:
    """Neighbouring documents that share an attention call: short ones, or long ones of one length."""

    tokens: int
    longest: int
    starts: Tensor

    @property
    def is_long(self) -> bool:
        return self.longest >= LONG_DOCUMENT


@dataclass
class Segments(PackedSeqParams):
    """Megatron hands its PackedSeqParams down to attention, also when it recomputes a layer."""

    edges: list[int] = field(default_factory=list)
    rotations: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @cached_property
    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.edges)]

    @cached_property
    def runs(self) -> list[Run]:
        groups = (list(run) for _, run in groupby(self.lengths, lambda length: length * (length >= LONG_DOCUMENT)))
        return [Run(sum(run), max(run), to_device(np.cumsum([0, *run], dtype=np.int32))) for run in groups]


def make_segments(edges: np.ndarray, architecture: Architecture, own: slice) -> Segments:
    """Rotations are for `own`, the tokens of this context-parallel rank."""
    lengths = np.diff(edges)
    positions = to_device((np.arange(edges[-1]) - np.repeat(edges[:-1], lengths))[own])
    own_length = to_device(np.repeat(lengths, lengths)[own])
    starts, longest = to_device(edges.astype(np.int32)), int(lengths.max())
    rotations = {
        kind: rotation(rope, architecture.head_dim, positions, own_length) for kind, rope in architecture.ropes.items()
    }
    described = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_seqlen_q": longest, "max_seqlen_kv": longest}
    return Segments(qkv_format="thd", edges=edges.tolist(), rotations=rotations, **described)
