"""Phi-3-mini and -medium, Phi-3.5-mini, Phi-4 and Phi-4-mini."""

from megatron_ext.config import rope_config
from megatron_ext.config.families.base import ModelSpec, check_heads_fill_hidden_size
from megatron_ext.config.families.mistral import Mistral
from megatron_ext.config.rope_config import ORIGINAL, PARTIAL, RopeByLayerType, RopeParameters
from megatron_ext.config.sizes import FULL_ATTENTION, ModelSizes
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.rope import Rope

ROPE_TYPES = ("default", "longrope")
"""transformers fails on a Phi-3 with any other type, but for the two below."""
OLD_NAMES_OF_LONGROPE = ("su", "yarn")
FUSED_MODULES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


class Phi3(Mistral):
    """Mistral with LongRoPE, on all or part of each head. Its files fuse Q, K and V, and the MLP's gate and up."""

    model_type = "phi3"
    hf_class = "Phi3ForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 4096,
        ORIGINAL: 4096,
        "sliding_window": None,
        PARTIAL: None,
    }
    fixed_fields = {
        **{key: value for key, value in ModelSpec.fixed_fields.items() if key != PARTIAL},
        **{"embd_pdrop": 0, "resid_pdrop": 0, "lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
    }
    # `auto_map` names Microsoft's copy of the code that transformers now has.
    inert_fields = (*ModelSpec.inert_fields, "auto_map")

    def check_config(self, config: Json) -> None:
        super().check_config(config)
        check_heads_fill_hidden_size(config)

    def read_family_fields(self, config: Json) -> Json:
        return {}

    def read_ropes(self, config: Json) -> RopeByLayerType:
        parameters = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
        rope_type = parameters.get("rope_type", parameters.get("type", "default"))
        if rope_type in OLD_NAMES_OF_LONGROPE:
            parameters["rope_type"] = "longrope"
        else:
            check_rope_type(rope_type)
        fraction: float = parameters.get(PARTIAL) or config.get(PARTIAL, 1)
        return rope_config.read_partial_rope(config | {"rope_parameters": parameters, "rope_scaling": None}, fraction)

    def change_rope(self, rope: RopeParameters, change: Rope, original_length: int, head_dim: int) -> RopeParameters:
        check_rope_type(change.type)
        changed = super().change_rope(rope, change, original_length, head_dim)
        if change.type == "longrope" and not change.short_factor and "short_factor" in rope:
            # Phi's are far from 1, so with ones a further extension would damage the model on short texts.
            changed["short_factor"] = rope["short_factor"]
        return changed

    def rope_fields(self, ropes: RopeByLayerType) -> Json:
        rope = ropes[FULL_ATTENTION]
        fields = super().rope_fields(ropes) | {PARTIAL: rope.get(PARTIAL, 1.0)}
        # transformers goes by this field, or by its default, before the one among the parameters.
        return fields | {ORIGINAL: rope[ORIGINAL]} if ORIGINAL in rope else fields

    def write_config(self, config: Json, ropes: RopeByLayerType) -> Json:
        # `generate` drops its cache past the original length, scaled or not.
        unscaled = {ORIGINAL: self.with_defaults(config)["max_position_embeddings"]}
        # An export has no code for `auto_map` to name.
        return unscaled | {
            key: value for key, value in super().write_config(config, ropes).items() if key != "auto_map"
        }

    def miniature_fields(self, real: ModelSizes, config: Json) -> Json:
        hidden_size = config["num_attention_heads"] * config["head_dim"]
        # The default of `pad_token_id` is an id of the real vocabulary.
        return super().miniature_fields(real, config) | {"hidden_size": hidden_size, "pad_token_id": None}

    def stored_name(self, name: str) -> str:
        return ".".join(FUSED_MODULES.get(part, part) for part in name.split("."))


def check_rope_type(rope_type: str) -> None:
    if rope_type not in ROPE_TYPES:
        raise MidtrainError(
            f"a phi3 model cannot have RoPE type '{rope_type}', since transformers would not run it. Use longrope."
        )


SPEC = Phi3()
