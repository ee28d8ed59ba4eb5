"""Qwen 1.5, 2 and 2.5."""

from typing import Any

from megatron_ext.config.families.base import LayerParam, ModelSpec
from megatron_ext.config.sizes import ModelSizes


class Qwen2(ModelSpec):
    """Llama with a bias on the query, key and value projections."""

    model_type = "qwen2"
    hf_class = "Qwen2ForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
    }
    fixed_fields = {**ModelSpec.fixed_fields, "use_sliding_window": False, "use_mrope": False}
    inert_fields = (*ModelSpec.inert_fields, "sliding_window", "max_window_layers")
    forces_tokenizer_class = True

    def attention_params(self, sizes: ModelSizes) -> list[LayerParam]:
        qkv, output = super().attention_params(sizes)
        return [qkv, qkv.bias(), output]

    def transformer_config(self, sizes: ModelSizes) -> dict[str, Any]:
        return super().transformer_config(sizes) | {"add_qkv_bias": True}


SPEC = Qwen2()
