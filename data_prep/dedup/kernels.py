"""The loops of dedup that run over every shingle or character, compiled by numba.

Import this module inside the function that needs it: numba takes a while to load. These kernels call none of
numpy's mathematics, such as `np.where`, for which numba would import SciPy as well.
"""

import numpy as np

from data_prep.text.characters import INVISIBLE, LETTER, PAGE_SIZE, TABLE_SIZE
from data_prep.text.compiled import helper, kernel
from data_prep.text.hashing import BASE

Array = np.ndarray

SIGNS = tuple(map(ord, "+-*/^<>=×÷−"))
NAME_SIGNS = tuple(map(ord, "+#"))
"""After a letter, these make another name, as in C++ and C#."""
OPENING_MARKS = tuple(map(ord, "([|⌊⌈√∛±≤≥≠¬€£¥"))
CLOSING_MARKS = tuple(map(ord, ")]|⌋⌉!%‰°′″"))
"""Beside a number or a lone letter, these make another value. LaTeX's own `$` and braces do not."""
DIGIT_JOINERS = tuple(map(ord, ".:"))
SUPERSCRIPTS = tuple(map(ord, "⁰¹²³⁴⁵⁶⁷⁸⁹"))
BLANKS = tuple(map(ord, " \t\r\n\xa0"))
FIRST_WIDE, LAST_WIDE, FIRST_NARROW = map(ord, "！～!")
BACKSLASH, APOSTROPHE, PARENTHESIS, CARET = map(ord, "\\'(^")
NEWLINE, RETURN, COMMA, UNDERSCORE, ZERO, NINE, SMALL_A, SMALL_Z = map(ord, "\n\r,_09az")


@kernel
def min_hashes(shingles: Array, starts: Array, ends: Array, multipliers: Array) -> Array:
    """[texts, multipliers] uint32: the least product, modulo 2**32, of a multiplier and any of a text's shingles.

    Text n has `shingles[starts[n] : ends[n]]`.
    """
    minima = np.full((len(starts), len(multipliers)), 0xFFFFFFFF, np.uint32)
    for text in range(len(starts)):
        row = minima[text]
        last = ends[text] - 1
        # The inner loop is vectorized. Four shingles at once spare it loads and stores. The last may repeat.
        for start in range(starts[text], ends[text], 4):
            first, second = np.uint32(shingles[start]), np.uint32(shingles[min(start + 1, last)])
            third, fourth = np.uint32(shingles[min(start + 2, last)]), np.uint32(shingles[min(start + 3, last)])
            for column in range(len(multipliers)):
                factor = multipliers[column]
                least = min(np.uint32(first * factor), np.uint32(second * factor))
                row[column] = min(row[column], least, np.uint32(third * factor), np.uint32(fourth * factor))
    return minima


