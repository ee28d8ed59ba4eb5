"""Mistral 7B, Nemo and the text-only Mistral Small."""

from megatron_ext.config.families.base import ModelSpec
from megatron_ext.config.sizes import FULL_ATTENTION, SLIDING_ATTENTION, ModelSizes
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json


class Mistral(ModelSpec):
    """Llama with one attention window on all layers, unless `sliding_window` is null."""

    model_type = "mistral"
    hf_class = "MistralForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    nullable_fields = (*ModelSpec.nullable_fields, "sliding_window")
    # With this field, transformers 5 takes the model for a Ministral, and transformers 4 passes over it.
    foreign_fields = ("layer_types",)

    def read_layer_types(self, config: Json) -> tuple[str, ...]:
        return (SLIDING_ATTENTION if "sliding_window" in config else FULL_ATTENTION,) * config["num_hidden_layers"]

    def read_sliding_window(self, config: Json) -> int | None:
        window = config.get("sliding_window")
        if window is not None and (not isinstance(window, int) or window < 1):
            raise MidtrainError(f"sliding_window is {window!r}. It must be a whole number above zero, or null.")
        return window

    def miniature_fields(self, real: ModelSizes, config: Json) -> Json:
        return {"sliding_window": config.get("sliding_window")}


SPEC = Mistral()
