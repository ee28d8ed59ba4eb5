"""Gated DeltaNet for the kernel check's plain model: one document at once, with no chunks and no recurrent state."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, rms_norm, silu, softplus

from megatron_ext.config.delta_net import L2_NORM_EPS, OUTPUT_NORM_EPS, DeltaNetSizes
from megatron_ext.config.families.base import ReferenceLayer


def gated_delta_net(layer: ReferenceLayer, inputs: Tensor, module: str, sizes: DeltaNetSizes) -> Tensor:
    """Applies the Gated DeltaNet named `module` to one document, [tokens, hidden_size].

    Each head has a state S, which starts at zero. Token t decays it, writes u = beta * (v - S k) to it as S += u k^T,
    and returns S q. So S is a sum of the earlier writes, and all of them solve one triangular system.
    """

    def convolved_heads(name: str, head_dim: int) -> Tensor:
        """Returns the queries, keys or values as [value heads, tokens, head_dim]."""
        weight = layer.parameter(f"{module}.{name}_conv1d.weight")
        channels = pad(layer.linear(inputs, f"{module}.{name}_proj").T, (sizes.conv_width - 1, 0))
        heads = silu(conv1d(channels, weight, groups=len(weight))).view(-1, head_dim, len(inputs)).mT
        return heads.repeat_interleave(sizes.value_heads // len(heads), dim=0)

    def unit_length(heads: Tensor) -> Tensor:
        return heads / (heads.square().sum(-1, keepdim=True) + L2_NORM_EPS).sqrt()

    query = unit_length(convolved_heads("q", sizes.key_dim)) / sizes.key_dim**0.5
    key = unit_length(convolved_heads("k", sizes.key_dim))
    value = convolved_heads("v", sizes.value_dim)
    beta = sizes.max_beta * layer.linear(inputs, f"{module}.b_proj").sigmoid().T[..., None]
    step = softplus(layer.linear(inputs, f"{module}.a_proj") + layer.parameter(f"{module}.dt_bias"))
    total_log_decay = (-layer.parameter(f"{module}.A_log").exp() * step).T.double().cumsum(1)
    decay = (total_log_decay[:, :, None] - total_log_decay[:, None]).float().tril().exp().tril()
    writes = torch.linalg.solve_triangular(beta * (key @ key.mT) * decay, beta * value, upper=False, unitriangular=True)
    readings = ((query @ key.mT * decay) @ writes).transpose(0, 1)
    normalized = rms_norm(readings, [sizes.value_dim], layer.parameter(f"{module}.o_norm.weight"), OUTPUT_NORM_EPS)
    return layer.linear(normalized.flatten(1) * silu(layer.linear(inputs, f"{module}.g_proj")), f"{module}.o_proj")
