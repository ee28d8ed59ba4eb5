"""The modules that decoder layers are made of, and their Megatron specs. Parameter names are the same on each back end.

A module that stands in for one of Megatron's says what Megatron's lacks.
"""

from functools import partial
from typing import Any, Literal

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import (
    checkpoint,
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
from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.model import fused
from megatron_ext.model.attention import CoreAttention
from megatron_ext.model.delta_net import GatedDeltaNet
from megatron_ext.model.experts import moe_spec
from megatron_ext.model.fp8_linear import Fp8SpecProvider
from megatron_ext.model.packed_seq import PackedSeqInfo
from megatron_ext.model.parallel import current_device
from megatron_ext.ops.rope import CosSin


class RMSNorm(nn.Module):
    """An RMS norm for the torch back end. Megatron's `WrappedTorchNorm` refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, device=current_device(), dtype=config.params_dtype))
        # With this attribute, Megatron sums the weight's gradient over the tensor-parallel ranks.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return fused.rms_norm(hidden, self.weight, self.eps)


class LayerNorm(RMSNorm):
    """A LayerNorm for the torch back end. Megatron's that allows sequence parallelism, `FusedLayerNorm`, needs Apex."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(config, hidden_size, eps)
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        vars(self.bias)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return fused.layer_norm(hidden, self.weight, self.bias, self.eps)


class QKNormWeight(nn.Module):
    """The weight of a QK-norm, which attention applies itself, fused with RoPE.

    Calling the module returns the weight: with `overlap_param_gather`, that call is what waits for its all-gather.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size, device=current_device(), dtype=config.params_dtype))

    def forward(self) -> Tensor:
        return self.weight


def rms_norm_across_tp_ranks(states: Tensor, weight: Tensor, config: TransformerConfig) -> Tensor:
    """Applies an RMS norm over all heads to [tokens, heads / tp, head_dim]. `weight` covers this rank's heads.

    Megatron's QK-norm spans one head only.
    """
    flat = states.flatten(-2)
    local_share = flat.float().square().mean(-1, keepdim=True) / config.tensor_model_parallel_size
    # Every rank uses the sum, so its gradient is summed too.
    mean_square = copy_to_tensor_model_parallel_region(reduce_from_tensor_model_parallel_region(local_share))
    return (flat * torch.rsqrt(mean_square + config.layernorm_epsilon) * weight).to(states.dtype).view(states.shape)


def with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    """Adds the bias that Megatron's modules return separately under `skip_bias_add`."""
    return output if bias is None else output + bias


class PackedSelfAttention(SelfAttention):
    """Megatron's attention projections, with the QKV split, the QK-norm and this layer's RoPE fused into one pass.

    Megatron's `forward` makes a pass for each of the three, and without Transformer Engine its RoPE reads `cu_seqlens`
    back to the host in every layer.

    `post_norm` is the class of the norm on the output, or `IdentityOp`. `norm_all_heads` adds OLMo's QK-norm, which
    spans all heads; a QK-norm on each head comes through Megatron's `q_layernorm` and `k_layernorm`.
    """

    def __init__(self, config: TransformerConfig, *args: Any, post_norm: Any, norm_all_heads: bool, **kwargs: Any):
        super().__init__(config, *args, **kwargs)
        self.post_norm = post_norm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)
        # These are sharded by head. Under the name q_layernorm, Megatron would sum their gradients as if replicated.
        q_size = self.num_attention_heads_per_partition * config.kv_channels
        kv_size = self.num_query_groups_per_partition * config.kv_channels
        self.q_norm = QKNormWeight(config, q_size) if norm_all_heads else None
        self.k_norm = QKNormWeight(config, kv_size) if norm_all_heads else None

    def forward(self, hidden: Tensor, *, packed_seq_params: PackedSeqInfo, **_: Any) -> tuple[Tensor, None]:
        """Takes [tokens, 1, hidden_size]. Returns the same shape, and None for the bias that Megatron expects."""
        mixed_qkv = with_bias(*self.linear_qkv(hidden))
        attend = partial(self._attend, packed_seq_params)
        if self.checkpoint_core_attention and self.training:
            # Megatron's own checkpoint begins after RoPE. That saves nothing, since no kernel here keeps the scores.
            context = checkpoint(attend, False, mixed_qkv)
        else:
            context = attend(mixed_qkv)
        return self.post_norm(with_bias(*self.linear_proj(context[:, None]))), None

    def _attend(self, packed_seq: PackedSeqInfo, mixed_qkv: Tensor) -> Tensor:
        cos_sin = packed_seq.cos_sin_by_layer_type.get(self.core_attention.rope_key)
        return self.core_attention(*self._query_key_value(mixed_qkv, cos_sin), packed_seq)

    def _query_key_value(self, mixed_qkv: Tensor, cos_sin: CosSin | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each as [tokens, heads / tp, head_dim], with the QK-norm and RoPE applied."""
        config = self.config
        num_groups = self.num_query_groups_per_partition
        eps = config.layernorm_epsilon
        if self.q_norm and self.k_norm and config.tensor_model_parallel_size > 1:
            query, key, value = fused.split_qkv(mixed_qkv, num_groups, config.kv_channels)
            query = rms_norm_across_tp_ranks(query, self.q_norm(), config)
            key = rms_norm_across_tp_ranks(key, self.k_norm(), config)
            return fused.norm_and_rope(query, None, eps, cos_sin), fused.norm_and_rope(key, None, eps, cos_sin), value
        q_norm = self.q_norm or self.q_layernorm
        k_norm = self.k_norm or self.k_layernorm
        q_weight = q_norm() if q_norm else None
        k_weight = k_norm() if k_norm else None
        return fused.attention_inputs(mixed_qkv, num_groups, config.kv_channels, q_weight, k_weight, eps, cos_sin)


class FinishedMLP(MLP):
    """Megatron's MLP, whose output is then given its bias and `post_norm`: the class of a norm, or `IdentityOp`.

    `TransformerLayer` has no slot for that norm. And under `recompute: mlp`, a bias that is handed on becomes an output
    of Megatron's checkpoint, whose backward pass then calls itself without end.
    """

    def __init__(
        self, config: TransformerConfig, submodules: MLPSubmodules, post_norm: Any, pg_collection: Any, **_: Any
    ):
        super().__init__(config, submodules, ffn_hidden_size=config.ffn_hidden_size, tp_group=pg_collection.tp)
        self.post_norm = post_norm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Takes [tokens, 1, hidden_size]. Returns the same shape, and None for the bias that Megatron expects."""
        return self.post_norm(with_bias(*super().forward(hidden))), None


class ParallelResidualLayer(TransformerLayer):
    """A layer that computes `x + attention(norm(x)) + mlp(norm(x))`, as GPT-NeoX does. Megatron has none.

    It changes only what the two halves of Megatron's layer hand on, so their options, such as recomputation, apply.
    """

    def _forward_attention(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        self._with_attention, context = super()._forward_attention(hidden_states, *args, **kwargs)
        return hidden_states, context

    def _forward_post_mlp(self, mlp_output_with_bias: tuple[Tensor, Tensor | None], residual: Tensor) -> Tensor:
        residual = self._with_attention
        del self._with_attention
        return super()._forward_post_mlp(mlp_output_with_bias, residual)


class BackendLayerBuilder:
    """The `LayerBuilder` that a family's `layer_spec` is given, for torch or for Transformer Engine."""

    def __init__(self, sizes: Architecture, use_te: bool, use_fp8: bool) -> None:
        self.sizes = sizes
        is_rms_norm = sizes.spec.normalization == "RMSNorm"
        if use_te:
            from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

            self.provider = TESpecProvider()
            self.norm = self.provider.layer_norm(rms_norm=is_rms_norm)
            self.te_attention_class = self.provider.core_attention()
        else:
            self.provider = Fp8SpecProvider() if use_fp8 else LocalSpecProvider()
            self.norm = RMSNorm if is_rms_norm else LayerNorm
            self.te_attention_class = None

    def attention(self, *, post_norm: bool = False, qk_norm: Literal["per_head", "all_heads"] | None = None) -> Any:
        per_head_norm = QKNormWeight if qk_norm == "per_head" else None
        return ModuleSpec(
            module=PackedSelfAttention,
            params={
                "attn_mask_type": AttnMaskType.causal,
                "post_norm": self._norm_if(post_norm),
                "norm_all_heads": qk_norm == "all_heads",
            },
            submodules=SelfAttentionSubmodules(
                linear_qkv=self.provider.column_parallel_linear(),
                core_attention=partial(CoreAttention, self.sizes, self.te_attention_class),
                linear_proj=self.provider.row_parallel_linear(),
                q_layernorm=per_head_norm,
                k_layernorm=per_head_norm,
            ),
        )

    def gated_delta_net(self) -> Any:
        params = {
            "sizes": DeltaNetSizes.of(self.sizes),
            "column_linear": self.provider.column_parallel_linear(),
            "row_linear": self.provider.row_parallel_linear(),
        }
        return ModuleSpec(module=GatedDeltaNet, params=params)

    def mlp(self, *, post_norm: bool = False) -> Any:
        submodules = MLPSubmodules(
            linear_fc1=self.provider.column_parallel_linear(), linear_fc2=self.provider.row_parallel_linear()
        )
        return partial(FinishedMLP, submodules=submodules, post_norm=self._norm_if(post_norm))

    def moe(self) -> Any:
        return moe_spec()

    def layer(self, attention: Any, mlp: Any, *, pre_norm: bool, parallel_residual: bool = False) -> ModuleSpec:
        submodules = TransformerLayerSubmodules(
            input_layernorm=self._norm_if(pre_norm),
            self_attention=attention,
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=self._norm_if(pre_norm),
            mlp=mlp,
            mlp_bda=get_bias_dropout_add,
        )
        return ModuleSpec(
            module=ParallelResidualLayer if parallel_residual else TransformerLayer, submodules=submodules
        )

    def _norm_if(self, is_wanted: bool) -> Any:
        return self.norm if is_wanted else IdentityOp


def block_spec(
    architecture: Architecture, layer_indices: range, use_te: bool, use_fp8: bool
) -> TransformerBlockSubmodules:
    """Returns the spec of one chunk's `TransformerBlock`: these layers of the whole model, and the final norm."""
    builder = BackendLayerBuilder(architecture, use_te, use_fp8)
    layer_specs = [architecture.spec_of(layer).layer_spec(architecture, builder) for layer in layer_indices]
    return TransformerBlockSubmodules(layer_specs, builder.norm)
