"""Matrix products in FP8 with one scale for each tensor, through `torch._scaled_mm`.

This is the recipe of OLMo 3's long-context stage, OLMo-core's `AOFloat8LinearConfig.recommended()`. Each scale comes
from the tensor's present values, so there is no history to save. It is a power of two, so it changes no mantissa: a
value rounds alike whatever else is in its tensor, unless it is so much smaller than the largest that it underflows.
That is why ranks need not agree on a scale, and why a fused QKV or gate-and-up matrix needs only one.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FORWARD_DTYPE = torch.float8_e4m3fn
"""For activations and weights."""
GRAD_DTYPE = torch.float8_e5m2
"""For the gradients of activations, which need the wider range."""
ALIGNMENT = 16
"""cuBLAS takes FP8 matrices only with sizes that are multiples of this."""
LEAST_AMAX = 1e-12
"""Keeps the scale of a tensor of zeros finite."""
LEAST_CAPABILITY = (8, 9)
"""The compute capability of the first GPUs with FP8."""


class Fp8Matrix(NamedTuple):
    """A matrix times `scale`, in FP8. It is row-major, with zeros added up to multiples of `ALIGNMENT`."""

    values: Tensor
    scale: Tensor


def scale_for(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the largest power of two by which the matrix can be multiplied within `dtype`'s range, in fp32."""
    # A compiled division in fp32 is approximate.
    amax = matrix.abs().max().double().clamp(min=LEAST_AMAX)
    return (torch.finfo(dtype).max / amax).float().log2().floor().exp2()


def quantize(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Fp8Matrix:
    """Rounds a matrix of any strides to FP8. A value that is not finite leaves a NaN in each product."""
    rows, columns = matrix.shape
    if rows % ALIGNMENT or columns % ALIGNMENT:
        matrix = functional.pad(matrix, (0, -columns % ALIGNMENT, 0, -rows % ALIGNMENT))
    # torch's cast does not saturate, and the logarithm in `scale_for` may round up.
    limit = torch.finfo(dtype).max
    return Fp8Matrix((matrix.float() * scale).clamp(-limit, limit).to(dtype).contiguous(), scale)


def cast(matrix: Tensor) -> Fp8Matrix:
    """Returns activations or a weight in FP8."""
    return quantize(matrix, scale_for(matrix, FORWARD_DTYPE), FORWARD_DTYPE)


def cast_transposed(matrix: Tensor, scale: Tensor) -> Fp8Matrix:
    """Returns the transpose of what `cast` returned. The backward pass sums over the other dimension."""
    return quantize(matrix.T, scale, FORWARD_DTYPE)


def cast_grad(grad: Tensor) -> tuple[Fp8Matrix, Fp8Matrix]:
    """Returns an output's gradient in FP8, and its transpose."""
    scale = scale_for(grad, GRAD_DTYPE)
    return quantize(grad, scale, GRAD_DTYPE), quantize(grad.T, scale, GRAD_DTYPE)


def product(
    left: Fp8Matrix, right: Fp8Matrix, shape: tuple[int, int], dtype: torch.dtype, fast_accum: bool = False
) -> Tensor:
    """Returns `left @ right.T`, which has `shape` without the padding. Both hold the summed dimension last.

    With `fast_accum`, a GPU sums with the tensor cores' fewer bits throughout.
    """
    # CUDA's rules, which torch does not apply on a CPU.
    for values in (left.values, right.values):
        assert values.stride() == (values.shape[1], 1)
        assert not any(size % ALIGNMENT for size in values.shape)
    assert FORWARD_DTYPE in (left.values.dtype, right.values.dtype)
    padded = torch._scaled_mm(
        left.values,
        right.values.T,
        scale_a=left.scale.reciprocal(),
        scale_b=right.scale.reciprocal(),
        out_dtype=dtype,
        use_fast_accum=fast_accum,
    )
    return (
        padded if padded.shape == shape else padded[: shape[0], : shape[1]].clone(memory_format=torch.contiguous_format)
    )
