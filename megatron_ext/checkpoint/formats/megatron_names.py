"""Megatron's tensors in terms of Hugging Face's. One table serves loading, saving and conversion."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture

Kind = Literal["param", "exp_avg", "exp_avg_sq"]
KINDS: tuple[Kind, ...] = ("param", "exp_avg", "exp_avg_sq")
Split = Literal["none", "rows", "columns", "each_part"]
LAYERS = "decoder.layers."


@dataclass(frozen=True)
class Rows:
    """Rows of a Hugging Face tensor."""

    name: str
    start: int
    count: int


@dataclass(frozen=True)
class ParamMapping:
    """One Megatron parameter, whole: rows of Hugging Face tensors, one under the other."""

    key: str
    """In a checkpoint, where the layers of one key are stacked."""
    layer: int | None
    parts: tuple[Rows, ...]
    columns: tuple[int, ...]
    split: Split
    """How tensor parallelism divides it."""

    @property
    def rows(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def is_vocabulary(self) -> bool:
        return self.parts[0].name in (EMBEDDING, HEAD)

    def placed(self) -> Iterator[tuple[int, Rows]]:
        """Each part, with the row at which it starts here."""
        row = 0
        for part in self.parts:
            yield row, part
            row += part.count


def state_key(key: str, kind: Kind) -> str:
    return f"optimizer.state.{kind}.{key}"


def layer_table(architecture: Architecture) -> dict[str, tuple[tuple[str, ...], Split]]:
    table: dict[str, tuple[tuple[str, ...], Split]] = {
        "self_attention.linear_qkv.weight": (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "rows"),
        "self_attention.linear_proj.weight": (("self_attn.o_proj",), "columns"),
        "mlp.linear_fc1.weight": (("mlp.gate_proj", "mlp.up_proj"), "each_part"),
        "mlp.linear_fc2.weight": (("mlp.down_proj",), "columns"),
    }
    if architecture.family.norm_after:
        table["self_attention.post_norm.weight"] = (("post_attention_layernorm",), "none")
        table["mlp.post_norm.weight"] = (("post_feedforward_layernorm",), "none")
    else:
        table["self_attention.linear_qkv.layer_norm_weight"] = (("input_layernorm",), "none")
        table["mlp.linear_fc1.layer_norm_weight"] = (("post_attention_layernorm",), "none")
    for side in "qk":
        if architecture.family.qk_norm == "head":
            table[f"self_attention.{side}_layernorm.weight"] = ((f"self_attn.{side}_norm",), "none")
        elif architecture.family.qk_norm == "projection":
            table[f"self_attention.{side}_norm.weight"] = ((f"self_attn.{side}_norm",), "rows")
    return table


def fused_tensors(architecture: Architecture) -> list[ParamMapping]:
    shapes = architecture.shapes()

    def fuse(key: str, layer: int | None, names: list[str], split: Split) -> ParamMapping:
        # Megatron keeps each key-value head's queries, key and value together.
        groups = architecture.kv_heads if key.endswith("linear_qkv.weight") else 1
        parts = [
            Rows(name, g * shapes[name][0] // groups, shapes[name][0] // groups)
            for g in range(groups)
            for name in names
        ]
        return ParamMapping(key, layer, tuple(parts), shapes[names[0]][1:], split)

    found = [fuse("embedding.word_embeddings.weight", None, [EMBEDDING], "rows")]
    for layer in range(architecture.layers):
        for key, (names, split) in layer_table(architecture).items():
            found.append(fuse(LAYERS + key, layer, [f"model.layers.{layer}.{name}.weight" for name in names], split))
    found.append(fuse("decoder.final_layernorm.weight", None, [FINAL_NORM], "none"))
    return found if architecture.tied else [*found, fuse("output_layer.weight", None, [HEAD], "rows")]
