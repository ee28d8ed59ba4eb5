"""What attention needs to know of a row: where documents start, and each token's rotation. Nothing is length²."""

from dataclasses import dataclass, field

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_ext.architecture import Architecture
from megatron_ext.model.world import device
from megatron_ext.rope import rotation


def to_device(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device(), non_blocking=True) if torch.cuda.is_available() else tensor


@dataclass
class Segments(PackedSeqParams):
    """Megatron hands its PackedSeqParams down to attention, also when it recomputes a layer."""

    edges: list[int] = field(default_factory=list)
    rotations: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)


def make_segments(edges: np.ndarray, architecture: Architecture) -> Segments:
    lengths = np.diff(edges)
    positions = to_device(np.arange(edges[-1]) - np.repeat(edges[:-1], lengths))
    own_length = to_device(np.repeat(lengths, lengths))
    starts, longest = to_device(edges.astype(np.int32)), int(lengths.max())
    rotations = {
        kind: rotation(rope, architecture.head_dim, positions, own_length) for kind, rope in architecture.ropes.items()
    }
    described = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_seqlen_q": longest, "max_seqlen_kv": longest}
    return Segments(qkv_format="thd", edges=edges.tolist(), rotations=rotations, **described)
