"""A decoder layer of any family, as a Megatron spec. Parameters have the same names on either back end."""

from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from megatron_ext.architecture import Architecture
from megatron_ext.model.attention import CoreAttention
from megatron_ext.model.world import device


class Norm(nn.RMSNorm):
    """Megatron's own fallback refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, device=device(), dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class ProjectionNorm(nn.Module):
    """An RMS norm across all heads, although each tensor-parallel rank holds only some of them."""

    def __init__(self, config: TransformerConfig, heads: int) -> None:
        super().__init__()
        self.eps, self.ranks = config.layernorm_epsilon, config.tensor_model_parallel_size
        size = heads * config.kv_channels // self.ranks
        self.weight = nn.Parameter(torch.ones(size, device=device(), dtype=config.params_dtype))

    def forward(self, heads: Tensor) -> Tensor:
        flat = heads.flatten(-2)
        if self.ranks == 1:
            return nn.functional.rms_norm(flat, self.weight.shape, self.weight, self.eps).view_as(heads)
        own = flat.float().square().mean(-1, keepdim=True) / self.ranks
        # Every rank uses the sum, so its gradient is summed too.
        mean_square = copy_to_tensor_model_parallel_region(reduce_from_tensor_model_parallel_region(own))
        return (flat * torch.rsqrt(mean_square + self.eps) * self.weight).to(heads.dtype).view_as(heads)


class Attention(SelfAttention):
    def __init__(self, config: TransformerConfig, *args: Any, post_norm: Any, projection_norm: bool, **kwargs: Any):
        super().__init__(config, *args, **kwargs)
        self.post_norm = post_norm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)
        # Not under Megatron's name q_layernorm: it sums that one's gradient as if every rank held a copy.
        self.q_norm = ProjectionNorm(config, config.num_attention_heads) if projection_norm else nn.Identity()
        self.k_norm = ProjectionNorm(config, config.num_query_groups) if projection_norm else nn.Identity()

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = super().get_query_key_value_tensors(*args, **kwargs)
        return self.q_norm(query), self.k_norm(key), value

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return self.post_norm(super().forward(*args, **kwargs)[0]), None


class FeedForward(MLP):
    def __init__(
        self, config: TransformerConfig, submodules: MLPSubmodules, post_norm: Any, pg_collection: Any, **_: Any
    ):
        super().__init__(config, submodules, ffn_hidden_size=config.ffn_hidden_size, tp_group=pg_collection.tp)
        self.post_norm = post_norm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return self.post_norm(super().forward(*args, **kwargs)[0]), None


def spec_provider(engine: bool) -> Any:
    if not engine:
        return LocalSpecProvider()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    return TESpecProvider()


def block_spec(architecture: Architecture, layers: int, engine: bool) -> TransformerBlockSubmodules:
    family, provider = architecture.family, spec_provider(engine)
    norm = provider.layer_norm(rms_norm=True) if engine else Norm
    before, after = (IdentityOp, norm) if family.norm_after else (norm, IdentityOp)
    head_norm = norm if family.qk_norm == "head" else None
    column, row = provider.column_parallel_linear(), provider.row_parallel_linear()
    attention = ModuleSpec(
        module=Attention,
        params={
            "attn_mask_type": AttnMaskType.causal,
            "post_norm": after,
            "projection_norm": family.qk_norm == "projection",
        },
        submodules=SelfAttentionSubmodules(
            linear_qkv=column,
            core_attention=partial(CoreAttention, architecture, provider.core_attention() if engine else None),
            linear_proj=row,
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        ),
    )
    submodules = TransformerLayerSubmodules(
        input_layernorm=before,
        self_attention=attention,
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=before,
        mlp=partial(FeedForward, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row), post_norm=after),
        mlp_bda=get_bias_dropout_add,
    )
    return TransformerBlockSubmodules([ModuleSpec(module=TransformerLayer, submodules=submodules)] * layers, norm)
