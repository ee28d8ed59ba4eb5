"""Megatron's parallel linear layers with their three products in FP8, for the torch back end.

Parameters, outputs, communication and what is kept for the backward pass stay in bf16, so checkpoints and memory are
those of a bf16 run. In `eval()` mode the products are in bf16 too.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from megatron_ext.model.fused import compiled
from megatron_ext.ops import fp8
from megatron_ext.ops.fp8 import LEAST_CAPABILITY, product
from midtrain_common.errors import MidtrainError

cast = compiled(fp8.cast)
cast_transposed = compiled(fp8.cast_transposed)
cast_grad = compiled(fp8.cast_grad)


def start_gather(inputs: Tensor, tp_group: dist.ProcessGroup) -> tuple[Tensor, Any]:
    """Begins to gather the tokens of all sequence-parallel ranks. Returns their buffer, and the work to wait for."""
    gathered = inputs.new_empty(len(inputs) * tp_group.size(), inputs.shape[1])
    return gathered, dist.all_gather_into_tensor(gathered, inputs, group=tp_group, async_op=True)


class Fp8Linear(torch.autograd.Function):
    """`inputs @ weight.T` for [tokens, in_features], in the place of Megatron's function for a linear layer.

    It communicates as that one does, and adds the weight's gradient to its `main_grad` in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, tp_group: Any, sequence_parallel: bool, allreduce_dgrad: bool
    ) -> Tensor:
        # Detached tensors are all alike to torch.compile, which would otherwise compile each shape for each kind.
        all_inputs = inputs.detach()
        if sequence_parallel:
            all_inputs, gathering = start_gather(all_inputs, tp_group)
            gathering.wait()
        fp8_inputs = cast(all_inputs)
        fp8_weight = cast(weight.detach())
        ctx.save_for_backward(inputs, weight, fp8_inputs.scale, fp8_weight.scale)
        ctx.tp_group = tp_group
        ctx.sequence_parallel = sequence_parallel
        ctx.allreduce_dgrad = allreduce_dgrad
        return product(fp8_inputs, fp8_weight, (len(all_inputs), len(weight)), inputs.dtype, fast_accum=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        inputs, weight, inputs_scale, weight_scale = ctx.saved_tensors
        out_features, in_features = weight.shape
        all_inputs = inputs.detach()
        if ctx.sequence_parallel:
            all_inputs, gathering = start_gather(all_inputs, ctx.tp_group)

        fp8_grad, fp8_grad_transposed = cast_grad(grad_output.contiguous())
        fp8_weight = cast_transposed(weight.detach(), weight_scale)
        local_grad = product(fp8_grad, fp8_weight, (len(grad_output), in_features), inputs.dtype)

        # The sum over the ranks runs beside the weight's product.
        grad_inputs = local_grad
        summing = None
        if ctx.sequence_parallel:
            gathering.wait()
            grad_inputs = torch.empty_like(inputs)
            summing = dist.reduce_scatter_tensor(grad_inputs, local_grad, group=ctx.tp_group, async_op=True)
        elif ctx.allreduce_dgrad:
            summing = dist.all_reduce(grad_inputs, group=ctx.tp_group, async_op=True)

        fp8_inputs = cast_transposed(all_inputs, inputs_scale)
        weight.main_grad.add_(product(fp8_grad_transposed, fp8_inputs, (out_features, in_features), torch.float32))
        weight.grad_added_to_main_grad = True
        if summing:
            summing.wait()
        # DDP's hook, which starts the reduction, needs some gradient. With the flag above it does not read it.
        return grad_inputs, torch.empty_like(weight), None, None, None


class Fp8Products:
    """Overrides the method through which both of Megatron's linear layers multiply."""

    training: bool

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        if not self.training:
            return super()._forward_impl(input, weight, bias, **options)  # type: ignore[misc]
        communication = (options["tp_group"], options["sequence_parallel"], options["allreduce_dgrad"])
        output = Fp8Linear.apply(input.flatten(0, -2).contiguous(), weight, *communication)
        output = output.view(-1, *input.shape[1:-1], len(weight))
        return output if bias is None else output + bias


class Fp8ColumnParallelLinear(Fp8Products, ColumnParallelLinear):
    pass


class Fp8RowParallelLinear(Fp8Products, RowParallelLinear):
    pass


class Fp8SpecProvider(LocalSpecProvider):
    """Megatron's modules for the torch back end, with FP8 linear layers. It refuses a GPU that has no FP8."""

    def __init__(self) -> None:
        if torch.cuda.is_available() and torch.cuda.get_device_capability() < LEAST_CAPABILITY:
            raise MidtrainError(
                f"precision: fp8 needs a GPU of compute capability 8.9 or more, such as an H100 or an L40S, and this "
                f"one is {torch.cuda.get_device_name()}. Set precision to bf16."
            )

    def column_parallel_linear(self) -> type:
        return Fp8ColumnParallelLinear

    def row_parallel_linear(self) -> type:
        return Fp8RowParallelLinear
