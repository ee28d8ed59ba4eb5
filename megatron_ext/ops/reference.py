"""The plainest fp32 model that we can write, to check the real kernels against on the user's own hardware."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import silu

from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture
from megatron_ext.ops.rope import apply_rope, rope_cos_sin


def awkward_tensors(architecture: Architecture, seed: int = 0) -> dict[str, Tensor]:
    """Gains away from 1, and attention far from uniform, so that a wrong mask, norm or rotation shows."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in architecture.shapes().items():
        drawn = torch.randn(shape, generator=generator)
        tensors[name] = 1 + 0.3 * drawn if len(shape) == 1 else drawn * 1.2 / shape[1] ** 0.5
    return tensors


def reference_logits(architecture: Architecture, tensors: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
    """For one document."""
    positions, family = torch.arange(len(tokens)), architecture.family

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + architecture.norm_eps) * gain

    def weight(name: str) -> Tensor:
        return tensors[f"model.layers.{layer}.{name}.weight"]

    def heads(x: Tensor, side: str) -> Tensor:
        flat = x @ weight(f"self_attn.{side}_proj").T
        if side != "v" and family.qk_norm != "none":
            gain = weight(f"self_attn.{side}_norm")
            flat = norm(flat.view(len(x), -1, len(gain)), gain)
        split = flat.view(len(x), -1, architecture.head_dim)
        return split.repeat_interleave(architecture.heads // split.shape[1], dim=1)

    def attention(x: Tensor) -> Tensor:
        rope = architecture.ropes[architecture.layer_types[layer]]
        table = rope_cos_sin(rope, architecture.head_dim, positions, torch.full_like(positions, len(tokens)))
        scores = torch.einsum("qhd,khd->hqk", apply_rope(heads(x, "q"), *table), apply_rope(heads(x, "k"), *table))
        behind = positions[:, None] - positions
        unseen = (behind < 0) | (behind >= (architecture.window_of(layer) or len(tokens)))
        shares = (scores / architecture.head_dim**0.5).masked_fill(unseen, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", shares, heads(x, "v")).flatten(1) @ weight("self_attn.o_proj").T

    def feed_forward(x: Tensor) -> Tensor:
        return (silu(x @ weight("mlp.gate_proj").T) * (x @ weight("mlp.up_proj").T)) @ weight("mlp.down_proj").T

    x = tensors[EMBEDDING][tokens]
    for layer in range(architecture.layers):  # noqa: B007 (the functions above read it)
        if family.norm_after:
            x = x + norm(attention(x), weight("post_attention_layernorm"))
            x = x + norm(feed_forward(x), weight("post_feedforward_layernorm"))
        else:
            x = x + attention(norm(x, weight("input_layernorm")))
            x = x + feed_forward(norm(x, weight("post_attention_layernorm")))
    return norm(x, tensors[FINAL_NORM]) @ tensors[EMBEDDING if architecture.tied else HEAD].T
