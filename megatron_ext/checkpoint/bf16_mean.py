"""The fp64 mean of bf16 tensors, rounded once, in one compiled pass. Import it late: numba takes a while to load."""

import numpy as np

from data_prep.text.compiled import kernel

BLOCK_ELEMENTS = 2048
EXTRA_BITS = 45
"""How many more mantissa bits an fp64 has than a bf16."""
SMALLEST_NORMAL = 2.0**-126
SUBNORMAL_ROUNDER = 1.5 * 2.0 ** (52 - 133)
"""Adding this and taking it away rounds an fp64 to a multiple of 2**-133, the smallest bf16."""


@kernel(error_model="numpy")
def bf16_mean(parts: tuple[np.ndarray, ...], shares: np.ndarray, divisor: float, out: np.ndarray) -> None:
    """Writes `sum(share * part) / divisor` to `out`. It and each part are flat uint16 arrays of bf16 bits.

    Each loop does one thing to one block, so that the compiler vectorizes it.
    """
    fp64 = np.empty(BLOCK_ELEMENTS, np.float64)
    fp32 = np.empty(BLOCK_ELEMENTS, np.float32)
    fp64_bits = fp64.view(np.int64)
    fp32_bits = fp32.view(np.uint32)
    for start in range(0, len(out), BLOCK_ELEMENTS):
        out_block = out[start : start + BLOCK_ELEMENTS]
        size = len(out_block)
        fp64[:] = 0
        for part_index in range(len(parts)):
            part = parts[part_index][start : start + BLOCK_ELEMENTS]
            share = shares[part_index]
            for i in range(size):
                # A bf16 is the upper half of an fp32.
                fp32_bits[i] = np.uint32(part[i]) << 16
            for i in range(size):
                fp64[i] += share * fp32[i]
        for i in range(size):
            mean = fp64[i] / divisor
            subnormal = np.copysign(mean + SUBNORMAL_ROUNDER - SUBNORMAL_ROUNDER, mean)
            fp64[i] = subnormal if abs(mean) < SMALLEST_NORMAL else mean
        for i in range(size):
            bits = fp64_bits[i]
            # Round to the nearest bf16, and ties to the even one. The casts below are then exact.
            fp64_bits[i] = (bits + (1 << (EXTRA_BITS - 1)) - 1 + ((bits >> EXTRA_BITS) & 1)) >> EXTRA_BITS << EXTRA_BITS
        for i in range(size):
            fp32[i] = fp64[i]
        for i in range(size):
            out_block[i] = fp32_bits[i] >> 16
