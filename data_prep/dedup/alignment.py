"""Aligning two texts that are mostly the same, compiled by numba. Import it late: numba takes a while to load.

A text is an array of its words' hashes. Edit distance would take quadratic time on two editions of a book, and would
count a moved paragraph as new.
"""

import numba
import numpy as np

kernel = numba.njit(cache=True, nogil=True)
Array = np.ndarray

NEW = -1
# So many equal words in a row start a match. Fewer match only next to where the last match ended.
ANCHOR = 5
# When more words than this are missing from its start or end, a text was cut short, which is no edit.
LONGEST_OMISSION = 8


@kernel
def anchor_hash(words: Array, start: int) -> np.uint64:
    value = np.uint64(0)
    for position in range(start, start + ANCHOR):
        value = value * np.uint64(0x9E3779B97F4A7C15) + words[position]
    return value


@kernel
def common_length(later: Array, earlier: Array) -> int:
    length = 0
    while length < min(len(later), len(earlier)) and later[length] == earlier[length]:
        length += 1
    return length


@kernel
def common_runs(later: Array, earlier: Array) -> list[tuple[int, int, int]]:
    """Runs of equal words, as their length and their start in each text. They may overlap."""
    first_start = {}
    for start in range(len(earlier) - ANCHOR, -1, -1):
        first_start[anchor_hash(earlier, start)] = start
    runs, position, shift = [(0, 0, 0)][:0], 0, 0
    while position <= len(later) - ANCHOR:
        # In repetitive text the first occurrence may be the wrong one, so going straight on is tried as well.
        start = position + shift
        length = common_length(later[position:], earlier[start:])
        anchor = anchor_hash(later, position)
        if anchor in first_start:
            other_length = common_length(later[position:], earlier[first_start[anchor] :])
            if other_length > length:
                start, length = first_start[anchor], other_length
        if length < ANCHOR:
            position += 1
            continue
        back = common_length(later[max(position - length, 0) : position][::-1], earlier[:start][::-1])
        runs.append((length + back, position - back, start - back))
        position, shift = position + length, start - position
    return runs


@kernel
def match_middle(later: Array, earlier: Array) -> Array:
    matches, taken = np.full(len(later), NEW), np.zeros(len(earlier), np.bool_)
    # Longest first, and each earlier word only once: a question that quotes its passage is still new text.
    for length, position, start in sorted(common_runs(later, earlier))[::-1]:
        for step in range(length):
            if matches[position + step] == NEW and not taken[start + step]:
                matches[position + step], taken[start + step] = start + step, True
    # The words between two edits that lie close together.
    expected = 0
    for position in range(len(later)):
        if matches[position] == NEW:
            for start in range(expected, min(expected + ANCHOR, len(earlier))):
                if later[position] == earlier[start] and not taken[start]:
                    matches[position], taken[start] = start, True
                    break
        if matches[position] != NEW:
            expected = matches[position] + 1
    return matches


@kernel
def match_words(later: Array, earlier: Array) -> Array:
    """For each word of `later`, its position in `earlier`, or NEW."""
    head = common_length(later, earlier)
    tail = common_length(later[head:][::-1], earlier[head:][::-1])
    middle = match_middle(later[head : len(later) - tail], earlier[head : len(earlier) - tail])
    middle = np.where(middle == NEW, NEW, middle + head)
    return np.concatenate((np.arange(head), middle, np.arange(len(earlier) - tail, len(earlier))))


@kernel
def borders_omission(matches: Array, earlier_opens_line: Array) -> Array:
    """For each matched word, whether words that stood next to it in its line are missing."""
    borders, earlier_length = np.zeros(len(matches), np.bool_), len(earlier_opens_line) - 1
    for position in range(len(matches) + 1):
        is_first, is_last = position == 0, position == len(matches)
        if (not is_first and matches[position - 1] == NEW) or (not is_last and matches[position] == NEW):
            continue
        start = 0 if is_first else matches[position - 1] + 1
        end = earlier_length if is_last else matches[position]
        if end <= start or ((is_first or is_last) and end - start > LONGEST_OMISSION):
            continue
        if not is_first and not earlier_opens_line[start]:
            borders[position - 1] = True
        elif not is_last and not earlier_opens_line[end]:
            borders[position] = True
    return borders


@kernel
def find_edits(later: Array, earlier: Array, later_opens_line: Array, earlier_opens_line: Array) -> Array:
    """Where `later` differs, as rows of a first word, a last word and a count of new words. None spans two lines."""
    matches = match_words(later, earlier)
    borders = borders_omission(matches, earlier_opens_line)
    edits, count, is_open = np.empty((len(later), 3), np.int64), 0, False
    for position, match in enumerate(matches):
        is_open = is_open and not later_opens_line[position] and position - edits[count - 1, 1] <= ANCHOR
        if match == NEW or borders[position]:
            if not is_open:
                edits[count, 0], edits[count, 2] = position, 0
                count, is_open = count + 1, True
            edits[count - 1, 1] = position
            edits[count - 1, 2] += match == NEW
    return edits[:count]
