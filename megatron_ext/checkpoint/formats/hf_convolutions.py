"""Gated DeltaNet's convolutions in Hugging Face files.

Released files and exports have one for the queries, one for the keys and one for the values. transformers joins them as
it loads. It saves them joined, or cut into equal thirds under the same three names. So only their concatenation counts.
"""

import re
from collections.abc import Mapping

from megatron_ext.checkpoint.formats.megatron_names import RowRange
from megatron_ext.config.sizes import Shape

CONVOLUTION = re.compile(r"(?<=\.linear_attn\.)([qkv]_)?conv1d(?=\.weight$)")
MODULES = ("q_conv1d", "k_conv1d", "v_conv1d", "conv1d")


def joined_shapes(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Returns the same shapes, with each layer's convolutions as one."""
    joined: dict[str, Shape] = {}
    for name, shape in shapes.items():
        joined_name = CONVOLUTION.sub("conv1d", name)
        earlier = joined.get(joined_name)
        joined[joined_name] = (earlier[0] + shape[0], *shape[1:]) if earlier and earlier[1:] == shape[1:] else shape
    return joined


def parts_of(name: str, shapes: Mapping[str, Shape]) -> dict[str, range]:
    """Returns the rows of the joined convolution that each tensor holds, for the layer that has `name`."""
    parts = {}
    start = 0
    for part in (CONVOLUTION.sub(module, name) for module in MODULES):
        if part in shapes:
            parts[part] = range(start, start + shapes[part][0])
            start = parts[part].stop
    return parts


def rows_in_files(rows: RowRange, exported: Mapping[str, Shape], stored: Mapping[str, Shape]) -> list[RowRange]:
    """Returns where rows of an export's tensor lie among the `stored` tensors. Only a convolution's may differ."""
    if not CONVOLUTION.search(rows.name):
        return [rows]
    wanted = parts_of(rows.name, exported)[rows.name][rows.start : rows.start + rows.count]
    found = []
    for name, held in parts_of(rows.name, stored).items():
        if overlap := range(max(wanted.start, held.start), min(wanted.stop, held.stop)):
            found.append(RowRange(name, overlap.start - held.start, len(overlap)))
    return found
