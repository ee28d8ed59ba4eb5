"""Aligning two texts that are mostly the same, compiled by numba. A text is the array [words] of its words' hashes.

Edit distance would take quadratic time on two editions of a book, and would count a moved paragraph as new. So equal
runs of words are found by hashing, and matched longest first.

Import this module inside the function that needs it: numba takes a while to load.
"""

import numpy as np

from data_prep.text.compiled import helper, kernel
from data_prep.text.hashing import BASE

Array = np.ndarray

NEW = -1
"""The match of a word that the earlier text does not have."""
ANCHOR_WORDS = 5
"""So many equal words in a row start a match. Fewer match only next to where the last match ended."""
MAX_OMISSION_WORDS = 8
"""When more words are missing from its start or its end, a text was cut short, which is no edit."""


@helper
def anchor_hash(words: Array, start: int) -> np.uint64:
    """A hash of the ANCHOR_WORDS words from `start` on."""
    value = np.uint64(0)
    for offset in range(ANCHOR_WORDS):
        value = value * np.uint64(BASE) + words[np.uint64(start + offset)]
    return value


@helper
def common_prefix_length(later: Array, earlier: Array) -> int:
    shorter = min(len(later), len(earlier))
    for position in range(shorter):
        if later[position] != earlier[position]:
            return position
    return shorter


@helper
def anchor_slot(anchors: Array, first_starts: Array, anchor: np.uint64) -> int:
    """The slot of an open-addressing table that holds an anchor, or else the free one in which it belongs."""
    mask = len(anchors) - 1
    slot = int(anchor * np.uint64(BASE) >> np.uint64(33)) & mask
    while first_starts[slot] != NEW and anchors[slot] != anchor:
        slot = (slot + 1) & mask
    return slot


@kernel
def anchor_table(words: Array) -> tuple[Array, Array]:
    """A table for `anchor_slot`: anchors [slots], and where each first starts [slots]. numba's dict is far slower."""
    num_slots = 2
    while num_slots < 2 * len(words):
        num_slots *= 2
    anchors = np.empty(num_slots, np.uint64)
    first_starts = np.full(num_slots, NEW, np.int32)
    for start in range(len(words) - ANCHOR_WORDS, -1, -1):
        anchor = anchor_hash(words, start)
        slot = anchor_slot(anchors, first_starts, anchor)
        anchors[slot] = anchor
        first_starts[slot] = start
    return anchors, first_starts


@kernel
def common_runs(later: Array, earlier: Array) -> list[tuple[int, int, int]]:
    """Runs of ANCHOR_WORDS or more equal words, which may overlap: (length, start in `later`, start in `earlier`)."""
    anchors, first_starts = anchor_table(earlier)
    runs = [(0, 0, 0)][:0]  # An empty list whose type numba can infer.
    position = 0
    shift = 0  # How much further on the last run stood in `earlier` than in `later`.
    while position <= len(later) - ANCHOR_WORDS:
        # In repetitive text an anchor's first occurrence may be the wrong one, so going straight on is tried as well.
        start = position + shift
        length = common_prefix_length(later[position:], earlier[start:])
        anchor_start = int(first_starts[anchor_slot(anchors, first_starts, anchor_hash(later, position))])
        if anchor_start != NEW:
            anchor_length = common_prefix_length(later[position:], earlier[anchor_start:])
            if anchor_length > length:
                start = anchor_start
                length = anchor_length
        if length < ANCHOR_WORDS:
            position += 1
            continue
        # The run may have begun inside the last one. Looking back no further than its length keeps the time linear.
        backwards = common_prefix_length(later[max(position - length, 0) : position][::-1], earlier[:start][::-1])
        runs.append((length + backwards, position - backwards, start - backwards))
        shift = start - position
        position += length
    return runs


