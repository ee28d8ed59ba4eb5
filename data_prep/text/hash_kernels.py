"""The hashing loops that run over every character of a corpus, compiled by numba.

Import this module inside the function that needs it: numba takes a while to load.
"""

import numba
import numpy as np

from data_prep.text.characters import GAP, INVISIBLE, LETTER, PAGE_SIZE, SINGLE, TABLE_SIZE
from data_prep.text.hashing import BASE, POWER_BITS, mix_bits

kernel = numba.njit(cache=True, nogil=True)
inlined = numba.njit(cache=True, inline="always")
compiled_mix_bits = inlined(mix_bits)
Array = np.ndarray


@kernel
def used_pages(codes: Array) -> Array:
    """[pages] bool: the pages of the fold table that the code points `codes` [characters] need. Page 0 may be unset."""
    is_used = np.zeros(TABLE_SIZE // PAGE_SIZE + 1, np.bool_)
    for start in range(0, len(codes), 64):
        # Most blocks lie in page 0, which one vectorized OR shows.
        block = codes[start : start + 64]
        bits = np.uint32(0)
        for index in range(len(block)):
            bits |= block[index]
        if bits >= PAGE_SIZE:
            for code in block:
                is_used[min(code, TABLE_SIZE - 1) // PAGE_SIZE] = True
    return is_used


@kernel
def scan(codes: Array, folded: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """Finds the letters and units of the code points `codes` [characters], by the fold table's two arrays.

    Returns each letter's index in `codes` [letters], the hash's prefix sums [letters + 1], and each unit's first letter
    followed by the number of letters [units + 1].
    """
    places = np.empty(len(codes) + 1, np.uint32)
    prefix_sums = np.empty(len(codes) + 2, np.uint64)
    unit_starts = np.empty(len(codes) + 1, np.int64)
    # Counters are unsigned, so that numba adds no check for a negative index.
    step = np.uint64(1)
    num_letters = np.uint64(0)
    num_units = np.uint64(0)
    total = np.uint64(0)
    power = np.uint64(1)
    previous_kind = np.uint8(GAP)
    prefix_sums[0] = 0
    for place in range(len(codes)):
        code = codes[place]
        entry = min(code, np.uint32(TABLE_SIZE - 1))
        kind = kinds[entry]
        if kind == INVISIBLE:
            continue
        # No branch on `is_letter`, which would be mispredicted at every word: the next slots are written for any
        # character, and are kept only if the counters then advance.
        is_letter = np.uint64(kind >= LETTER)
        unit_starts[num_units] = num_letters
        places[num_letters] = place
        num_units += is_letter & np.uint64((kind == SINGLE) | (previous_kind != LETTER))
        total += np.uint64(folded[entry] if code < TABLE_SIZE else code) * is_letter * power
        prefix_sums[num_letters + step] = total
        power = power * np.uint64(BASE) if is_letter else power
        num_letters += is_letter
        previous_kind = kind
    unit_starts[num_units] = num_letters
    return places[:num_letters], prefix_sums[: num_letters + step], unit_starts[: num_units + step]


@inlined
def run_hash(prefix_sums: Array, inverse_powers: Array, start: np.uint64, end: np.uint64) -> np.uint64:
    """The hash of letters `start` to `end`, as `hashing` defines it."""
    low_bits = start & np.uint64((1 << POWER_BITS) - 1)
    high_bits = start >> np.uint64(POWER_BITS)
    shifted = (prefix_sums[end] - prefix_sums[start]) * inverse_powers[0, low_bits] * inverse_powers[1, high_bits]
    return compiled_mix_bits(shifted)  # type: ignore[return-value]


@kernel
def run_hashes(prefix_sums: Array, inverse_powers: Array, starts: Array, ends: Array) -> Array:
    """[runs] uint64: `run_hash` for each of `starts` [runs] and `ends` [runs]."""
    hashes = np.empty(len(starts), np.uint64)
    for run in range(len(starts)):
        hashes[run] = run_hash(prefix_sums, inverse_powers, np.uint64(starts[run]), np.uint64(ends[run]))
    return hashes


@kernel
def ngram_hashes(
    prefix_sums: Array, inverse_powers: Array, unit_starts: Array, text_unit_offsets: Array, size: int
) -> tuple[Array, Array]:
    """The first unit [ngrams] and the hash [ngrams] of every `size` consecutive units that lie within one text."""
    first_units = np.empty(len(unit_starts), np.int64)
    hashes = np.empty(len(unit_starts), np.uint64)
    count = 0
    for text in range(len(text_unit_offsets) - 1):
        for unit in range(text_unit_offsets[text], text_unit_offsets[text + 1] - size + 1):
            start = np.uint64(unit_starts[unit])
            end = np.uint64(unit_starts[unit + size])
            first_units[count] = unit
            hashes[count] = run_hash(prefix_sums, inverse_powers, start, end)
            count += 1
    return first_units[:count], hashes[:count]


@kernel
def find_hashes(queries: Array, bit_filter: Array, bucket_starts: Array, sorted_hashes: Array) -> Array:
    """[2, matches]: the index in `queries` and the index in `sorted_hashes` of every pair of equal hashes.

    `decontamination.lookup.Lookup` makes the last three arguments, and describes them.
    """
    matches = [(0, 0)][:0]  # An empty list whose type numba can infer.
    filter_mask = np.uint64(8 * len(bit_filter) - 1)
    bucket_shift = np.uint64(64 - round(np.log2(len(bucket_starts) - 1)))
    for query in range(len(queries)):
        value = queries[query]
        bit = value & filter_mask
        if bit_filter[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & 1:
            bucket = np.int64(value >> bucket_shift)
            for index in range(bucket_starts[bucket], bucket_starts[bucket + 1]):
                if sorted_hashes[index] == value:
                    matches.append((query, index))
    result = np.empty((2, len(matches)), np.int64)
    for column, match in enumerate(matches):
        result[0, column], result[1, column] = match
    return result


@kernel
def min_hashes(shingles: Array, offsets: Array, multipliers: Array) -> Array:
    """[texts, multipliers] uint32: the least product, modulo 2**32, of a multiplier and any of a text's shingles.

    Text n has `shingles[offsets[n] : offsets[n + 1]]`. An odd multiplier is one of MinHash's permutations.
    """
    minima = np.full((len(offsets) - 1, len(multipliers)), 0xFFFFFFFF, np.uint32)
    for text in range(len(offsets) - 1):
        # A block stays in the L1 cache for all multipliers.
        for start in range(offsets[text], offsets[text + 1], 4096):
            block = shingles[start : min(start + 4096, offsets[text + 1])]
            for column, multiplier in enumerate(multipliers):
                minimum = minima[text, column]
                for index in range(len(block)):
                    minimum = min(minimum, np.uint32(block[index] * multiplier))
                minima[text, column] = minimum
    return minima
