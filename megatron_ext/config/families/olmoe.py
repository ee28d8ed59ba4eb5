"""OLMoE."""

from typing import TYPE_CHECKING, Any

from megatron_ext.config.experts import MoeSpec, published_balance_coefficient
from megatron_ext.config.families.base import LayerBuilder, LayerParam, ReferenceLayer
from megatron_ext.config.sizes import ModelSizes, RouterLosses
from midtrain_common.files import Json

if TYPE_CHECKING:
    from torch import Tensor

Z_LOSS_COEFFICIENT = 0.001
"""As OLMoE's paper and OLMo-core have it. transformers has no router z-loss, so its config has no such field."""


class Olmoe(MoeSpec):
    """A mixture of experts with OLMo 2's QK-norm across all heads."""

    model_type = "olmoe"
    hf_class = "OlmoeForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 4096,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    fixed_fields = {**MoeSpec.fixed_fields, "clip_qkv": None}
    expert_size_field = "intermediate_size"

    def router_losses(self, sizes: ModelSizes, config: Json) -> RouterLosses:
        # The config repeats the training's coefficient, which weighted a mean over the layers.
        return RouterLosses(published_balance_coefficient(config, 0.01), Z_LOSS_COEFFICIENT, "sequence")

    def norm_params(self, sizes: ModelSizes) -> list[LayerParam]:
        q_size = sizes.num_heads * sizes.head_dim
        kv_size = sizes.num_kv_heads * sizes.head_dim
        return [
            *super().norm_params(sizes),
            LayerParam("self_attention.q_norm.weight", {"self_attn.q_norm.weight": (q_size,)}, "rows"),
            LayerParam("self_attention.k_norm.weight", {"self_attn.k_norm.weight": (kv_size,)}, "rows"),
        ]

    def layer_spec(self, sizes: ModelSizes, builder: LayerBuilder) -> Any:
        return builder.layer(builder.attention(qk_norm="all_heads"), builder.moe(), pre_norm=True)

    def reference_qk_norm(self, layer: ReferenceLayer, projected: "Tensor", module: str) -> "Tensor":
        return layer.rms_norm(projected, module)


SPEC = Olmoe()
