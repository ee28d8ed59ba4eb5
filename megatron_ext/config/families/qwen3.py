"""Dense Qwen 3."""

from typing import TYPE_CHECKING, Any

from megatron_ext.config.families.base import LayerBuilder, LayerParam, ModelSpec, ReferenceLayer
from megatron_ext.config.sizes import ModelSizes

if TYPE_CHECKING:
    from torch import Tensor


class Qwen3(ModelSpec):
    """Llama with a QK-norm on each head, which is Megatron's `qk_layernorm`."""

    model_type = "qwen3"
    hf_class = "Qwen3ForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 32768,
        "head_dim": 128,
        "num_key_value_heads": 32,
    }
    fixed_fields = {**ModelSpec.fixed_fields, "use_sliding_window": False}
    inert_fields = (*ModelSpec.inert_fields, "sliding_window", "max_window_layers")

    def norm_params(self, sizes: ModelSizes) -> list[LayerParam]:
        return [
            *super().norm_params(sizes),
            LayerParam("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": (sizes.head_dim,)}),
            LayerParam("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": (sizes.head_dim,)}),
        ]

    def transformer_config(self, sizes: ModelSizes) -> dict[str, Any]:
        return super().transformer_config(sizes) | {"qk_layernorm": True}

    def layer_spec(self, sizes: ModelSizes, builder: LayerBuilder) -> Any:
        return builder.layer(builder.attention(qk_norm="per_head"), builder.mlp(), pre_norm=True)

    def reference_qk_norm(self, layer: ReferenceLayer, projected: "Tensor", module: str) -> "Tensor":
        return layer.rms_norm(projected, module)


SPEC = Qwen3()
