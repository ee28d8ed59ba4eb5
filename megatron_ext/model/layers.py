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

from megatron_ext.config.architecture import Architecture
from megatron_ext.model import fused
from megatron_ext.model.attention import CoreAttention
from megatron_ext.model.packed_seq import PackedSeqInfo
from megatron_ext.model.parallel import device
from megatron_ext.ops.rope import apply_rope


class RMSNorm(nn.Module):
    """Megatron's own fallback refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(hidden_size, device=device(), dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return fused.normalized(hidden, self.weight, self.eps)


class QKNormWeight(nn.Module):
    """The weight of a QK-norm. It is fetched by a call, since that is when an overlapped gather waits for it."""

    def __init__(self, config: TransformerConfig, hidden_size: int, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device(), dtype=config.params_dtype))

    def forward(self) -> Tensor:
        return self.weight


def norm_across_ranks(heads: Tensor, gain: Tensor, config: TransformerConfig) -> Tensor:
    """An RMS norm across all heads, although each tensor-parallel rank holds only some of them."""
    flat = heads.flatten(-2)
    own = flat.float().square().mean(-1, keepdim=True) / config.tensor_model_parallel_size
    # Every rank uses the sum, so its gradient is summed too.
    mean_square = copy_to_tensor_model_parallel_region(reduce_from_tensor_model_parallel_region(own))
    return (flat * torch.rsqrt(mean_square + config.layernorm_epsilon) * gain).to(heads.dtype).view(heads.shape)


class Attention(SelfAttention):
    """Megatron's projections, with the split, the QK-norm and each layer's own RoPE done in one pass."""

    def __init__(self, config: TransformerConfig, *args: Any, post_norm: Any, projection_norm: bool, **kwargs: Any):
        super().__init__(config, *args, **kwargs)
        self.post_norm = post_norm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)
        # Not under Megatron's name q_layernorm: it sums that one's gradient as if every rank held a copy.
        size = config.kv_channels
        self.q_norm = QKNormWeight(config, self.num_attention_heads_per_partition * size) if projection_norm else None
        self.k_norm = QKNormWeight(config, self.num_query_groups_per_partition * size) if projection_norm else None

    def _inputs(self, mixed: Tensor, table: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        config, groups = self.config, self.num_query_groups_per_partition
        q_norm, k_norm = self.q_norm or self.q_layernorm, self.k_norm or self.k_layernorm
        gains = (q_norm and q_norm(), k_norm and k_norm())
        if not self.q_norm or config.tensor_model_parallel_size == 1:
            return fused.attention_inputs(mixed, groups, gains, config.layernorm_epsilon, table)
        query, key, value = fused.split_heads(mixed, groups, config.kv_channels)
        query, key = norm_across_ranks(query, gains[0], config), norm_across_ranks(key, gains[1], config)
        return apply_rope(query, *table), apply_rope(key, *table), value

    def forward(self, hidden: Tensor, *, packed_seq_params: PackedSeqInfo, **_: Any) -> tuple[Tensor, None]:
        inputs = self._inputs(self.linear_qkv(hidden)[0], packed_seq_params.rotations[self.core_attention.kind])
        attended = self.core_attention(*inputs, packed_seq_params)
        return self.post_norm(self.linear_proj(attended[:, None])[0]), None


class SwiGLUMLP(MLP):
    def __init__(
        self, config: TransformerConfig, submodules: MLPSubmodules, post_norm: Any, pg_collection: Any, **_: Any
    ):
        super().__init__(config, submodules, ffn_hidden_size=config.ffn_hidden_size, tp_group=pg_collection.tp)
        self.post_norm = post_norm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        return self.post_norm(self.linear_fc2(fused.gated(self.linear_fc1(hidden)[0]))[0]), None


def spec_provider(engine: bool) -> Any:
    if not engine:
        return LocalSpecProvider()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    return TESpecProvider()


def block_spec(architecture: Architecture, layers: int, engine: bool) -> TransformerBlockSubmodules:
    family, provider = architecture.family, spec_provider(engine)
    norm = provider.layer_norm(rms_norm=True) if engine else RMSNorm
    before, after = (IdentityOp, norm) if family.norm_after else (norm, IdentityOp)
    head_norm = QKNormWeight if family.qk_norm == "head" else None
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
        mlp=partial(SwiGLUMLP, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row), post_norm=after),
        mlp_bda=get_bias_dropout_add,
    )
    return TransformerBlockSubmodules([ModuleSpec(module=TransformerLayer, submodules=submodules)] * layers, norm)
