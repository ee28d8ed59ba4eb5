"""A plain fp32 model with no fused kernel and no parallelism, which the kernel check compares the real one with."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM, FINAL_NORM_BIAS, HEAD, Architecture, layer_prefix
from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.ops.reference_delta_net import gated_delta_net
from megatron_ext.ops.rope import apply_rope, rope_cos_sin


def sensitive_state_dict(architecture: Architecture) -> dict[str, Tensor]:
    """Returns random weights, by Hugging Face name, under which a wrong mask, norm or RoPE changes the result.

    Norm weights are far from 1, biases are far from 0, attention is far from uniform, and a recurrent state lasts.
    """
    rng = torch.Generator().manual_seed(0)
    state_dict = {}
    for name, shape in architecture.shapes().items():
        noise = torch.randn(shape, generator=rng)
        if initial := architecture.spec.initial_vector(architecture.config, name, shape[0]):
            state_dict[name] = torch.tensor(initial)
        elif len(shape) == 1:
            state_dict[name] = 0.3 * noise if name.endswith(".bias") else 1 + 0.3 * noise
        else:
            state_dict[name] = noise * 1.2 / shape[-1] ** 0.5
    return state_dict


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes [tokens, features] over each run of `len(weight)` features."""
    runs = inputs.view(len(inputs), -1, len(weight))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)


def layer_norm(inputs: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Centres and normalizes [tokens, features] over all features."""
    return rms_norm(inputs - inputs.mean(-1, keepdim=True), weight, eps) + bias


@dataclass(frozen=True)
class PlainLayer:
    """The `ReferenceLayer` that a family writes its reference with: operations on the weights of one layer."""

    architecture: Architecture
    state_dict: Mapping[str, Tensor]
    layer: int

    def parameter(self, name: str) -> Tensor:
        return self.state_dict[layer_prefix(self.layer) + name]

    def linear(self, inputs: Tensor, module: str) -> Tensor:
        name = layer_prefix(self.layer) + module
        return linear(inputs, self.state_dict[f"{name}.weight"], self.state_dict.get(f"{name}.bias"))

    def rms_norm(self, inputs: Tensor, module: str) -> Tensor:
        weight = self.state_dict[f"{layer_prefix(self.layer)}{module}.weight"]
        return rms_norm(inputs, weight, self.architecture.norm_eps)

    def layer_norm(self, inputs: Tensor, module: str) -> Tensor:
        weight, bias = self.parameter(f"{module}.weight"), self.parameter(f"{module}.bias")
        return layer_norm(inputs, weight, bias, self.architecture.norm_eps)

    def swiglu_mlp(self, inputs: Tensor, module: str = "mlp") -> Tensor:
        gate = silu(self.linear(inputs, f"{module}.gate_proj"))
        return self.linear(gate * self.linear(inputs, f"{module}.up_proj"), f"{module}.down_proj")

    def mixture_of_experts(self, inputs: Tensor) -> Tensor:
        """Runs every expert on every token, and gives those that a token did not choose a weight of zero."""
        experts = self.architecture.experts
        assert experts
        probs = self.linear(inputs, "mlp.gate").softmax(-1)
        weights = probs * torch.zeros_like(probs).scatter(1, probs.topk(experts.top_k).indices, 1.0)
        if experts.renormalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        outputs = [self.swiglu_mlp(inputs, f"mlp.experts.{expert}") for expert in range(experts.num_experts)]
        return torch.einsum("te,eth->th", weights, torch.stack(outputs))

    def gated_delta_net(self, inputs: Tensor, module: str) -> Tensor:
        return gated_delta_net(self, inputs, module, DeltaNetSizes.of(self.architecture))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        architecture = self.architecture
        length = len(query)
        positions = torch.arange(length)
        query = self._query_heads(query)
        key = self._query_heads(key)
        if rope := architecture.rope_of(self.layer):
            cos, sin = rope_cos_sin(rope, architecture.head_dim, positions, torch.full_like(positions, length))
            query = apply_rope(query, cos, sin)
            key = apply_rope(key, cos, sin)
        scores = torch.einsum("qhd,khd->hqk", query, key) / architecture.head_dim**0.5
        distance = positions[:, None] - positions
        is_masked = (distance < 0) | (distance >= (architecture.window_of(self.layer) or length))
        probs = scores.masked_fill(is_masked, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", probs, self._query_heads(value)).flatten(1)

    def _query_heads(self, projected: Tensor) -> Tensor:
        """Returns [tokens, num_heads, head_dim], with each key-value head repeated for its query heads."""
        heads = projected.view(len(projected), -1, self.architecture.head_dim)
        return heads.repeat_interleave(self.architecture.num_heads // heads.shape[1], dim=1)


def reference_logits(architecture: Architecture, state_dict: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
    """Returns the logits, [tokens, vocab_size], of one document. `state_dict` has Hugging Face names."""
    hidden = state_dict[EMBEDDING][tokens]
    for layer in range(architecture.num_layers):
        hidden = architecture.spec_of(layer).reference_layer(PlainLayer(architecture, state_dict, layer), hidden)
    head = state_dict[EMBEDDING if architecture.tied_embeddings else HEAD]
    if architecture.spec.normalization == "LayerNorm":
        return layer_norm(hidden, state_dict[FINAL_NORM], state_dict[FINAL_NORM_BIAS], architecture.norm_eps) @ head.T
    return rms_norm(hidden, state_dict[FINAL_NORM], architecture.norm_eps) @ head.T
