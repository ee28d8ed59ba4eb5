"""Olmo Hybrid."""

import math
from typing import TYPE_CHECKING, Any

from megatron_ext.config import rope_config
from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.config.families.base import LayerBuilder, LayerParam, ModelSpec, ReferenceLayer, layer_types_of
from megatron_ext.config.families.olmo2 import Olmo2
from megatron_ext.config.rope_config import NO_ROPE, RopeByLayerType, RopeParameters
from megatron_ext.config.sizes import FULL_ATTENTION, LINEAR_ATTENTION, ModelSizes
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.rope import Rope
from recipes.schema.training import ParallelConfig

if TYPE_CHECKING:
    from torch import Tensor

FULL_ATTENTION_EVERY = 4
SIZE_FIELDS = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)
DECAY_RANGES = {
    "linear_a_log_min": 0.0,
    "linear_a_log_max": 16.0,
    "linear_dt_min": 1e-3,
    "linear_dt_max": 0.1,
    "linear_dt_init_floor": 1e-4,
}
"""The config fields that bound the decay of a new model, with their defaults. The first two bound A, not its log."""


class DeltaNetLayer(ModelSpec):
    """Olmo Hybrid's recurrent layer: Llama's, with Gated DeltaNet in place of attention."""

    def attention_params(self, sizes: ModelSizes) -> list[LayerParam]:
        delta = DeltaNetSizes.of(sizes)
        key_size = delta.key_heads * delta.key_dim
        value_size = delta.value_heads * delta.value_dim
        rows = {"q": key_size, "k": key_size, "v": value_size}
        qkv = {f"linear_attn.{name}_proj.weight": (size, sizes.hidden_size) for name, size in rows.items()}
        conv = {f"linear_attn.{name}_conv1d.weight": (size, 1, delta.conv_width) for name, size in rows.items()}
        ab = {f"linear_attn.{name}_proj.weight": (delta.value_heads, sizes.hidden_size) for name in "ab"}
        gate = {"linear_attn.g_proj.weight": (value_size, sizes.hidden_size)}
        output = {"linear_attn.o_proj.weight": (sizes.hidden_size, value_size)}
        return [
            LayerParam("self_attention.linear_in.weight", qkv, "rows", groups=delta.key_heads),
            LayerParam("self_attention.conv_weight", conv, "rows", groups=delta.key_heads),
            LayerParam("self_attention.linear_ab.weight", ab, "rows", groups=delta.value_heads),
            LayerParam("self_attention.A_log", {"linear_attn.A_log": (delta.value_heads,)}, "rows"),
            LayerParam("self_attention.dt_bias", {"linear_attn.dt_bias": (delta.value_heads,)}, "rows"),
            LayerParam("self_attention.linear_gate.weight", gate, "rows"),
            LayerParam("self_attention.out_norm.weight", {"linear_attn.o_norm.weight": (delta.value_dim,)}),
            LayerParam("self_attention.linear_out.weight", output, "columns"),
        ]

    def recurrent_state_size(self, sizes: ModelSizes) -> int:
        delta = DeltaNetSizes.of(sizes)
        return delta.value_heads * delta.key_dim * delta.value_dim

    def layer_spec(self, sizes: ModelSizes, builder: LayerBuilder) -> Any:
        return builder.layer(builder.gated_delta_net(), builder.mlp(), pre_norm=True)

    def reference_attention(self, layer: ReferenceLayer, hidden: "Tensor") -> "Tensor":
        return layer.gated_delta_net(hidden, "linear_attn")


