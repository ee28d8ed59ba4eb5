"""OLMo 2."""

from typing import TYPE_CHECKING, Any

from megatron_ext.config.families.base import LayerBuilder, LayerParam, ModelSpec, ReferenceLayer
from megatron_ext.config.sizes import ModelSizes

if TYPE_CHECKING:
    from torch import Tensor


class Olmo2(ModelSpec):
    """Llama with `x + norm(f(x))` in place of `x + f(norm(x))`, and one QK-norm across all heads."""

    model_type = "olmo2"
    hf_class = "Olmo2ForCausalLM"
    config_defaults = {"rms_norm_eps": 1e-5, "rope_theta": 10_000.0, "max_position_embeddings": 2048}

    def norm_params(self, sizes: ModelSizes) -> list[LayerParam]:
        # Stock Megatron has none of these four.
        q_size = sizes.num_heads * sizes.head_dim
        kv_size = sizes.num_kv_heads * sizes.head_dim
        return [
            LayerParam("self_attention.post_norm.weight", {"post_attention_layernorm.weight": (sizes.hidden_size,)}),
            LayerParam("mlp.post_norm.weight", {"post_feedforward_layernorm.weight": (sizes.hidden_size,)}),
            LayerParam("self_attention.q_norm.weight", {"self_attn.q_norm.weight": (q_size,)}, "rows"),
            LayerParam("self_attention.k_norm.weight", {"self_attn.k_norm.weight": (kv_size,)}, "rows"),
        ]

    def layer_spec(self, sizes: ModelSizes, builder: LayerBuilder) -> Any:
        attention = builder.attention(post_norm=True, qk_norm="all_heads")
        return builder.layer(attention, builder.mlp(post_norm=True), pre_norm=False)

    def reference_layer(self, layer: ReferenceLayer, hidden: "Tensor") -> "Tensor":
        hidden = hidden + layer.rms_norm(self.reference_attention(layer, hidden), "post_attention_layernorm")
        return hidden + layer.rms_norm(layer.swiglu_mlp(hidden), "post_feedforward_layernorm")

    def reference_qk_norm(self, layer: ReferenceLayer, projected: "Tensor", module: str) -> "Tensor":
        return layer.rms_norm(projected, module)


SPEC = Olmo2()
