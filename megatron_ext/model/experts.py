"""Megatron's `MoELayer`, with its all-to-all dispatcher and its grouped experts, on torch's grouped matrix product."""

from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn
from torch.nn import functional

from megatron_ext.model.packed_seq import to_device
from megatron_ext.model.parallel import current_device
from megatron_ext.model.routing import Router
from recipes.schema.training import ParallelConfig

GROUPED_MM_ALIGNMENT = 16
"""torch's `grouped_mm` takes only matrices whose rows are a multiple of this many bytes."""


class GroupedLinear(nn.Module):
    """One linear layer for each of this rank's experts, in the place of Transformer Engine's `GroupedLinear`.

    Without Transformer Engine, Megatron has only `SequentialMLP`, which calls one expert after another.
    Its weight is [experts * output_size, input_size]: one expert's rows after another's.
    """

    def __init__(self, num_experts: int, input_size: int, output_size: int, *, config: TransformerConfig, **_: Any):
        super().__init__()
        shape = (num_experts * output_size, input_size)
        self.weight = nn.Parameter(torch.empty(shape, device=current_device(), dtype=config.params_dtype))
        # With this attribute, Megatron sums the gradient, and shards Adam's state, over the ranks with these experts.
        vars(self.weight)["allreduce"] = False
        row_bytes = [size * config.params_dtype.itemsize for size in (input_size, output_size)]
        self.is_aligned = not any(size % GROUPED_MM_ALIGNMENT for size in row_bytes)

    def forward(self, inputs: Tensor, tokens_per_expert: list[int]) -> tuple[Tensor, None]:
        """Takes [tokens, input_size], sorted by expert. Returns [tokens, output_size], and None for the bias."""
        weights = self.weight.unflatten(0, (len(tokens_per_expert), -1)).mT
        if self.is_aligned and len(inputs):
            ends = to_device(np.cumsum(tokens_per_expert, dtype=np.int32))
            return functional.grouped_mm(inputs, weights, offs=ends), None
        groups = zip(inputs.split(tokens_per_expert), weights.unbind(), strict=True)
        return torch.cat([tokens @ weight for tokens, weight in groups]), None


class ExpertsLayer(MoELayer):
    """Megatron's layer, which here keeps nothing of a pass's graph.

    The dispatcher's reference to the routing weights closes a cycle through autograd that Python cannot collect. A rank
    would keep each job's whole model.
    """

    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Tensor:
        output = super().postprocess(output, shared_expert_output)
        self.token_dispatcher.probs = None
        return output


def moe_spec() -> Any:
    """Returns what builds a layer's router, dispatcher and experts."""
    # Despite its name, this class needs Transformer Engine only for FP8 and for its own linear layers.
    experts = partial(TEGroupedMLP, submodules=GroupedMLPSubmodules(GroupedLinear, GroupedLinear))
    return partial(ExpertsLayer, submodules=MoESubmodules(experts=experts, router=Router))


def moe_runtime_fields(layout: ParallelConfig, use_te: bool) -> dict[str, Any]:
    """Returns the fields of Megatron's `TransformerConfig` that say how experts are run."""
    return {
        "expert_model_parallel_size": layout.expert,
        # Experts are too narrow to split. Tensor-parallel ranks route their own tokens, as data-parallel ones do.
        "expert_tensor_parallel_size": 1,
        "moe_token_dispatcher_type": "alltoall",
        # In bf16, many of a token's logits would tie.
        "moe_router_dtype": "fp32",
        "moe_permute_fusion": use_te,
    }
