"""The kernel check's part for FP8 on the torch back end: each linear layer by itself, against its products in bf16.

A whole model would not do. It magnifies FP8's rounding until its gradient is off by a quarter with two layers, and
that would hide most faults.
"""

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ext.config.architecture import Architecture
from megatron_ext.model.fp8_linear import Fp8Products
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.parallel import ParallelState, current_device
from recipes.schema.training import RuntimeConfig

TOKENS = 72
"""No multiple of 16, so that padding is checked too."""
PRODUCT_TOLERANCE = 0.1
"""The allowed relative error of a product. Rounding gives 0.04 in the forward pass, and 0.06 in the backward pass."""


def three_products(linear: nn.Module, seed: int) -> list[Tensor]:
    """Returns a linear layer's output and the gradients of its input and weight, for values that the seed decides."""
    generator = torch.Generator().manual_seed(seed)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(current_device(), torch.bfloat16)

    for parameter in linear.parameters():
        parameter.data.copy_(random(*parameter.shape))
    weight = linear.get_parameter("weight")
    main_grad = vars(weight)["main_grad"] = torch.zeros_like(weight, dtype=torch.float32)
    inputs = random(TOKENS, 1, weight.shape[1]).requires_grad_()
    output, _ = linear(inputs)
    (grad_inputs,) = torch.autograd.grad(output, inputs, random(*output.shape))
    return [output.detach().float(), grad_inputs.float(), main_grad]


def fp8_product_error(miniature: Architecture, runtime: RuntimeConfig, parallel: ParallelState) -> float:
    """Returns the largest relative error of any FP8 product on any rank. All ranks must call it."""
    errors = []
    for module in PackedGPTModel(miniature, runtime, parallel).modules():
        if isinstance(module, Fp8Products):
            in_fp8 = three_products(module.train(), parallel.rank)
            in_bf16 = three_products(module.eval(), parallel.rank)
            errors += [float((fp8 - bf16).norm() / bf16.norm()) for fp8, bf16 in zip(in_fp8, in_bf16, strict=True)]
    return float(np.max(np.concatenate(parallel.all_gather_object(errors))))
