"""Rotation tables. They are computed in fp32 whatever the model's precision, as transformers computes them."""

import math

import torch
from torch import Tensor

from megatron_ext.config.rope_config import ORIGINAL
from midtrain_common.files import Json


def yarn_share(rope: Json, head_dim: int) -> Tensor:
    """For each frequency, how far it is interpolated: 0 for the fast ones, 1 for the slow."""

    def pair_with(turns: float) -> float:
        return head_dim * math.log(rope[ORIGINAL] / (turns * 2 * math.pi)) / (2 * math.log(rope["rope_theta"]))

    low = max(math.floor(pair_with(rope.get("beta_fast", 32))), 0)
    high = min(math.ceil(pair_with(rope.get("beta_slow", 1))), head_dim - 1)
    return ((torch.arange(head_dim // 2) - low) / (high - low or 1e-3)).clamp(0, 1)


def frequencies(rope: Json, head_dim: int, long: bool) -> Tensor:
    periods = rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    plain = 1 / periods
    match rope["rope_type"]:
        case "linear":
            return plain / rope["factor"]
        case "yarn":
            kept = 1 - yarn_share(rope, head_dim)
            return 1 / (rope["factor"] * periods) * (1 - kept) + plain * kept
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((rope[ORIGINAL] / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * plain / rope["factor"] + kept * plain
        case "longrope":
            return 1 / (torch.tensor(rope["long_factor" if long else "short_factor"], dtype=torch.float32) * periods)
    return plain


def attention_scaling(rope: Json) -> float:
    if "attention_factor" in rope:
        return rope["attention_factor"]
    match rope["rope_type"]:
        case "yarn":
            return 1 + 0.1 * math.log(rope["factor"])
        case "longrope":
            return math.sqrt(1 + math.log(rope["factor"]) / math.log(rope[ORIGINAL]))
    return 1.0


def rope_cos_sin(rope: Json, head_dim: int, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [tokens, head_dim / 2].

    `lengths` holds the length of each token's document. LongRoPE picks its factors by it, as it would for that
    document served alone.
    """
    speeds = frequencies(rope, head_dim, long=False).to(positions.device, non_blocking=True)
    if rope["rope_type"] == "longrope":
        long_speeds = frequencies(rope, head_dim, long=True).to(positions.device, non_blocking=True)
        speeds = torch.where(lengths[:, None] > rope[ORIGINAL], long_speeds, speeds)
    angles = positions[:, None].float() * speeds
    return angles.cos() * attention_scaling(rope), angles.sin() * attention_scaling(rope)


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [tokens, heads, head_dim], in fp32."""
    first, second = heads.float().chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
