"""Rotary position embeddings. They are computed in fp32 whatever the model's precision, as in transformers.

Megatron's have no LongRoPE and one table for all layers, and without Transformer Engine they rotate in bf16.
"""

import math

import torch
from torch import Tensor

from megatron_ext.config.rope_config import ORIGINAL, RopeParameters, attention_scaling, rotary_dim

CosSin = tuple[Tensor, Tensor]
"""RoPE's cosines and sines, each [tokens, rotary_dim / 2]."""


def yarn_ramp(rope: RopeParameters, head_dim: int) -> Tensor:
    """Returns how far YaRN interpolates each frequency, [rotary_dim / 2]: 0 for the high ones, and 1 for the low."""
    dim = rotary_dim(rope, head_dim)

    def correction_dim(rotations: float) -> float:
        """Returns the index of the frequency that turns this many times over the original length."""
        return dim * math.log(rope[ORIGINAL] / (rotations * 2 * math.pi)) / (2 * math.log(rope["rope_theta"]))

    low = max(math.floor(correction_dim(rope.get("beta_fast", 32))), 0)
    high = min(math.ceil(correction_dim(rope.get("beta_slow", 1))), dim - 1)
    return ((torch.arange(dim // 2) - low) / (high - low or 1e-3)).clamp(0, 1)


def compute_inv_freq(rope: RopeParameters, head_dim: int, use_long_factor: bool) -> Tensor:
    """Returns the scaled inverse frequencies, [rotary_dim / 2]. `use_long_factor` matters only to LongRoPE."""
    dim = rotary_dim(rope, head_dim)
    theta_powers = rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    inv_freq = 1 / theta_powers
    match rope["rope_type"]:
        case "linear":
            return inv_freq / rope["factor"]
        case "yarn":
            extrapolation = 1 - yarn_ramp(rope, head_dim)
            return 1 / (rope["factor"] * theta_powers) * (1 - extrapolation) + inv_freq * extrapolation
        case "llama3":
            low = rope["low_freq_factor"]
            high = rope["high_freq_factor"]
            wavelength = 2 * math.pi / inv_freq
            smooth = ((rope[ORIGINAL] / wavelength - low) / (high - low)).clamp(0, 1)
            return (1 - smooth) * inv_freq / rope["factor"] + smooth * inv_freq
        case "longrope":
            factors = rope["long_factor"] if use_long_factor else rope["short_factor"]
            return 1 / (torch.tensor(factors, dtype=torch.float32) * theta_powers)
    return inv_freq


def rope_cos_sin(rope: RopeParameters, head_dim: int, position_ids: Tensor, document_lengths: Tensor) -> CosSin:
    """Returns RoPE's cosines and sines, each [tokens, rotary_dim / 2].

    Both arguments are [tokens]. `document_lengths` holds the length of each token's document: LongRoPE picks its
    factors by it, as it would for that document served alone.
    """
    device = position_ids.device
    inv_freq = compute_inv_freq(rope, head_dim, use_long_factor=False).to(device, non_blocking=True)
    if rope["rope_type"] == "longrope":
        long_inv_freq = compute_inv_freq(rope, head_dim, use_long_factor=True).to(device, non_blocking=True)
        inv_freq = torch.where(document_lengths[:, None] > rope[ORIGINAL], long_inv_freq, inv_freq)
    angles = position_ids[:, None].float() * inv_freq
    return angles.cos() * attention_scaling(rope), angles.sin() * attention_scaling(rope)


def apply_rope(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates queries or keys, [tokens, heads, head_dim], in fp32.

    Element i of a head pairs with i + rotary_dim / 2. The elements from `rotary_dim` on stay as they are.
    """
    dim = 2 * cos.shape[1]
    if dim < states.shape[-1]:
        return torch.cat([apply_rope(states[..., :dim], cos, sin), states[..., dim:]], dim=-1)
    first, second = states.float().chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(states.dtype)
