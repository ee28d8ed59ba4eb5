"""The loops over every character of a corpus, compiled by numba. Import it late: numba takes a while to load."""

import numba
import numpy as np

from data_prep.text.characters import BASE, GAP, INVISIBLE, LETTER, PAGE, POWER_BITS, SINGLE, TABLE_SIZE

kernel = numba.njit(cache=True, nogil=True)
Array = np.ndarray


@kernel
def pages_in(codes: Array) -> Array:
    used = np.zeros(TABLE_SIZE // PAGE + 1, np.bool_)
    for start in range(0, len(codes), 64):
        block, bits = codes[start : start + 64], np.uint32(0)
        for number in range(len(block)):
            bits |= block[number]
        if bits >= PAGE:
            for code in block:
                used[min(code, TABLE_SIZE - 1) // PAGE] = True
    return used


@kernel
def scan(codes: Array, folded: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """Each letter's place, the running sums of the letters' hash, and each unit's first letter."""
    places, sums = np.empty(len(codes) + 1, np.uint32), np.empty(len(codes) + 2, np.uint64)
    starts, one = np.empty(len(codes) + 1, np.int64), np.uint64(1)
    letters, units, total = np.uint64(0), np.uint64(0), np.uint64(0)
    sums[0] = 0
    power, before = one, np.uint8(GAP)
    for place in range(len(codes)):
        code = codes[place]
        entry = min(code, np.uint32(TABLE_SIZE - 1))
        kind = kinds[entry]
        if kind == INVISIBLE:
            continue
        # Written whatever the character is, and kept by moving on: a branch would be guessed wrong at every word.
        is_letter = np.uint64(kind >= LETTER)
        starts[units], places[letters] = letters, place
        units += is_letter & np.uint64((kind == SINGLE) | (before != LETTER))
        total += np.uint64(folded[entry] if code < TABLE_SIZE else code) * is_letter * power
        sums[letters + one] = total
        power = power * np.uint64(BASE) if is_letter else power
        letters, before = letters + is_letter, kind
    starts[units] = letters
    return places[:letters], sums[: letters + one], starts[: units + one]


@numba.njit(cache=True, inline="always")
def run_hash(sums: Array, inverses: Array, start: np.uint64, end: np.uint64) -> np.uint64:
    low, high = start & np.uint64((1 << POWER_BITS) - 1), start >> np.uint64(POWER_BITS)
    value = (sums[end] - sums[start]) * inverses[0, low] * inverses[1, high]
    value = (value ^ (value >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return value ^ (value >> np.uint64(29))


@kernel
def run_hashes(sums: Array, inverses: Array, starts: Array, ends: Array) -> Array:
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        hashes[number] = run_hash(sums, inverses, np.uint64(starts[number]), np.uint64(ends[number]))
    return hashes


@kernel
def grams(sums: Array, inverses: Array, starts: Array, text_units: Array, size: int) -> tuple[Array, Array]:
    first, hashes, count = np.empty(len(starts), np.int64), np.empty(len(starts), np.uint64), 0
    for text in range(len(text_units) - 1):
        for unit in range(text_units[text], text_units[text + 1] - size + 1):
            first[count] = unit
            hashes[count] = run_hash(sums, inverses, np.uint64(starts[unit]), np.uint64(starts[unit + size]))
            count += 1
    return first[:count], hashes[:count]


@kernel
def look_up(asked: Array, maybe: Array, directory: Array, known: Array) -> Array:
    """Pairs of an asked hash and a place in `known`, which is sorted. `maybe` has a bit for the low bits of each."""
    pairs, mask = [(0, 0)][:0], np.uint64(8 * len(maybe) - 1)
    shift = np.uint64(64 - round(np.log2(len(directory) - 1)))
    for number in range(len(asked)):
        value = asked[number]
        bit = value & mask
        if maybe[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & 1:
            slot = np.int64(value >> shift)
            for place in range(directory[slot], directory[slot + 1]):
                if known[place] == value:
                    pairs.append((number, place))
    found = np.empty((2, len(pairs)), np.int64)
    for number, pair in enumerate(pairs):
        found[0, number], found[1, number] = pair
    return found


@kernel
def lowest_products(shingles: Array, edges: Array, multipliers: Array) -> Array:
    """By text and multiplier, the least product in 32 bits."""
    lowest = np.full((len(edges) - 1, len(multipliers)), 0xFFFFFFFF, np.uint32)
    for text in range(len(edges) - 1):
        for start in range(edges[text], edges[text + 1], 4096):
            block = shingles[start : min(start + 4096, edges[text + 1])]
            for column, multiplier in enumerate(multipliers):
                least = lowest[text, column]
                for number in range(len(block)):
                    least = min(least, np.uint32(block[number] * multiplier))
                lowest[text, column] = least
    return lowest


@kernel
def end_of_string(codes: Array, at: int) -> int:
    quote = codes[at]
    size = 3 if at + 2 < len(codes) and codes[at + 1] == quote and codes[at + 2] == quote else 1
    at, run = at + size, 0
    while at < len(codes) and run < size:
        run = run + 1 if codes[at] == quote else 0
        at += 2 if codes[at] == ord("\\") else 1
    return at


@kernel
def leaves_the_block(codes: Array, at: int, indent: int) -> bool:
    """Whether the line that starts here holds code, and is indented no deeper than `indent`."""
    for place in range(at, min(at + indent + 1, len(codes))):
        if codes[place] != ord(" ") and codes[place] != ord("\t"):
            return codes[place] != ord("#") and codes[place] != ord("\n") and codes[place] != ord("\r")
    return False


@kernel
def outline(codes: Array, indent: int, keywords: Array) -> int:
    """A sum over the keywords, operators and method calls of a function's body, outside its strings and comments."""
    total, at = 0, 0
    while at < len(codes) and not (codes[at] == ord("\n") and leaves_the_block(codes, at + 1, indent)):
        start, word = at, 0
        while at < len(codes) and (
            ord("a") <= codes[at] | 32 <= ord("z")
            or codes[at] == ord("_")
            or codes[at] > 127
            or ord("0") <= codes[at] <= ord("9")
        ):
            word, at = (word * 131 + codes[at]) & 0xFFFFFFFFFF, at + 1
        if at > start:
            is_method = start > 0 and codes[start - 1] == ord(".") and at < len(codes) and codes[at] == ord("(")
            total += word * is_method
            for spelled, counted in keywords:
                total += counted * (word == spelled)
        elif codes[at] == ord('"') or codes[at] == ord("'"):
            at = end_of_string(codes, at)
        elif codes[at] == ord("#"):
            while at < len(codes) and codes[at] != ord("\n"):
                at += 1
        else:
            code, at = codes[at], at + 1
            total += code**4 * (code == ord("=") or code == ord("+") or code == ord("%") or code == ord("<"))
    return total
