"""The polynomial hash of a run of letters, which can be had in constant time for any run of a text.

With all arithmetic modulo 2**64, let `prefix_sums[n]` be the sum of `letter[i] * BASE**i` over i < n. The hash of
letters start to end is then `mix_bits((prefix_sums[end] - prefix_sums[start]) * BASE**-start)`, wherever they stand.
Signatures in workdirs are made of these hashes, so none of this may change.
"""

import functools

import numpy as np

BASE = 0x9E3779B97F4A7C15
"""It is odd, and so has an inverse modulo 2**64."""
POWER_BITS = 14
"""`inverse_powers` covers exponents of twice as many bits, which is more than the longest document has letters."""


def mix_bits(values: np.ndarray) -> np.ndarray:
    """A one-to-one scramble of uint64 values of any shape, after which the low bits depend on the high ones too."""
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ (values >> np.uint64(29))


@functools.cache
def inverse_powers() -> np.ndarray:
    """[2, 2**POWER_BITS] uint64. BASE**-n is `[0, the low POWER_BITS bits of n]` times `[1, the other bits of n]`."""
    inverse = pow(BASE, -1, 2**64)
    factors = np.empty((2, 1 << POWER_BITS), np.uint64)
    factors[0] = inverse
    factors[1] = pow(inverse, 1 << POWER_BITS, 2**64)
    factors[:, 0] = 1
    return np.cumprod(factors, axis=1)
