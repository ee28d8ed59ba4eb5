"""Qwen 2, as one file. No shipped family has a bias, so this shows what a family with a new feature takes."""

from megatron_ext.config.families.base import LayerParam, ModelSpec


class Qwen2(ModelSpec):
    """Llama with a bias on the query, key and value projections."""

    model_type = "qwen2"
    hf_class = "Qwen2ForCausalLM"
    config_defaults = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "max_position_embeddings": 32768}
    fixed_fields = {**ModelSpec.fixed_fields, "use_sliding_window": False}
    inert_fields = (*ModelSpec.inert_fields, "sliding_window", "max_window_layers")

    def attention_params(self, sizes):
        qkv, output = super().attention_params(sizes)
        bias_shapes = {name.replace(".weight", ".bias"): shape[:1] for name, shape in qkv.hf_shapes.items()}
        return [qkv, LayerParam("self_attention.linear_qkv.bias", bias_shapes, "rows", qkv.groups), output]

    def transformer_config(self, sizes):
        return super().transformer_config(sizes) | {"add_qkv_bias": True}


SPEC = Qwen2()