class OlmoHybrid(Olmo2):
    """OLMo 2 with a `DeltaNetLayer` in three layers of four. Its attention layers may have no RoPE."""

    model_type = "olmo_hybrid"
    hf_class = "OlmoHybridForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 65_536,
        **dict.fromkeys(SIZE_FIELDS),
        "linear_conv_kernel_dim": 4,
        "linear_allow_neg_eigval": True,
    }
    inert_fields = (*Olmo2.inert_fields, *DECAY_RANGES)
    # transformers reads both spellings, and its `save_pretrained` writes these.
    older_names = {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"}

    def with_defaults(self, config: Json) -> Json:
        if "rope_theta" not in config | rope_config.stated_parameters(config):
            raise MidtrainError(
                "the config has no rope_theta, which transformers takes for 10,000 and vLLM 0.19 for no RoPE. "
                'Give one, or for no RoPE set "rope_parameters" to {"rope_theta": null} in a config file. '
                "In a recipe, null removes a key."
            )
        return super().with_defaults(config)

    def read_layer_types(self, config: Json) -> tuple[str, ...]:
        num_layers = config["num_hidden_layers"]
        period = min(FULL_ATTENTION_EVERY, num_layers)
        default = [LINEAR_ATTENTION if number % period else FULL_ATTENTION for number in range(1, num_layers + 1)]
        layer_types = layer_types_of(config, default, allowed={FULL_ATTENTION, LINEAR_ATTENTION})
        if len(set(layer_types)) == 1:
            raise MidtrainError(f"layer_types must have both {FULL_ATTENTION} and {LINEAR_ATTENTION}.")
        return layer_types

    def read_family_fields(self, config: Json) -> Json:
        fields: Json = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), config["num_attention_heads"])
        fields |= {key: config[key] for key in (*SIZE_FIELDS, "linear_allow_neg_eigval") if key in config}
        for key, value in fields.items():
            if key in SIZE_FIELDS and (not isinstance(value, int) or value < 1):
                raise MidtrainError(f"the config's {key} must be a whole number above zero.")
        if fields["linear_num_value_heads"] % fields["linear_num_key_heads"]:
            raise MidtrainError("linear_num_key_heads must divide linear_num_value_heads.")
        fields.setdefault("linear_key_head_dim", int(0.75 * config["hidden_size"] / fields["linear_num_key_heads"]))
        fields.setdefault("linear_value_head_dim", 2 * fields["linear_key_head_dim"])
        # In one order, since a digest is taken of how they print.
        return dict(sorted(fields.items()))

    def read_ropes(self, config: Json) -> RopeByLayerType:
        if (config | rope_config.stated_parameters(config)).get("rope_theta") is None:
            return {FULL_ATTENTION: NO_ROPE.copy()}
        return super().read_ropes(config)

    def change_rope(self, rope: RopeParameters, change: Rope, original_length: int, head_dim: int) -> RopeParameters:
        if change.type == "none":
            return NO_ROPE.copy()
        if rope == NO_ROPE and not change.theta:
            raise MidtrainError(
                "the model has no RoPE to change. To extend its context, set rope to {type: none}. "
                "To give it RoPE, set rope.theta."
            )
        return super().change_rope(rope, change, original_length, head_dim)

    def rope_fields(self, ropes: RopeByLayerType) -> Json:
        if ropes[FULL_ATTENTION] == NO_ROPE:
            without_theta = {"rope_type": "default", "rope_theta": None}
            return {"rope_theta": None, "rope_scaling": None, "rope_parameters": without_theta}
        return super().rope_fields(ropes)

    def write_config(self, config: Json, ropes: RopeByLayerType) -> Json:
        # Where the config names none, transformers takes the ids of OLMo's tokenizer, even past the vocabulary's end.
        return {"pad_token_id": None, "eos_token_id": None} | super().write_config(config, ropes)

    def miniature_fields(self, real: ModelSizes, config: Json) -> Json:
        delta = DeltaNetSizes.of(real)
        num_layers = config["num_hidden_layers"]
        return {
            "layer_types": [FULL_ATTENTION if layer % 2 else LINEAR_ATTENTION for layer in range(num_layers)],
            "linear_num_key_heads": config["num_attention_heads"],
            "linear_num_value_heads": config["num_attention_heads"] * min(delta.values_per_key, 2),
            "linear_key_head_dim": math.ceil(delta.key_dim * config["head_dim"] / real.head_dim),
            "linear_value_head_dim": math.ceil(delta.value_dim * config["head_dim"] / real.head_dim),
        }

    def layout_requirements(self, sizes: ModelSizes, parallel: ParallelConfig) -> list[tuple[str, int, int, str]]:
        key_heads = DeltaNetSizes.of(sizes).key_heads
        return [("context x tensor", parallel.context * parallel.tensor, key_heads, "Gated DeltaNet's key heads")]

    def for_layer_type(self, layer_type: str) -> ModelSpec:
        return DeltaNetLayer() if layer_type == LINEAR_ATTENTION else self

    def initial_vector(self, config: Json, name: str, size: int) -> list[float] | None:
        """Spreads the heads' decay evenly over the ranges from which transformers draws it."""
        min_rate, max_rate, min_step, max_step, step_floor = (config.get(*item) for item in DECAY_RANGES.items())
        quantiles = [(head + 0.5) / size for head in range(size)]
        if name.endswith(".A_log"):
            return [math.log(min_rate + (max_rate - min_rate) * quantile) for quantile in quantiles]
        if name.endswith(".dt_bias"):
            steps = [max(min_step * (max_step / min_step) ** quantile, step_floor) for quantile in quantiles]
            # The inverse of softplus.
            return [math.log(math.expm1(step)) for step in steps]
        return None


SPEC = OlmoHybrid()
