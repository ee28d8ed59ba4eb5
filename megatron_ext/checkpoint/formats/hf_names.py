"""The tensors of a family's Hugging Face files, in terms of those that midtrain reads and writes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from megatron_ext.checkpoint.formats.megatron_names import ParamMapping, map_param, param_mappings
from megatron_ext.config.architecture import Architecture, layer_prefix
from megatron_ext.config.sizes import Shape

FUSED_EXPERTS = {"linear_fc1": "mlp.experts.gate_up_proj", "linear_fc2": "mlp.experts.down_proj"}
"""transformers 5 holds a layer's experts in these two tensors, which are laid out as Megatron's are."""


def has_fused_experts(names: Iterable[str]) -> bool:
    """Whether tensors of these names hold all experts together. Published files, and exports, hold each by itself."""
    return any(name.endswith(tuple(FUSED_EXPERTS.values())) for name in names)


def fused_expert_mappings(architecture: Architecture) -> list[ParamMapping]:
    return [
        replace(mapping, key=layer_prefix(mapping.layer) + FUSED_EXPERTS[mapping.key.split(".")[-2]])
        for mapping in param_mappings(architecture)
        if mapping.layer is not None and mapping.num_experts
    ]


def stored_mappings(architecture: Architecture, fused_experts: bool = False) -> list[ParamMapping]:
    """Returns each tensor of an export, in its order. A mapping's `key` is the tensor's name in the files.

    Most are one of `architecture.shapes()` as it is. A family may rename them, and fuse some, as Megatron does.
    """
    spec = architecture.spec
    parts_by_stored_name: dict[str, dict[str, Shape]] = defaultdict(dict)
    experts = fused_expert_mappings(architecture) if fused_experts else []
    expert_names = {part.name for mapping in experts for part in mapping.parts}
    for name, shape in architecture.shapes().items():
        if name not in expert_names:
            parts_by_stored_name[spec.stored_name(name)][name] = shape
    return experts + [
        map_param(stored_name, None, parts, "none", spec.stored_groups(architecture, stored_name))
        for stored_name, parts in parts_by_stored_name.items()
    ]


def stored_shapes(architecture: Architecture, fused_experts: bool = False) -> dict[str, Shape]:
    """Returns the shape of each tensor of an export, by its name in the files."""
    return {
        mapping.key: (*mapping.stored_rows(mapping.num_rows), *mapping.row_shape)
        for mapping in stored_mappings(architecture, fused_experts)
    }
