"""Gated DeltaNet, the recurrent module that stands in a layer in place of attention.

Megatron's own `GatedDeltaNet` cannot be built without `fla`, and has no negative eigenvalues.
"""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, copy_to_tensor_model_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional

from megatron_ext.config.delta_net import OUTPUT_NORM_EPS, DeltaNetSizes
from megatron_ext.model.attention import gather_heads, gather_tokens
from megatron_ext.model.backends.delta import choose_kernel
from megatron_ext.model.fused import compiled
from megatron_ext.model.packed_seq import PackedSeqInfo
from megatron_ext.model.parallel import current_device


@compiled
def gated_rms_norm(states: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """Normalizes each head of [tokens, heads, value_dim] in fp32, and multiplies it by the SiLU of its gate."""
    normalized = functional.rms_norm(states.float(), weight.shape, weight, OUTPUT_NORM_EPS)
    return (normalized * functional.silu(gate.float())).to(states.dtype)


def empty_parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=current_device(), dtype=config.params_dtype))


class GatedRMSNorm(nn.Module):
    """The norm on each head's output. All heads share its weight."""

    def __init__(self, config: TransformerConfig, value_dim: int) -> None:
        super().__init__()
        self.weight = empty_parameter(config, value_dim)

    def forward(self, states: Tensor, gate: Tensor) -> Tensor:
        # Each tensor-parallel rank has the gradient of its own heads, and this sums them.
        return gated_rms_norm(states, gate, copy_to_tensor_model_parallel_region(self.weight.float()))


class DeltaCore(nn.Module):
    """The convolution and the delta rule, on all tokens and this rank's heads. As a module, it can be timed."""

    def __init__(self, sizes: DeltaNetSizes, dtype: torch.dtype) -> None:
        super().__init__()
        self.sizes = sizes
        self.kernel = choose_kernel(sizes, dtype).kernel

    def forward(self, qkv: Tensor, conv_weight: Tensor, log_decay: Tensor, beta: Tensor, cu_seqlens: Tensor) -> Tensor:
        return self.kernel(qkv, conv_weight, log_decay, beta, cu_seqlens, self.sizes)


class GatedDeltaNet(nn.Module):
    """Gated DeltaNet over a packed sequence. Tensor and context parallelism both divide its key heads.

    The rows of each parameter go head by head, so a rank's share is one range of them. `column_linear` and `row_linear`
    are the back end's classes of linear layer.
    """

    def __init__(
        self, config: TransformerConfig, sizes: DeltaNetSizes, column_linear: Any, row_linear: Any, **_: Any
    ) -> None:
        super().__init__()
        self.cp_size = config.context_parallel_size
        self.tp_sizes = sizes.split(config.tensor_model_parallel_size)
        self.core = DeltaCore(self.tp_sizes.split(self.cp_size), config.params_dtype)

        def linear(linear_class: Any, in_features: int, out_features: int, **options: Any) -> nn.Module:
            options |= {"bias": False, "skip_bias_add": False, "is_expert": False}
            return linear_class(in_features, out_features, config=config, init_method=config.init_method, **options)

        hidden_size = config.hidden_size
        value_size = sizes.value_heads * sizes.value_dim
        self.linear_in = linear(column_linear, hidden_size, sizes.channels, gather_output=False)
        # Two features a head are too few for Transformer Engine's FP8 products.
        self.linear_ab = linear(ColumnParallelLinear, hidden_size, 2 * sizes.value_heads)
        self.linear_gate = linear(column_linear, hidden_size, value_size, gather_output=False)
        self.out_norm = GatedRMSNorm(config, sizes.value_dim)
        self.linear_out = linear(row_linear, value_size, hidden_size, input_is_parallel=True)
        self.conv_weight = empty_parameter(config, self.tp_sizes.channels, 1, sizes.conv_width)
        self.A_log = empty_parameter(config, self.tp_sizes.value_heads)
        self.dt_bias = empty_parameter(config, self.tp_sizes.value_heads)

    def forward(self, hidden: Tensor, *, packed_seq_params: PackedSeqInfo, **_: Any) -> tuple[Tensor, None]:
        """Takes [tokens, 1, hidden_size]. Returns the same shape, and None for the bias that Megatron expects."""
        qkv = self.linear_in(hidden)[0][:, 0]
        log_decay, beta = self._decay_and_beta(hidden)
        conv_weight = self.conv_weight[:, 0]
        if self.cp_size > 1:
            qkv, log_decay, beta = map(gather_tokens, (qkv, log_decay, beta))
            conv_weight = conv_weight.chunk(self.cp_size)[parallel_state.get_context_parallel_rank()]
        states = self.core(qkv, conv_weight, log_decay, beta, packed_seq_params.cu_seqlens_q)
        if self.cp_size > 1:
            states = gather_heads(states)
        gated = self.out_norm(states, self.linear_gate(hidden)[0].view(states.shape))
        return self.linear_out(gated.flatten(1)[:, None])[0], None

    def _decay_and_beta(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logarithm of each token's decay, and its write strength. Both are [tokens, heads / tp], fp32."""
        step_logits, beta_logits = self.linear_ab(hidden)[0][:, 0].float().unflatten(1, (-1, 2)).unbind(2)
        log_decay = -self.A_log.float().exp() * functional.softplus(step_logits + self.dt_bias)
        return log_decay, self.tp_sizes.max_beta * beta_logits.sigmoid()
