"""The loops of dedup that run over every shingle or character, compiled by numba.

Import this module inside the function that needs it: numba takes a while to load.
"""

import numba
import numpy as np

from data_prep.text.characters import GAP, INVISIBLE, LETTER, SINGLE, TABLE_SIZE
from data_prep.text.hashing import BASE

kernel = numba.njit(cache=True, nogil=True)
Array = np.ndarray

SIGNS = tuple(map(ord, "+-*/^<>=×÷−"))
NAME_SIGNS = tuple(map(ord, "+#"))
"""After a letter, these make another name, as in C++ and C#."""
NEWLINE, RETURN, COMMA, UNDERSCORE, ZERO, NINE, SMALL_A, SMALL_Z = map(ord, "\n\r,_09az")


@kernel
def min_hashes(shingles: Array, starts: Array, ends: Array, multipliers: Array) -> Array:
    """[texts, multipliers] uint32: the least product, modulo 2**32, of a multiplier and any of a text's shingles.

    Text n has `shingles[starts[n] : ends[n]]`.
    """
    minima = np.full((len(starts), len(multipliers)), 0xFFFFFFFF, np.uint32)
    for text in range(len(starts)):
        # A block stays in the L1 cache for all multipliers.
        for start in range(starts[text], ends[text], 4096):
            block = shingles[start : min(start + 4096, ends[text])]
            for column, multiplier in enumerate(multipliers):
                minimum = minima[text, column]
                for index in range(len(block)):
                    minimum = min(minimum, np.uint32(block[index] * multiplier))
                minima[text, column] = minimum
    return minima


@kernel
def split_words(codes: Array, folded: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """The `hashes`, `starts` and `ends` of `Words`, from the code points `codes` and the fold table's two arrays."""
    hashes = np.empty(len(codes), np.uint64)
    starts = np.empty(len(codes), np.int32)
    ends = np.empty(len(codes), np.int32)
    word = -1
    previous_kind = GAP
    follows_digit = False
    for place, code in enumerate(codes):
        entry = min(code, TABLE_SIZE - 1)
        kind = kinds[entry]
        is_digit = ZERO <= code <= NINE
        if kind >= LETTER:
            if (kind == SINGLE or previous_kind != LETTER) and not (is_digit and follows_digit):
                word += 1
                starts[word] = place
                hashes[word] = 0
            hashes[word] = (hashes[word] + np.uint64(folded[entry] if code < TABLE_SIZE else code)) * np.uint64(BASE)
            ends[word] = place + 1
        follows_digit = is_digit
        if kind != INVISIBLE:
            previous_kind = kind
    count = word + 1
    add_signs(codes, hashes[:count], starts, ends)
    return hashes[:count].copy(), starts[:count].copy(), ends[:count].copy()


@kernel
def add_signs(codes: Array, hashes: Array, starts: Array, ends: Array) -> None:
    """Adds a sign in the two characters before a number or a lone letter to its hash, so that x + y is not x - y."""
    for word in range(len(hashes)):
        start, end = starts[word], ends[word]
        is_number = ZERO <= codes[start] <= NINE
        is_lone_letter = end - start == 1 and codes[start] < 128 and not is_number
        if is_number or is_lone_letter:
            for place in range(max(start - 2, 0), start):
                if codes[place] in SIGNS:
                    hashes[word] += np.uint64(codes[place])
        # "x+y" and "x + y" must stay alike, so a sign that leads to the next word is not counted again.
        leads_to_next = word + 1 < len(hashes) and starts[word + 1] == end + 1
        if is_lone_letter and end < len(codes) and codes[end] in NAME_SIGNS and not leads_to_next:
            hashes[word] += np.uint64(codes[end])


@kernel
def wraps_sentence(codes: Array, kinds: Array, place: int) -> bool:
    """Whether the line break at `place` comes after a word or a comma, and before a small letter."""
    before = place - 2 if place and codes[place - 1] == RETURN else place - 1
    if before < 0 or place + 1 == len(codes) or not SMALL_A <= codes[place + 1] <= SMALL_Z:
        return False
    return codes[before] in (COMMA, UNDERSCORE) or kinds[min(codes[before], TABLE_SIZE - 1)] >= LETTER


@kernel
def split_lines(codes: Array, kinds: Array, word_starts: Array) -> tuple[Array, Array, Array]:
    """The `line_starts`, `first_words` and `starts_line` of `Words`."""
    breaks = [
        place + 1 for place, code in enumerate(codes) if code == NEWLINE and not wraps_sentence(codes, kinds, place)
    ]
    line_starts = np.empty(len(breaks) + 2, np.int32)
    line_starts[0], line_starts[-1] = 0, len(codes)
    for line, start in enumerate(breaks):
        line_starts[line + 1] = start
    first_words = np.searchsorted(word_starts, line_starts)
    starts_line = np.zeros(len(word_starts) + 1, np.bool_)
    starts_line[first_words] = True
    return line_starts, first_words, starts_line
