"""Megatron's parameters in terms of Hugging Face's tensors. One map serves loading, saving and conversion."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM, FINAL_NORM_BIAS, HEAD, Architecture, layer_prefix
from megatron_ext.config.families.base import TpSplit
from megatron_ext.config.sizes import Shape

StateKind = Literal["param", "exp_avg", "exp_avg_sq"]
"""A parameter's value or one of its two Adam moments, as Megatron's distributed optimizer names them."""
MOMENT_KINDS: tuple[StateKind, ...] = ("exp_avg", "exp_avg_sq")
STATE_KINDS: tuple[StateKind, ...] = ("param", *MOMENT_KINDS)

LAYERS_PREFIX = "decoder.layers."
EMBEDDING_KEY = "embedding.word_embeddings.weight"
FINAL_NORM_KEY = "decoder.final_layernorm.weight"
FINAL_NORM_BIAS_KEY = "decoder.final_layernorm.bias"
HEAD_KEY = "output_layer.weight"


@dataclass(frozen=True)
class RowRange:
    """The rows `[start, start + count)` of the tensor with this Hugging Face name. A vector's rows are its elements."""

    name: str
    start: int
    count: int


@dataclass(frozen=True)
class ParamMapping:
    """One unsharded Megatron parameter, as row ranges of Hugging Face tensors concatenated along dimension 0."""

    key: str
    """Its key in a Megatron checkpoint that stacks the layers along a first dimension. It has no layer number."""
    layer: int | None
    """Counted from 0 in the whole model. None outside the decoder layers."""
    parts: tuple[RowRange, ...]
    row_shape: Shape
    """The shape of one row: (columns,) for a matrix, () for a vector, and (1, width) for a convolution."""
    tp_split: TpSplit
    is_stacked: bool = False
    """Whether it is saved in one tensor with the other layers'. Megatron stacks layers only if all are alike."""
    num_experts: int = 0
    """If its rows are those of one expert after another, their number. They are then stored as [experts, rows, ...]."""

    def stored_rows(self, num_rows: int) -> Shape:
        """Returns the dimensions in which a checkpoint stores the parameter's rows, with any padding."""
        return (self.num_experts, num_rows // self.num_experts) if self.num_experts else (num_rows,)

    def stored_span(self, start: int, count: int) -> tuple[Shape, Shape]:
        """Returns the offsets and the sizes, in those dimensions, of rows that lie within one expert."""
        if self.num_experts:
            # Experts are alike, and summing hundreds of parts for each block would be slow.
            return divmod(start, self.parts[0].count * len(self.parts) // self.num_experts), (1, count)
        return (start,), (count,)

    @property
    def unstacked_key(self) -> str:
        """Its key in a checkpoint that stores each layer by itself."""
        return self.key.replace(LAYERS_PREFIX, f"{LAYERS_PREFIX}{self.layer}.")

    @property
    def saved_key(self) -> str:
        return self.key if self.is_stacked else self.unstacked_key

    @property
    def num_rows(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def has_vocab_rows(self) -> bool:
        """Whether it is the embedding or the output layer, whose rows Megatron may pad."""
        return self.parts[0].name in (EMBEDDING, HEAD)

    def parts_with_offsets(self) -> Iterator[tuple[int, RowRange]]:
        """Yields each part, after the row of the Megatron parameter at which it starts."""
        offset = 0
        for part in self.parts:
            yield offset, part
            offset += part.count


def optimizer_key(key: str, kind: StateKind) -> str:
    """Returns the key of a parameter's fp32 main copy or moment in Megatron's fully reshardable format."""
    return f"optimizer.state.{kind}.{key}"


def map_param(
    key: str, layer: int | None, hf_shapes: Mapping[str, Shape], tp_split: TpSplit, groups: int = 1
) -> ParamMapping:
    """Returns the mapping of a parameter that holds the first group of each tensor's rows, then the second, and on."""
    parts = []
    for group in range(groups):
        for name, shape in hf_shapes.items():
            rows_per_group = shape[0] // groups
            parts.append(RowRange(name, group * rows_per_group, rows_per_group))
    row_shape = next(iter(hf_shapes.values()))[1:]
    return ParamMapping(key, layer, tuple(parts), row_shape, tp_split)


def param_mappings(architecture: Architecture) -> list[ParamMapping]:
    """Returns the mapping of every parameter of the model. A tied model has no output layer here."""
    vocab_shape = (architecture.vocab_size, architecture.hidden_size)
    params_by_layer = [
        architecture.spec_of(layer).layer_params(architecture) for layer in range(architecture.num_layers)
    ]
    is_stacked = all(params == params_by_layer[0] for params in params_by_layer)
    mappings = [map_param(EMBEDDING_KEY, None, {EMBEDDING: vocab_shape}, "rows")]
    for layer, layer_params in enumerate(params_by_layer):
        for param in layer_params:
            hf_shapes = {layer_prefix(layer) + name: shape for name, shape in param.hf_shapes.items()}
            mapping = map_param(LAYERS_PREFIX + param.key, layer, hf_shapes, param.tp_split, param.groups)
            mappings.append(replace(mapping, is_stacked=is_stacked, num_experts=param.num_experts))
    mappings.append(map_param(FINAL_NORM_KEY, None, {FINAL_NORM: (architecture.hidden_size,)}, "none"))
    if architecture.spec.normalization == "LayerNorm":
        mappings.append(map_param(FINAL_NORM_BIAS_KEY, None, {FINAL_NORM_BIAS: (architecture.hidden_size,)}, "none"))
    if not architecture.tied_embeddings:
        mappings.append(map_param(HEAD_KEY, None, {HEAD: vocab_shape}, "rows"))
    return mappings