@kernel
def match_middle(later: Array, earlier: Array) -> Array:
    """`match_words`, for texts that differ in their first word and in their last."""
    matches = np.full(len(later), NEW)
    is_taken = np.zeros(len(earlier), np.bool_)
    # Longest first, and each earlier word only once: a question that quotes its passage is still new text.
    for length, position, start in sorted(common_runs(later, earlier))[::-1]:
        for offset in range(length):
            if matches[position + offset] == NEW and not is_taken[start + offset]:
                matches[position + offset] = start + offset
                is_taken[start + offset] = True
    # Between two edits that lie close together, too few words remain for a run. They match just after the last match.
    expected = 0
    for position in range(len(later)):
        if matches[position] == NEW:
            for start in range(expected, min(expected + ANCHOR_WORDS, len(earlier))):
                if later[position] == earlier[start] and not is_taken[start]:
                    matches[position] = start
                    is_taken[start] = True
                    break
        if matches[position] != NEW:
            expected = matches[position] + 1
    return matches


@kernel
def match_words(later: Array, earlier: Array) -> Array:
    """[later words]: each word's position in `earlier`, or NEW. No position is given twice."""
    prefix = common_prefix_length(later, earlier)
    suffix = common_prefix_length(later[prefix:][::-1], earlier[prefix:][::-1])
    middle = match_middle(later[prefix : len(later) - suffix], earlier[prefix : len(earlier) - suffix])
    matches = np.empty(len(later), np.int64)
    for position in range(prefix):
        matches[position] = position
    for position, match in enumerate(middle):
        matches[prefix + position] = NEW if match == NEW else prefix + match
    for distance in range(1, suffix + 1):
        matches[len(later) - distance] = len(earlier) - distance
    return matches


@kernel
def borders_omission(matches: Array, earlier_starts_line: Array) -> Array:
    """[later words] bool: one matched neighbour of each place where words were left out of a line.

    Whole lines that were left out mark nothing. `matches` is from `match_words`.
    """
    borders = np.zeros(len(matches), np.bool_)
    earlier_length = len(earlier_starts_line) - 1
    # Each `position` stands for the gap before that word, and the last for the gap after all of them.
    for position in range(len(matches) + 1):
        is_first = position == 0
        is_last = position == len(matches)
        if (not is_first and matches[position - 1] == NEW) or (not is_last and matches[position] == NEW):
            continue
        # The earlier text has words `start` to `end` in this gap.
        start = 0 if is_first else matches[position - 1] + 1
        end = earlier_length if is_last else matches[position]
        if end <= start or ((is_first or is_last) and end - start > MAX_OMISSION_WORDS):
            continue
        if not is_first and not earlier_starts_line[start]:
            borders[position - 1] = True
        elif not is_last and not earlier_starts_line[end]:
            borders[position] = True
    return borders


@kernel
def find_edits(later: Array, earlier: Array, later_starts_line: Array, earlier_starts_line: Array) -> Array:
    """[edits, 3]: where `later` differs, as the first word, the last word and the number of new words of each edit.

    Changed words within ANCHOR_WORDS of each other in one line are one edit. The last two arguments are [words + 1].
    """
    matches = match_words(later, earlier)
    borders = borders_omission(matches, earlier_starts_line)
    edits = np.empty((len(later), 3), np.int64)
    count = 0
    can_extend = False
    for position, match in enumerate(matches):
        can_extend = can_extend and not later_starts_line[position] and position - edits[count - 1, 1] <= ANCHOR_WORDS
        if match == NEW or borders[position]:
            if not can_extend:
                edits[count, 0] = position
                edits[count, 2] = 0
                count += 1
                can_extend = True
            edits[count - 1, 1] = position
            if match == NEW:
                edits[count - 1, 2] += 1
    return edits[:count]


@kernel
def locate_edits(edits: Array, starts: Array, ends: Array, line_starts: Array, first_words: Array) -> Array:
    """[edits, 8]: the rows of `find_edits`, with the further fields of an `Edit`. The other arrays are of `Words`."""
    located = np.empty((len(edits), 8), np.int64)
    line = 0
    for index in range(len(edits)):
        first, last, new_words = edits[index, 0], edits[index, 1], edits[index, 2]
        while first_words[line + 1] <= first:
            line += 1
        words_in_line = first_words[line + 1] - first_words[line]
        characters = (int(starts[first]), int(ends[last]), int(line_starts[line]), int(line_starts[line + 1]))
        for column, count in enumerate((first, last, new_words, words_in_line)):
            located[index, column] = count
            located[index, column + 4] = characters[column]
    return located
