"""SmolLM3."""

from megatron_ext.config.families.base import ModelSpec
from megatron_ext.config.sizes import ModelSizes
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json


class SmolLM3(ModelSpec):
    """Llama without RoPE in every fourth layer. Despite its name, `no_rope_layers` has a 1 for a layer with RoPE."""

    model_type = "smollm3"
    hf_class = "SmolLM3ForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 2_000_000.0,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "no_rope_layers": None,
    }
    # vLLM applies a `sliding_window` whatever `use_sliding_window` says.
    fixed_fields = {**ModelSpec.fixed_fields, "use_sliding_window": False, "sliding_window": None}
    inert_fields = (*ModelSpec.inert_fields, "max_window_layers", "pretraining_tp")

    def read_family_fields(self, config: Json) -> Json:
        num_layers = config["num_hidden_layers"]
        flags = config.get("no_rope_layers")
        if flags is None:
            interval = config["no_rope_layer_interval"]
            if not isinstance(interval, int) or interval < 1:
                raise MidtrainError("no_rope_layer_interval must be a whole number above zero.")
            flags = [number % interval != 0 for number in range(1, num_layers + 1)]
        if not isinstance(flags, list) or len(flags) != num_layers or any(flag not in (0, 1) for flag in flags):
            raise MidtrainError(f"no_rope_layers must list 1 (RoPE) or 0 (none) for each of {num_layers} layers.")
        return {"no_rope_layers": [int(flag) for flag in flags]}

    def has_rope(self, sizes: ModelSizes, layer: int) -> bool:
        return bool(sizes.family_fields["no_rope_layers"][layer])

    def miniature_fields(self, real: ModelSizes, config: Json) -> Json:
        # The real model's kinds of layer take turns, so that two layers have both.
        kinds = sorted(set(real.family_fields["no_rope_layers"]), reverse=True)
        flags = [kinds[layer % len(kinds)] for layer in range(config["num_hidden_layers"])]
        # transformers' default is an id of the real vocabulary, and it fails on a model with a smaller one.
        return {"no_rope_layers": flags, "pad_token_id": None}


SPEC = SmolLM3()
