"""The fp64 mean of bf16 tensors, rounded once, in one compiled pass. Import it late: numba takes a while to load."""

import numba
import numpy as np

BLOCK = 2048
# An fp64 has this many bits more than a bf16.
SPARE = 45
SMALLEST_NORMAL = 2.0**-126
# Adding this and taking it away rounds to a multiple of bf16's smallest number.
SUBNORMAL_ROUNDER = 1.5 * 2.0 ** (52 - 133)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def bf16_mean(parts: tuple[np.ndarray, ...], shares: np.ndarray, divisor: float, mean: np.ndarray) -> None:
    """`parts` and `mean` hold bf16's bits."""
    total, single = np.empty(BLOCK, np.float64), np.empty(BLOCK, np.float32)
    total_bits, single_bits = total.view(np.int64), single.view(np.uint32)
    for start in range(0, len(mean), BLOCK):
        place = mean[start : start + BLOCK]
        total[:] = 0
        for number in range(len(parts)):
            part, share = parts[number][start : start + BLOCK], shares[number]
            for at in range(len(place)):
                single_bits[at] = np.uint32(part[at]) << 16
            for at in range(len(place)):
                total[at] += share * single[at]
        for at in range(len(place)):
            value = total[at] / divisor
            tiny = np.copysign(value + SUBNORMAL_ROUNDER - SUBNORMAL_ROUNDER, value)
            total[at] = tiny if abs(value) < SMALLEST_NORMAL else value
        for at in range(len(place)):
            bits = total_bits[at]
            # To the nearest, and from halfway to the even one.
            total_bits[at] = (bits + (1 << (SPARE - 1)) - 1 + ((bits >> SPARE) & 1)) >> SPARE << SPARE
        for at in range(len(place)):
            single[at] = total[at]
        for at in range(len(place)):
            place[at] = single_bits[at] >> 16
