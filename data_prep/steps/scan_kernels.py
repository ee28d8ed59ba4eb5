"""The loops of source steps that run over every character, compiled by numba.

Import this module inside the function that needs it: numba takes a while to load. A text is given as `codes`, its code
points [characters], and `classes` is `character_classes()`.
"""

import functools
import sys

import numpy as np

from data_prep.text.compiled import kernel

Array = np.ndarray

# The bits of `character_classes`.
SPACE = 1
"""What `str.split` splits at."""
LINE_BREAK = 2
"""What `str.splitlines` splits at."""
WORD = 4
"""What `\\w` matches."""
DIGIT = 8
"""What `\\d` matches."""
CODE_SYMBOL = 16
HAN = 32

BLANK, DOLLAR, BACKSLASH, UNDERSCORE, HASH, DOT, COMMA, CAPITAL_A, CAPITAL_Z = map(ord, " $\\_#.,AZ")
ASCII_END = 128
LANES = 16
FNV_OFFSET = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)


@functools.cache
def character_classes() -> Array:
    """[code points] uint8: the classes that each character belongs to, as bits."""
    characters = np.arange(sys.maxunicode + 1, dtype=np.uint32).view("U1")
    classes = np.zeros(len(characters), np.uint8)
    classes[np.char.isspace(characters)] |= SPACE
    classes[np.char.isalnum(characters)] |= WORD
    classes[np.char.isdecimal(characters)] |= DIGIT
    classes[UNDERSCORE] |= WORD
    classes[codes_of("\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")] |= LINE_BREAK
    classes[codes_of(";{}[]=<>()*+/^|")] |= CODE_SYMBOL
    classes[0x3400:0xA000] |= HAN
    return classes


def codes_of(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def text_of(codes: Array) -> str:
    return codes.tobytes().decode("utf-32-le", "surrogatepass")


@kernel
def without_formulas(line: Array, classes: Array) -> Array:
    """A copy of the line with blanks for each `$formula$`, `\\command`, and ASCII word that has a digit or a `_`."""
    result = line.copy()
    start = 0
    while start < len(line):
        end = start + 1
        is_removed = False
        if line[start] == DOLLAR:
            while end < len(line) and line[end] != DOLLAR:
                end += 1
            is_removed = end < len(line)
            end = end + 1 if is_removed else start + 1
        elif line[start] == BACKSLASH or (line[start] < ASCII_END and classes[line[start]] & WORD):
            is_removed = classes[line[start]] & DIGIT != 0 or line[start] == UNDERSCORE
            while end < len(line) and line[end] < ASCII_END and classes[line[end]] & WORD:
                is_removed |= classes[line[end]] & DIGIT != 0 or line[end] == UNDERSCORE or line[start] == BACKSLASH
                end += 1
        if is_removed:
            result[start:end] = BLANK
        start = end
    return result


@kernel
def with_single_spaces(codes: Array, classes: Array) -> Array:
    """The text as `" ".join(text.split())` gives it."""
    result = np.empty(len(codes), np.uint32)
    length = 0
    follows_space = True
    for code in codes:
        is_space = classes[code] & SPACE != 0
        result[length] = BLANK if is_space else code
        length += not (is_space and follows_space)
        follows_space = is_space
    return result[: length - 1 if follows_space and length else length]


@kernel
def prose_lines(codes: Array, classes: Array, min_bytes: int, min_bytes_per_symbol: int) -> Array:
    """The lines that are long and have few CODE_SYMBOLs, without their formulas, joined by single spaces."""
    result = np.empty(len(codes) + 1, np.uint32)
    length = 0
    start = 0
    for end in range(len(codes) + 1):
        if end < len(codes) and not classes[codes[end]] & LINE_BREAK:
            continue
        words = with_single_spaces(without_formulas(codes[start:end], classes), classes)
        start = end + 1
        size = 0
        symbols = 0
        for code in words:
            size += 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            symbols += classes[code] & CODE_SYMBOL != 0
        if size > min_bytes and size > min_bytes_per_symbol * symbols:
            result[length : length + len(words)] = words
            length += len(words) + 1
            result[length - 1] = BLANK
    return result[: max(length - 1, 0)]


@kernel
def walk_automaton(text: Array, next_states: Array, state_rows: Array) -> Array:
    """[bytes]: the state of py3langid's automaton after each byte.

    Each move waits for memory, so LANES pieces of the text are walked side by side, each from state 0. Then the start
    of each piece is walked again from the true state, until the two walks meet.
    """
    states = np.full(len(text), -1, np.int64)
    lane_length = len(text) // LANES
    lane_states = np.zeros(LANES, np.int64)
    for offset in range(lane_length):
        for lane in range(LANES):
            place = lane * lane_length + offset
            lane_states[lane] = next_states[np.int64(state_rows[lane_states[lane]]) * 256 + text[place]]
            states[place] = lane_states[lane]
    # The last of these pieces is what is left over, and has not been walked.
    for lane in range(1, LANES + 1):
        for place in range(lane * lane_length, (lane + 1) * lane_length if lane < LANES else len(text)):
            state = next_states[np.int64(state_rows[states[place - 1] if place else 0]) * 256 + text[place]]
            if state == states[place]:
                break
            states[place] = state
    return states


@kernel
def feature_counts(
    text: Array, next_states: Array, state_rows: Array, state_features: Array, counts: Array
) -> tuple[Array, Array]:
    """The features that py3langid's automaton meets in the bytes, by first visit, and how often it meets each.

    `counts` [features] is scratch, which is all zeros before and after.
    """
    features = np.empty(len(text), np.int64)
    found = 0
    for state in walk_automaton(text, next_states, state_rows):
        feature = state_features[state]
        if feature >= 0:
            features[found] = feature
            found += counts[feature] == 0
            counts[feature] += 1
    visits = counts[features[:found]]
    counts[features[:found]] = 0
    return features[:found], visits


@kernel
def template_of(codes: Array, classes: Array) -> Array:
    """The text with # for each match of `\\d[\\d.,]*|\\b[A-Z]\\w*`, and with single spaces."""
    result = np.empty(len(codes), np.uint32)
    length = 0
    place = 0
    while place < len(codes):
        code = codes[place]
        place += 1
        if classes[code] & DIGIT:
            while place < len(codes) and (classes[codes[place]] & DIGIT or codes[place] in (DOT, COMMA)):
                place += 1
            code = np.uint32(HASH)
        elif CAPITAL_A <= code <= CAPITAL_Z and not (place > 1 and classes[codes[place - 2]] & WORD):
            while place < len(codes) and classes[codes[place]] & WORD:
                place += 1
            code = np.uint32(HASH)
        result[length] = code
        length += 1
    return with_single_spaces(result[:length], classes)


@kernel
def word_spans(codes: Array, classes: Array) -> tuple[Array, Array, Array]:
    """The start [words], end [words] and hash [words] of each Han character, and of each run of other WORD ones."""
    starts = np.empty(len(codes), np.int32)
    ends = np.empty(len(codes), np.int32)
    hashes = np.empty(len(codes), np.uint64)
    count = 0
    is_in_word = False
    for place, code in enumerate(codes):
        is_han = classes[code] & HAN != 0
        if not classes[code] & (WORD | HAN):
            is_in_word = False
            continue
        if is_han or not is_in_word:
            starts[count] = place
            hashes[count] = FNV_OFFSET
            count += 1
        ends[count - 1] = place + 1
        hashes[count - 1] = (hashes[count - 1] ^ np.uint64(code)) * FNV_PRIME
        is_in_word = not is_han
    return starts[:count], ends[:count], hashes[:count]
