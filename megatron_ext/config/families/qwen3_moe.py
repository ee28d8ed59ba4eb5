"""Qwen 3's mixtures of experts."""

from typing import Any

from megatron_ext.config.experts import MoeSpec, published_balance_coefficient
from megatron_ext.config.families.base import LayerBuilder
from megatron_ext.config.families.qwen3 import Qwen3
from megatron_ext.config.sizes import ModelSizes, RouterLosses
from midtrain_common.files import Json


class Qwen3Moe(Qwen3, MoeSpec):
    """Qwen 3's attention, and experts in every layer."""

    model_type = "qwen3_moe"
    hf_class = "Qwen3MoeForCausalLM"
    config_defaults = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    }
    fixed_fields = {
        **Qwen3.fixed_fields,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        # Qwen3-Coder's configs state these three, which transformers does not read.
        "qkv_bias": False,
        "use_qk_norm": True,
        "shared_expert_intermediate_size": 0,
    }
    inert_fields = (*Qwen3.inert_fields, *MoeSpec.inert_fields)
    expert_size_field = "moe_intermediate_size"

    def router_losses(self, sizes: ModelSizes, config: Json) -> RouterLosses:
        # The report names a balance loss over the global batch, and no z-loss. The only published coefficient is the
        # config's, for transformers' loss, in which the experts' shares sum to top_k.
        balance_loss = published_balance_coefficient(config, 0.001) * self.expert_sizes(sizes).top_k
        return RouterLosses(balance_loss, 0.0, "batch")

    def layer_spec(self, sizes: ModelSizes, builder: LayerBuilder) -> Any:
        return builder.layer(builder.attention(qk_norm="per_head"), builder.moe(), pre_norm=True)


SPEC = Qwen3Moe()
