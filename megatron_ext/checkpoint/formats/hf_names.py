"""The tensors of a family's Hugging Face files, in terms of those that midtrain reads and writes."""

from collections import defaultdict

from megatron_ext.checkpoint.formats.megatron_names import ParamMapping, map_param
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.sizes import Shape


def stored_mappings(architecture: Architecture) -> list[ParamMapping]:
    """Returns each tensor of an export, in its order. A mapping's `key` is the tensor's name in the files.

    Most are one of `architecture.shapes()` as it is. A family may rename them, and fuse some, as Megatron does.
    """
    spec = architecture.spec
    parts_by_stored_name: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in architecture.shapes().items():
        parts_by_stored_name[spec.stored_name(name)][name] = shape
    return [
        map_param(stored_name, None, parts, "none", spec.stored_groups(architecture, stored_name))
        for stored_name, parts in parts_by_stored_name.items()
    ]


def stored_shapes(architecture: Architecture) -> dict[str, Shape]:
    """Returns the shape of each tensor of an export, by its name in the files."""
    return {mapping.key: (mapping.num_rows, *mapping.row_shape) for mapping in stored_mappings(architecture)}