@kernel
def split_words(codes: Array, folded: Array, kinds: Array, is_page_used: Array) -> tuple[Array, ...]:
    """The arrays of `Words`, from the code points `codes` and the fold table. It is for `FoldTable.run`."""
    # Entry 0 takes what comes before the first word. Each character writes its word's entries, since a branch on its
    # kind would be mispredicted at every word.
    hashes = np.empty(len(codes) + 2, np.uint64)
    starts = np.empty(len(codes) + 2, np.int32)
    ends = np.empty(len(codes) + 2, np.int32)
    one = np.uint64(1)
    word = word_hash = np.uint64(0)
    end = 0
    in_word = in_number = False
    for place in range(len(codes)):
        code = codes[place]
        entry = np.uint64(min(code, TABLE_SIZE - 1))
        is_page_used[entry // np.uint64(PAGE_SIZE)] = True
        kind = kinds[entry]
        if kind == INVISIBLE:
            in_number = False
            continue
        is_letter = kind >= LETTER
        is_digit = (code >= ZERO) & (code <= NINE)
        starts_word = is_letter & ~(in_word & (kind == LETTER)) & ~(in_number & is_digit)
        starts[word + one] = place
        word += np.uint64(starts_word)
        letter = np.uint64(folded[entry] if code < TABLE_SIZE else code)
        longer_hash = (word_hash * np.uint64(not starts_word) + letter) * np.uint64(BASE)
        word_hash = longer_hash if is_letter else word_hash
        end = place + 1 if is_letter else end
        hashes[word] = word_hash
        ends[word] = end
        in_word = kind == LETTER
        in_number = is_digit
    words = slice(1, np.int64(word) + 1)
    hashes, starts, ends = hashes[words].copy(), starts[words].copy(), ends[words].copy()
    add_signs(codes, hashes, starts, ends)
    line_starts, first_words, starts_line = split_lines(codes, kinds, starts)
    return hashes, starts, ends, line_starts, first_words, starts_line


@helper
def sum_of_marks(codes: Array, places: range, marks: tuple[int, ...]) -> np.uint64:
    """A hash of the run of `marks` at the first of these places, whatever their width and the blanks between them."""
    total = np.uint64(0)
    for place in places:
        code = np.int64(codes[place])
        if FIRST_WIDE <= code <= LAST_WIDE:
            code += FIRST_NARROW - FIRST_WIDE
        is_prime = code == APOSTROPHE and place + 1 < len(codes) and codes[place + 1] in (APOSTROPHE, PARENTHESIS)
        is_escaped = place > 0 and codes[place - 1] == BACKSLASH
        if (code in marks or is_prime) and not is_escaped:
            total += np.uint64(code)
        elif code not in BLANKS:
            break
    return total


@helper
def add_signs(codes: Array, hashes: Array, starts: Array, ends: Array) -> None:
    """Adds the signs around a number or a lone letter to its hash, so that x + y is not x - y, and 5! is not 5."""
    for word in range(len(hashes)):
        start, end = starts[word], ends[word]
        is_number = ZERO <= codes[start] <= NINE
        is_lone_letter = end - start == 1 and codes[start] < 128 and not is_number
        if is_number or is_lone_letter:
            for place in range(max(start - 2, 0), start):
                if codes[place] in SIGNS:
                    hashes[word] += np.uint64(codes[place])
            hashes[word] += sum_of_marks(codes, range(start - 1, -1, -1), OPENING_MARKS)
            hashes[word] += sum_of_marks(codes, range(end, len(codes), 1), CLOSING_MARKS) << np.uint64(20)
        if is_number and start > 1 and codes[start - 1] in DIGIT_JOINERS and ZERO <= codes[start - 2] <= NINE:
            hashes[word] += np.uint64(codes[start - 1])
        if codes[start] > 127 and codes[start] in SUPERSCRIPTS:
            hashes[word] += np.uint64(CARET)
        # "x+y" and "x + y" must stay alike, so a sign that leads to the next word is not counted again.
        leads_to_next = word + 1 < len(hashes) and starts[word + 1] == end + 1
        if is_lone_letter and end < len(codes) and codes[end] in NAME_SIGNS and not leads_to_next:
            hashes[word] += np.uint64(codes[end])


@helper
def wraps_sentence(codes: Array, kinds: Array, place: int) -> bool:
    """Whether the line break at `place` comes after a word or a comma, and before a small letter."""
    before = place - 2 if place and codes[place - 1] == RETURN else place - 1
    if before < 0 or place + 1 == len(codes) or not SMALL_A <= codes[place + 1] <= SMALL_Z:
        return False
    return codes[before] in (COMMA, UNDERSCORE) or kinds[min(codes[before], TABLE_SIZE - 1)] >= LETTER


@kernel
def split_lines(codes: Array, kinds: Array, word_starts: Array) -> tuple[Array, Array, Array]:
    """The `line_starts`, `first_words` and `starts_line` of `Words`."""
    num_breaks = 0
    for place in range(len(codes)):
        num_breaks += codes[place] == NEWLINE
    line_starts = np.empty(num_breaks + 2, np.int32)
    line_starts[0] = 0
    num_lines = 1
    for place in range(len(codes)):
        if codes[place] == NEWLINE and not wraps_sentence(codes, kinds, place):
            line_starts[num_lines] = place + 1
            num_lines += 1
    line_starts[num_lines] = len(codes)
    first_words = np.empty(num_lines + 1, np.int64)
    starts_line = np.zeros(len(word_starts) + 1, np.bool_)
    word = 0
    for line in range(num_lines + 1):
        while word < len(word_starts) and word_starts[word] < line_starts[line]:
            word += 1
        first_words[line] = word
        starts_line[word] = True
    return line_starts[: num_lines + 1], first_words, starts_line
