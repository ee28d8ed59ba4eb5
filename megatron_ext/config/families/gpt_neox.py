"""GPT-NeoX: Pythia, GPT-NeoX-20B and RedPajama-INCITE."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from megatron_ext.config import rope_config
from megatron_ext.config.families.base import (
    LayerBuilder,
    LayerParam,
    ModelSpec,
    ReferenceLayer,
    check_heads_fill_hidden_size,
    with_biases,
)
from megatron_ext.config.rope_config import PARTIAL, RopeByLayerType
from megatron_ext.config.sizes import FULL_ATTENTION, ModelSizes
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

if TYPE_CHECKING:
    from torch import Tensor

GELU_APPROXIMATIONS = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}
"""Each supported `hidden_act`, with the `approximate` of torch's GELU that computes it."""
STORED_MODULES = {
    "model": "gpt_neox",
    "embed_tokens": "embed_in",
    "lm_head": "embed_out",
    "norm": "final_layer_norm",
    "self_attn": "attention",
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "query_key_value"),
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


class GPTNeoX(ModelSpec):
    """LayerNorm, biases, a GELU MLP beside attention or after it, and RoPE on part of each head."""

    model_type = "gpt_neox"
    hf_class = "GPTNeoXForCausalLM"
    config_defaults = {
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "use_parallel_residual": True,
        **dict.fromkeys(("rotary_emb_base", "rotary_pct", PARTIAL)),
    }
    fixed_fields = {
        "attention_bias": True,
        **dict.fromkeys(("attention_dropout", "hidden_dropout"), 0),
        **dict.fromkeys(("attention_probs_dropout_prob", "hidden_dropout_prob"), 0),
    }
    inert_fields = (*ModelSpec.inert_fields, "classifier_dropout", "is_decoder")
    foreign_fields = ("rms_norm_eps",)
    normalization = "LayerNorm"
    norm_eps_field = "layer_norm_eps"
    may_have_large_logits = True
    # The causal mask, and the value that masked scores were given.
    stored_buffers = (*ModelSpec.stored_buffers, ".attention.bias", ".attention.masked_bias")

    def check_config(self, config: Json) -> None:
        super().check_config(config)
        check_heads_fill_hidden_size(config)
        if config.get("num_key_value_heads") not in (None, config["num_attention_heads"]):
            raise MidtrainError("a gpt_neox model has as many key-value heads as attention heads.")
        if config["hidden_act"] not in GELU_APPROXIMATIONS:
            raise MidtrainError(f"hidden_act is {config['hidden_act']!r}. Supported: {', '.join(GELU_APPROXIMATIONS)}.")

    def read_family_fields(self, config: Json) -> Json:
        return {key: config[key] for key in ("hidden_act", "use_parallel_residual")}

    def read_ropes(self, config: Json) -> RopeByLayerType:
        parameters = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
        theta = agreed_value(config, parameters, "rope_theta", "rotary_emb_base", default=10_000)
        fraction = agreed_value(config, parameters, PARTIAL, "rotary_pct", default=0.25)
        return rope_config.read_partial_rope(config | {"rope_theta": theta}, fraction)

    def rope_fields(self, ropes: RopeByLayerType) -> Json:
        rope = ropes[FULL_ATTENTION]
        fraction = rope.get(PARTIAL, 1.0)
        fields = {"rotary_emb_base": rope["rope_theta"], "rotary_pct": fraction, PARTIAL: fraction}
        return super().rope_fields(ropes) | fields

    def miniature_fields(self, real: ModelSizes, config: Json) -> Json:
        num_heads = config["num_attention_heads"]
        return {"hidden_size": num_heads * config["head_dim"], "num_key_value_heads": num_heads}

    def attention_params(self, sizes: ModelSizes) -> list[LayerParam]:
        return with_biases(super().attention_params(sizes))

    def mlp_params(self, sizes: ModelSizes) -> list[LayerParam]:
        fc1, fc2 = super().mlp_params(sizes)
        ungated = replace(fc1, hf_shapes={"mlp.up_proj.weight": fc1.hf_shapes["mlp.up_proj.weight"]}, tp_split="rows")
        return with_biases([ungated, fc2])

    def norm_params(self, sizes: ModelSizes) -> list[LayerParam]:
        return with_biases(super().norm_params(sizes))

    def stored_name(self, name: str) -> str:
        return ".".join(STORED_MODULES.get(part, part) for part in name.split("."))

    def stored_groups(self, sizes: ModelSizes, stored_name: str) -> int:
        # Each head's query, key and value lie together.
        return sizes.num_heads if ".query_key_value." in stored_name else 1

    def transformer_config(self, sizes: ModelSizes) -> dict[str, Any]:
        from torch.nn.functional import gelu

        activation = partial(gelu, approximate=GELU_APPROXIMATIONS[sizes.family_fields["hidden_act"]])
        fields = {"add_bias_linear": True, "gated_linear_unit": False, "activation_func": activation}
        # Megatron's fused GELU is always the tanh approximation, and Pythia's is exact.
        return super().transformer_config(sizes) | fields | {"bias_activation_fusion": False}

    def layer_spec(self, sizes: ModelSizes, builder: LayerBuilder) -> Any:
        is_parallel = sizes.family_fields["use_parallel_residual"]
        return builder.layer(builder.attention(), builder.mlp(), pre_norm=True, parallel_residual=is_parallel)

    def reference_layer(self, layer: ReferenceLayer, hidden: "Tensor") -> "Tensor":
        from torch.nn.functional import gelu

        fields = layer.architecture.family_fields
        with_attention = hidden + self.reference_attention(layer, layer.layer_norm(hidden, "input_layernorm"))
        mlp_input = hidden if fields["use_parallel_residual"] else with_attention
        projected = layer.linear(layer.layer_norm(mlp_input, "post_attention_layernorm"), "mlp.up_proj")
        activations = gelu(projected, approximate="none" if fields["hidden_act"] == "gelu" else "tanh")
        return with_attention + layer.linear(activations, "mlp.down_proj")


def agreed_value(config: Json, parameters: Json, key: str, old_key: str, default: float) -> float:
    """Returns a RoPE parameter that a config can state in three places, which readers choose among differently."""
    value: float = parameters.get(key) or config.get(old_key, default)
    for field in (old_key, key):
        if config.get(field, value) != value:
            raise MidtrainError(
                f"the config's {field} is {config[field]}, and transformers 5 would take {value} for it. "
                f"Give {old_key} and each {key} the same value."
            )
    return value


SPEC = GPTNeoX()
