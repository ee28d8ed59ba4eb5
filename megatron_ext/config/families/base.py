"""`ModelSpec`: everything that sets one model family apart. Its methods describe Llama's layer until overridden.

Reading a config must load neither torch nor Megatron, so a family imports neither at the top of its module. The
methods that need them are handed their building blocks: `LayerBuilder` and `ReferenceLayer`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from megatron_ext.config import rope_config
from megatron_ext.config.rope_config import RopeByLayerType, RopeParameters
from megatron_ext.config.sizes import FULL_ATTENTION, ExpertSizes, ModelSizes, Shape
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.rope import Rope
from recipes.schema.training import ParallelConfig

if TYPE_CHECKING:
    from torch import Tensor

TpSplit = Literal["none", "rows", "columns", "each_part"]
"""How tensor parallelism divides a parameter. `each_part` divides the rows of each concatenated tensor separately."""

REQUIRED_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
COMMON_FIELDS = {
    *REQUIRED_FIELDS,
    *rope_config.CONFIG_KEYS,
    *rope_config.SERVING_KEYS,
    *("model_type", "num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings"),
    *("max_position_embeddings", "layer_types", "initializer_range"),
}
"""Config fields that are read for every family."""


@dataclass(frozen=True)
class LayerParam:
    """One Megatron parameter of a decoder layer, and the Hugging Face tensors that are concatenated to make it."""

    key: str
    """Its key in a Megatron checkpoint, after `decoder.layers.`."""
    hf_shapes: Mapping[str, Shape]
    """The shape of each Hugging Face tensor, by its name after `model.layers.N.`."""
    tp_split: TpSplit = "none"
    groups: int = 1
    """The tensors' rows are interleaved in this many groups: Megatron keeps each KV head's Q, K and V together."""
    num_experts: int = 0
    """If it holds all of a layer's experts, one after another, their number. Expert parallelism divides them."""

    def bias(self) -> "LayerParam":
        """Returns the bias that goes with this weight. That of a row-parallel layer is whole on every rank."""
        shapes = {name.removesuffix("weight") + "bias": shape[:1] for name, shape in self.hf_shapes.items()}
        tp_split = "none" if self.tp_split == "columns" else self.tp_split
        return LayerParam(self.key.removesuffix("weight") + "bias", shapes, tp_split, self.groups)


class LayerBuilder(Protocol):
    """Makes the Megatron specs of a layer's modules for the chosen back end. `model/layers.py` implements it."""

    def attention(self, *, post_norm: bool = False, qk_norm: Literal["per_head", "all_heads"] | None = None) -> Any:
        """Returns the spec of packed self-attention, optionally with a QK-norm and a norm on its output."""

    def gated_delta_net(self) -> Any:
        """Returns the spec of a Gated DeltaNet, which stands in a layer in place of attention."""

    def mlp(self, *, post_norm: bool = False) -> Any:
        """Returns the spec of an MLP with `transformer_config`'s activation, optionally with a norm on its output."""

    def moe(self) -> Any:
        """Returns the spec of a router and its SwiGLU experts, in the place of an MLP."""

    def layer(self, attention: Any, mlp: Any, *, pre_norm: bool, parallel_residual: bool = False) -> Any:
        """Returns the `ModuleSpec` of a `TransformerLayer`, optionally with a norm before each of its two branches.

        With `parallel_residual`, the MLP reads the layer's input, and not the sum of that and attention's output.
        """


class ReferenceLayer(Protocol):
    """Plain fp32 operations on one layer's weights, named as in Hugging Face. `ops/reference.py` implements it.

    Tensors are [tokens, features], for one document.
    """

    @property
    def architecture(self) -> ModelSizes:
        """The sizes of the model that the layer is in."""

    def parameter(self, name: str) -> "Tensor":
        """Returns one of the layer's tensors, by its name after `model.layers.N.`."""

    def linear(self, inputs: "Tensor", module: str) -> "Tensor":
        """Applies a linear module, with its bias if it has one."""

    def rms_norm(self, inputs: "Tensor", module: str) -> "Tensor":
        """Applies an RMS norm to each run of as many features as its weight has: one head, or all of them."""

    def layer_norm(self, inputs: "Tensor", module: str) -> "Tensor":
        """Applies a LayerNorm, with its bias."""

    def attend(self, query: "Tensor", key: "Tensor", value: "Tensor") -> "Tensor":
        """Applies the layer's RoPE and causal attention within its window."""

    def gated_delta_net(self, inputs: "Tensor", module: str) -> "Tensor":
        """Applies a Gated DeltaNet, from its projections to its output."""

    def swiglu_mlp(self, inputs: "Tensor") -> "Tensor":
        """Applies `mlp.gate_proj`, `mlp.up_proj` and `mlp.down_proj`."""

    def mixture_of_experts(self, inputs: "Tensor") -> "Tensor":
        """Applies the router `mlp.gate`, and the SwiGLU experts under `mlp.experts`."""


