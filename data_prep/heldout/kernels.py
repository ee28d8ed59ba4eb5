"""The search's loops, compiled by numba. Import this module inside the function that needs it.

A *symbol* stands for a word: it is the word's hash, or in a sketch four bits of that. Texts are runs of an array of
symbols. Equal words have equal symbols, so what a loop finds among hashes it also finds in their sketch.
"""

import numpy as np

from data_prep.text.characters import GAP, INVISIBLE, LETTER, SINGLE, TABLE_SIZE
from data_prep.text.compiled import helper, kernel
from data_prep.text.hashing import BASE
from data_prep.text.utf8_kernels import Array, character_at

MAX_EDITS = 3
UNREACHED = -100


@helper
def may_have(bit_filter: Array, shift: np.uint64, key: np.uint64) -> bool:
    bit = key >> shift
    return bit_filter[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & 1 != 0


@helper
def next_key(key: np.uint64, entering: np.uint64, leaving: np.uint64, power: np.uint64) -> np.uint64:
    """The key of a window of symbols once it has moved on by one. `power` is BASE to the window's size."""
    return (key + (np.uint64(entering) - np.uint64(leaving) * power)) * np.uint64(BASE)


@kernel
def window_keys(symbols: Array, size: int, power: np.uint64) -> Array:
    """[symbols] uint64: the key of the `size` symbols that start at each. The last few mean nothing."""
    keys = np.zeros(len(symbols), np.uint64)
    key = np.uint64(0)
    for at in range(len(symbols)):
        key = next_key(key, symbols[at], np.uint64(symbols[at - size]) if at >= size else np.uint64(0), power)
        keys[max(at - size + 1, 0)] = key
    return keys


@kernel
def filter_windows(
    symbols: Array, offsets: Array, size: int, power: np.uint64, bit_filter: Array, shift: np.uint64
) -> tuple[Array, Array, Array]:
    """The text, the first symbol and the key [n] of each window of a text that a `Lookup`'s filter lets through."""
    texts = np.empty(len(symbols), np.int64)
    starts = np.empty(len(symbols), np.int64)
    keys = np.empty(len(symbols), np.uint64)
    count = 0
    for text in range(len(offsets) - 1):
        key = np.uint64(0)
        leaving = np.uint64(0)
        for at in range(offsets[text], min(offsets[text] + size - 1, offsets[text + 1])):
            key = next_key(key, symbols[at], leaving, power)
        for start in range(offsets[text], offsets[text + 1] - size + 1):
            key = next_key(key, symbols[np.uint64(start + size - 1)], leaving, power)
            leaving = np.uint64(symbols[np.uint64(start)])
            if may_have(bit_filter, shift, key):
                texts[count] = text
                starts[count] = start
                keys[count] = key
                count += 1
    return texts[:count], starts[:count], keys[:count]


@kernel
def find_keys(
    queries: Array, bit_filter: Array, shift: np.uint64, bucket_starts: Array, bucket_shift: np.uint64, keys: Array
) -> tuple[Array, Array]:
    """For each query, where its run of equal ones among a `Lookup`'s sorted keys starts, and its length [queries]."""
    firsts = np.zeros(len(queries), np.int64)
    counts = np.zeros(len(queries), np.int64)
    for query in range(len(queries)):
        key = queries[query]
        if may_have(bit_filter, shift, key):
            bucket = np.int64(key >> bucket_shift)
            for index in range(bucket_starts[bucket + 1] - 1, bucket_starts[bucket] - 1, -1):
                if keys[index] == key:
                    firsts[query] = index
                    counts[query] += 1
    return firsts, counts


@kernel
def count_grams(
    documents: Array, starts: Array, size: int, gram_ids: Array, last_counted: Array, counts: Array
) -> None:
    """Counts `gram_ids[start : start + size]` for each of `starts`, each gram once in a document. `documents` rise."""
    for hit in range(len(starts)):
        for index in range(starts[hit], starts[hit] + size):
            gram = gram_ids[index]
            if last_counted[gram] != documents[hit] + 1:
                last_counted[gram] = documents[hit] + 1
                counts[gram] += 1


@helper
def extend(
    symbols: Array, at: int, room: int, probe: Array, start: int, length: int, step: int, budget: int, reach: Array
) -> tuple[int, int]:
    """The fewest edits that turn `length` symbols of a probe from `start` on into those of a text from `at` on, and
    how many of the text's these are. Both run in the direction `step`, and the text has `room` symbols that way.

    An edit inserts, deletes or replaces a word, or makes one of two or two of one. `reach[edits, surplus]` is how far
    into the probe so many edits get, when they use that many symbols more of the text.
    """
    middle = MAX_EDITS + 1
    for edits in range(budget + 1):
        for order in range(2 * edits + 1):
            surplus = (order + 1) // 2 * (1 if order % 2 else -1)
            done = 0
            if edits:
                done = UNREACHED
                for before in range(max(surplus - 1, 1 - edits), min(surplus + 1, edits - 1) + 1):
                    done = max(done, reach[edits - 1, middle + before] + (2 if before > surplus else 1))
            while done < length and done + surplus < room:
                if symbols[at + step * (done + surplus)] != probe[start + step * done]:
                    break
                done += 1
            if done >= length:
                return edits, max(min(length + surplus, room), 0)
            reach[edits, middle + surplus] = done
    return budget + 1, 0


@kernel
def align_probes(
    symbols: Array, bounds: Array, probe_symbols: Array, probe_bounds: Array, max_edits: Array, seed_size: int
) -> Array:
    """[hits, 2]: the first and the end symbol of the text that each hit's probe becomes in `max_edits` [hits], or -1.

    A hit is a seed that both have. `bounds` and `probe_bounds` [hits, 3] are their start, its start and their end.
    """
    spans = np.full((len(bounds), 2), -1, np.int64)
    reach = np.empty((MAX_EDITS + 1, 2 * MAX_EDITS + 3), np.int64)
    for hit in range(len(bounds)):
        first, at, end = bounds[hit, 0], bounds[hit, 1], bounds[hit, 2]
        probe_first, seed, probe_end = probe_bounds[hit, 0], probe_bounds[hit, 1], probe_bounds[hit, 2]
        budget = max_edits[hit]
        edits, before = extend(
            symbols, at - 1, at - first, probe_symbols, seed - 1, seed - probe_first, -1, budget, reach
        )
        if edits <= budget:
            rest, probe_rest = at + seed_size, seed + seed_size
            more, after = extend(
                symbols, rest, end - rest, probe_symbols, probe_rest, probe_end - probe_rest, 1, budget - edits, reach
            )
            if edits + more <= budget:
                spans[hit, 0] = at - before
                spans[hit, 1] = rest + after
    return spans


@kernel
def sums_of_members(symbols: Array, starts: Array, ends: Array, members: Array) -> Array:
    """[runs] uint64: the sum of those symbols from each start to its end that are among the few `members`."""
    sums = np.zeros(len(starts), np.uint64)
    for run in range(len(starts)):
        for at in range(starts[run], ends[run]):
            for member in members:
                sums[run] += member * np.uint64(symbols[at] == member)
    return sums


@kernel
def clause_ends(data: Array, offsets: Array, kinds: Array, num_words: int) -> Array:
    """[texts, num_words + 1] bool: whether more than spaces follows each of a text's first words. Column 0 is True."""
    is_end = np.zeros((len(offsets) - 1, num_words + 1), np.bool_)
    for text in range(len(offsets) - 1):
        is_end[text, 0] = True
        words = 0
        previous_kind = GAP
        at = offsets[text]
        while at < offsets[text + 1] and words <= num_words:
            code, size = (np.int64(data[at]), 1) if data[at] < 0x80 else character_at(data, at)
            at += size
            kind = kinds[min(code, TABLE_SIZE - 1)]
            if kind == SINGLE or (kind == LETTER and previous_kind != LETTER):
                words += 1
            else:
                is_end[text, words] = words == 0 or (kind != LETTER and (is_end[text, words] or code != ord(" ")))
            if kind != INVISIBLE:
                previous_kind = kind
        if words <= num_words:
            is_end[text, words] = True
    return is_end
