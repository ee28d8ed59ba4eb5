"""Gradient accumulation fusion in plain torch: a weight's gradient is added straight to Megatron's `main_grad`."""

import torch
from torch import Tensor


def accumulate_weight_grad(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """Adds `grad_output.T @ inputs` to `main_grad`, like Apex's `wgrad_gemm_accum_fp32`.

    `inputs` is [tokens, in_features], `grad_output` is [tokens, out_features], and `main_grad` is
    [out_features, in_features] in fp32.
    """
    if inputs.dtype == main_grad.dtype:
        main_grad.addmm_(grad_output.T, inputs)
    elif main_grad.is_cuda:
        torch.addmm(main_grad, grad_output.T, inputs, out_dtype=main_grad.dtype, out=main_grad)
    else:
        main_grad.add_(grad_output.T @ inputs)