@dataclass(frozen=True)
class ModelSpec:
    """A model family: its Hugging Face config, its tensor names, its Megatron layer, and a plain reference layer."""

    model_type: ClassVar[str]
    hf_class: ClassVar[str]
    """The entry of a config's `architectures`."""
    config_defaults: ClassVar[Mapping[str, Any]]
    """What transformers assumes where a config is silent. Any key outside COMMON_FIELDS goes to `family_fields`."""
    fixed_fields: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0,
        "partial_rotary_factor": 1,
    }
    """Config fields that are supported at one value only."""
    inert_fields: ClassVar[tuple[str, ...]] = (
        *("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "use_cache", "architectures"),
        *("transformers_version", "transformers.js_config", "_name_or_path", "_attn_implementation_autoset"),
    )
    """Config fields that do not change what the model computes."""
    foreign_fields: ClassVar[tuple[str, ...]] = ()
    """Those of COMMON_FIELDS that transformers would not read as midtrain does. They are refused."""
    nullable_fields: ClassVar[tuple[str, ...]] = ("num_key_value_heads",)
    """Config fields for which null means none, and not the family's default."""
    normalization: ClassVar[Literal["RMSNorm", "LayerNorm"]] = "RMSNorm"
    """The kind of the layers' norms and of the final one. A LayerNorm has a bias."""
    norm_eps_field: ClassVar[str] = "rms_norm_eps"
    older_names: ClassVar[Mapping[str, str]] = {}
    """Other names that a module may have in a model's files, each with the one that exports give it."""
    stored_buffers: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    """How the names end of tensors that old checkpoints store, and that follow from the config."""
    may_have_large_logits: ClassVar[bool] = False
    """Whether published models of the family add so much to all logits that bf16 and z-loss ruin them."""
    forces_tokenizer_class: ClassVar[bool] = False
    """Whether transformers 5 gives every model of the family one tokenizer class, whichever its files name."""

    # Reading and writing the Hugging Face config. A `config` that is read has its defaults filled in.

    def with_defaults(self, config: Json) -> Json:
        """Returns a config with its defaults filled in, and without nulls."""
        given = {key: value for key, value in config.items() if value is not None or key in self.nullable_fields}
        return {key: value for key, value in {**self.config_defaults, **given}.items() if value is not None}

    def check_config(self, config: Json) -> None:
        """Refuses a config that has a field which training would ignore, or that lacks a size."""
        known = {*COMMON_FIELDS, *self.config_defaults, *self.fixed_fields, *self.inert_fields}
        known -= set(self.foreign_fields)
        for key, value in config.items():
            if key in self.fixed_fields and value != self.fixed_fields[key]:
                raise MidtrainError(
                    f"the config sets {key} to {value!r}, and only {self.fixed_fields[key]!r} is supported."
                )
            if key not in known:
                raise MidtrainError(f"the config's field '{key}' would be ignored. If it changes nothing, take it out.")
        if config.get("architectures", [self.hf_class]) != [self.hf_class]:
            raise MidtrainError(f"the config describes {config['architectures']}, not {self.hf_class}.")
        for key in REQUIRED_FIELDS:
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise MidtrainError(f"the config needs {key}, a whole number above zero.")

    def read_layer_types(self, config: Json) -> tuple[str, ...]:
        """Returns FULL_ATTENTION or SLIDING_ATTENTION for each layer."""
        return layer_types_of(config, default=[FULL_ATTENTION] * config["num_hidden_layers"], allowed={FULL_ATTENTION})

    def read_sliding_window(self, config: Json) -> int | None:
        """Returns the window of the sliding layers, or None if the family has none."""
        return None

    def read_ropes(self, config: Json) -> RopeByLayerType:
        """Returns the RoPE parameters of each layer type."""
        return rope_config.read_shared_rope(config)

    def read_family_fields(self, config: Json) -> Json:
        """Returns the config fields that only this family has, and that change what it computes."""
        return {key: config[key] for key in self.config_defaults if key not in {*COMMON_FIELDS, "sliding_window"}}

    def has_rope(self, sizes: ModelSizes, layer: int) -> bool:
        """Returns whether an attention layer, counted from 0, applies RoPE."""
        return True

    def change_rope(self, rope: RopeParameters, change: Rope, original_length: int, head_dim: int) -> RopeParameters:
        """Returns a layer type's RoPE after a stage's `rope`. One that the family cannot have is refused."""
        return rope_config.apply_change(rope, change, original_length, head_dim)

    def rope_fields(self, ropes: RopeByLayerType) -> Json:
        """Returns the config fields that spell these RoPE parameters."""
        return rope_config.to_hf_config(ropes)

    def write_config(self, config: Json, ropes: RopeByLayerType) -> Json:
        """Returns the model's config, given the base's, without its local path and what followed from its RoPE."""
        dropped_keys = ("_name_or_path", *self.foreign_fields, *rope_config.SERVING_KEYS)
        public_fields = {key: value for key, value in config.items() if key not in dropped_keys}
        return {**public_fields, "architectures": [self.hf_class], **self.rope_fields(ropes)}

    def miniature_fields(self, real: ModelSizes, config: Json) -> Json:
        """Returns the family's own sizes for a miniature of `real`, given the rest of the miniature's config."""
        return {}

    def layout_requirements(self, sizes: ModelSizes, parallel: ParallelConfig) -> list[tuple[str, int, int, str]]:
        """Returns what else a layout must divide: the key under `parallel`, its ranks, the size, and what that is."""
        return []

    def for_layer_type(self, layer_type: str) -> "ModelSpec":
        """Returns the spec whose parameters, Megatron layer and reference describe the layers of this type."""
        return self

    def expert_sizes(self, sizes: ModelSizes) -> ExpertSizes | None:
        """Returns the experts of each layer, or None for a dense family."""
        return None

    def recurrent_state_size(self, sizes: ModelSizes) -> int:
        """Returns the number of values in a layer's recurrent state. An attention layer has none."""
        return 0

    def initial_vector(self, config: Json, name: str, size: int) -> list[float] | None:
        """Returns a vector's values in a new model, or None for a norm's ones and a bias's zeros."""
        return None

    # The tensor name map. Loading, saving, conversion and tensor-parallel sharding all follow from it.

    def layer_params(self, sizes: ModelSizes) -> list[LayerParam]:
        """Returns the parameters of one decoder layer, in the order of an export."""
        return [*self.attention_params(sizes), *self.mlp_params(sizes), *self.norm_params(sizes)]

    def attention_params(self, sizes: ModelSizes) -> list[LayerParam]:
        q_size = sizes.num_heads * sizes.head_dim
        kv_size = sizes.num_kv_heads * sizes.head_dim
        qkv_shapes = {
            "self_attn.q_proj.weight": (q_size, sizes.hidden_size),
            "self_attn.k_proj.weight": (kv_size, sizes.hidden_size),
            "self_attn.v_proj.weight": (kv_size, sizes.hidden_size),
        }
        output_shapes = {"self_attn.o_proj.weight": (sizes.hidden_size, q_size)}
        return [
            LayerParam("self_attention.linear_qkv.weight", qkv_shapes, "rows", groups=sizes.num_kv_heads),
            LayerParam("self_attention.linear_proj.weight", output_shapes, "columns"),
        ]

    def mlp_params(self, sizes: ModelSizes) -> list[LayerParam]:
        up_shape = (sizes.ffn_hidden_size, sizes.hidden_size)
        fc1_shapes = {"mlp.gate_proj.weight": up_shape, "mlp.up_proj.weight": up_shape}
        fc2_shapes = {"mlp.down_proj.weight": (sizes.hidden_size, sizes.ffn_hidden_size)}
        return [
            LayerParam("mlp.linear_fc1.weight", fc1_shapes, "each_part"),
            LayerParam("mlp.linear_fc2.weight", fc2_shapes, "columns"),
        ]

    def norm_params(self, sizes: ModelSizes) -> list[LayerParam]:
        # Megatron's checkpoints file each of these under the linear layer that Transformer Engine can fuse it with.
        return [
            LayerParam("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": (sizes.hidden_size,)}),
            LayerParam("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": (sizes.hidden_size,)}),
        ]

    def stored_name(self, name: str) -> str:
        """Returns what the family's Hugging Face files call a tensor. Elsewhere it goes by the name that Llama's do.

        Tensors with the same stored name are one tensor there: their rows are concatenated, in `stored_groups`.
        """
        return name

    def stored_groups(self, sizes: ModelSizes, stored_name: str) -> int:
        """Returns in how many groups the parts of a fused tensor are interleaved in a Hugging Face file."""
        return 1

    # The Megatron model. Only ranks call these.

    def transformer_config(self, sizes: ModelSizes) -> dict[str, Any]:
        """Returns the fields of Megatron's `TransformerConfig` that follow from the model, and not from the recipe."""
        from torch import cuda
        from torch.nn.functional import silu

        return {
            "num_layers": sizes.num_layers,
            "hidden_size": sizes.hidden_size,
            "ffn_hidden_size": sizes.ffn_hidden_size,
            "num_attention_heads": sizes.num_heads,
            "num_query_groups": sizes.num_kv_heads,
            "kv_channels": sizes.head_dim,
            "normalization": self.normalization,
            "layernorm_epsilon": sizes.norm_eps,
            "gated_linear_unit": True,
            "activation_func": silu,
            # On a CPU nothing is compiled, and the fused SwiGLU's backward pass is then slower and rounds more often.
            "bias_activation_fusion": cuda.is_available(),
            "add_bias_linear": False,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
        }

    def layer_spec(self, sizes: ModelSizes, builder: LayerBuilder) -> Any:
        """Returns the Megatron `ModuleSpec` of a decoder layer. Any Megatron spec may stand in for the builder's."""
        return builder.layer(builder.attention(), builder.mlp(), pre_norm=True)

    # The same layer in plain fp32, which the kernel check compares gradients with.

    def reference_layer(self, layer: ReferenceLayer, hidden: "Tensor") -> "Tensor":
        """Returns one decoder layer's output. Both it and `hidden` are [tokens, hidden_size]."""
        hidden = hidden + self.reference_attention(layer, layer.rms_norm(hidden, "input_layernorm"))
        return hidden + layer.swiglu_mlp(layer.rms_norm(hidden, "post_attention_layernorm"))

    def reference_attention(self, layer: ReferenceLayer, hidden: "Tensor") -> "Tensor":
        query = self.reference_qk_norm(layer, layer.linear(hidden, "self_attn.q_proj"), "self_attn.q_norm")
        key = self.reference_qk_norm(layer, layer.linear(hidden, "self_attn.k_proj"), "self_attn.k_norm")
        value = layer.linear(hidden, "self_attn.v_proj")
        return layer.linear(layer.attend(query, key, value), "self_attn.o_proj")

    def reference_qk_norm(self, layer: ReferenceLayer, projected: "Tensor", module: str) -> "Tensor":
        """Returns the queries or keys as RoPE gets them. Llama has no QK-norm."""
        return projected


def with_biases(weights: list[LayerParam]) -> list[LayerParam]:
    """Returns these weights, each followed by its bias."""
    return [param for weight in weights for param in (weight, weight.bias())]


def check_heads_fill_hidden_size(config: Json) -> None:
    """Refuses a head size other than `hidden_size / num_attention_heads`, for a family whose readers assume that."""
    num_heads = config["num_attention_heads"]
    if num_heads * config.get("head_dim", config["hidden_size"] // num_heads) != config["hidden_size"]:
        raise MidtrainError(f"in a {config['model_type']} model, the attention heads must add up to hidden_size.")


def layer_types_of(config: Json, default: list[str], allowed: set[str]) -> tuple[str, ...]:
    """Returns a config's `layer_types`, or `default` if it lists none."""
    num_layers = config["num_hidden_layers"]
    layer_types = config.get("layer_types") or default
    if len(layer_types) != num_layers or set(layer_types) - allowed:
        raise MidtrainError(f"layer_types must name {' or '.join(sorted(allowed))} for each of {num_layers} layers.")
    return tuple(layer_types)
