"""Adding a weight's gradient straight to its fp32 sum, so that it is never written out on its own."""

import torch
from torch import Tensor


def add_weight_gradient(inputs: Tensor, slopes: Tensor, total: Tensor) -> None:
    if inputs.dtype == total.dtype:
        total.addmm_(slopes.T, inputs)
    elif total.is_cuda:
        torch.addmm(total, slopes.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.add_(slopes.T @ inputs)
