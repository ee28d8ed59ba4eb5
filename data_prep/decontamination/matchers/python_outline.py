"""A lexer, compiled by numba, that sums up a Python function's keywords and operators into one number: its outline.

Functions of equal structure (see `code`) have equal outlines, and an outline costs far less than a parse.
It reads UTF-8. Import this module inside the function that needs it: numba takes a while to load.
"""

from itertools import count

import numpy as np

from data_prep.text.compiled import helper, inlined, kernel

Array = np.ndarray
MAX_BODY_CHARACTERS = 6000
MAX_FUNCTION_BYTES = 4 * MAX_BODY_CHARACTERS
"""The most that a function's parameters, and then its body, take."""
BLOCK_BYTES = 128


def extend_word_hash(word_hash: int, code: int) -> int:
    """The hash of a word with one more character, from that of the word. The empty word's is 0."""
    return (word_hash * 131 + code) & 0xFFFFFFFFFF


compiled_extend_word_hash = inlined(extend_word_hash)


def hash_word(word: str) -> int:
    word_hash = 0
    for character in word:
        word_hash = extend_word_hash(word_hash, ord(character))
    return word_hash


SELF = hash_word("self")
KEYWORDS = ("for", "while", "return", "if", "elif", "in", "and", "or", "not", "lambda")
KEYWORD_SLOTS = next(size for size in count(1) if len({hash_word(word) % size for word in KEYWORDS}) == len(KEYWORDS))
KEYWORD_TABLE = np.zeros((KEYWORD_SLOTS, 2), np.int64)
"""By a keyword's slot: its hash, and what it adds to the outline. `elif` counts as the `if` that it is in the tree."""
KEYWORD_TABLE[[hash_word(word) % KEYWORD_SLOTS for word in KEYWORDS]] = [
    (hash_word(word), hash_word(word.removeprefix("el")) * 1009) for word in KEYWORDS
]
IS_WORD_BYTE = np.array([code > 127 or chr(code).isalnum() or chr(code) == "_" for code in range(256)])
OPERATOR_WEIGHTS = np.array([code**4 * (chr(code) in "=+%<") for code in range(256)])
ENDS_GAP = IS_WORD_BYTE | np.array([chr(code) in "\n\"'#" for code in range(256)])
"""The bytes that need more than their OPERATOR_WEIGHTS."""


@helper
def end_of_string(codes: Array, start: int) -> int:
    """The index just past the string literal whose opening quote is at `start`."""
    quote = codes[start]
    is_triple = start + 2 < len(codes) and codes[start + 1] == quote and codes[start + 2] == quote
    quotes_to_close = 3 if is_triple else 1
    index = start + quotes_to_close
    quotes_in_a_row = 0
    while index < len(codes) and quotes_in_a_row < quotes_to_close:
        code = codes[np.uint64(index)]
        index += 1
        if code == quote:
            quotes_in_a_row += 1
        else:
            quotes_in_a_row = 0
            if code == ord("\\"):
                index += 1
    return index


@helper
def leaves_the_block(codes: Array, line_start: int, indent: int) -> bool:
    """Whether the line at `line_start` holds code, and is indented no deeper than `indent` characters."""
    for index in range(line_start, min(line_start + indent + 1, len(codes))):
        if codes[index] != ord(" ") and codes[index] != ord("\t"):
            return codes[index] != ord("#") and codes[index] != ord("\n") and codes[index] != ord("\r")
    return False


@helper
def outline(codes: Array, indent: int) -> tuple[int, int]:
    """A sum over the keywords, method calls and some operators of a function's body, outside strings and comments.

    `codes` [bytes] starts just after the colon of a `def` that is indented by `indent`.
    It also returns where the body ends.
    """
    total = 0
    index = 0
    while index < len(codes):
        code = codes[np.uint64(index)]
        if not ENDS_GAP[code]:
            total += OPERATOR_WEIGHTS[code]
            index += 1
        elif IS_WORD_BYTE[code]:
            follows_dot = index > 0 and codes[np.uint64(index - 1)] == ord(".")
            word_hash = 0
            while index < len(codes) and IS_WORD_BYTE[codes[np.uint64(index)]]:
                word_hash = compiled_extend_word_hash(word_hash, codes[np.uint64(index)])
                index += 1
            if follows_dot and index < len(codes) and codes[index] == ord("("):
                total += word_hash
            slot = np.uint64(word_hash) % np.uint64(KEYWORD_SLOTS)
            total += KEYWORD_TABLE[slot, 1] * (word_hash == KEYWORD_TABLE[slot, 0])
        elif code == ord("\n"):
            if leaves_the_block(codes, index + 1, indent):
                break
            index += 1
        elif code == ord("#"):
            while index < len(codes) and codes[np.uint64(index)] != ord("\n"):
                index += 1
        else:
            index = end_of_string(codes, index)
    return total, index


@helper
def is_blank(code: int) -> bool:
    return code == ord(" ") or code == ord("\t")


@helper
def next_word(codes: Array, index: int) -> tuple[int, int]:
    """Where the first word from `index` on starts and ends."""
    while index < len(codes) and not IS_WORD_BYTE[codes[index]]:
        index += 1
    start = index
    while index < len(codes) and IS_WORD_BYTE[codes[index]]:
        index += 1
    return start, index


@kernel
def opening_hash(header: Array) -> int:
    """The hash of the ASCII letters of a function's name and first parameter, in lower case and without any `self`.

    `header` [bytes] runs from the name to the end of the parameters.
    """
    letters = np.empty(len(header), np.uint8)
    num_letters = 0
    end = 0
    for word in range(3):
        start, end = next_word(header, end)
        letters_before = num_letters
        for code in header[start:end]:
            # Setting bit 5 turns an ASCII capital into its small letter.
            if ord("a") <= code | 32 <= ord("z"):
                letters[num_letters] = code | 32
                num_letters += 1
                if num_letters >= 4 and letters_hash(letters[num_letters - 4 : num_letters]) == SELF:
                    num_letters -= 4
        if word == 1 and (num_letters > letters_before or end == len(header) or header[end] != ord(",")):
            break
    return letters_hash(letters[:num_letters])


@helper
def letters_hash(letters: Array) -> int:
    word_hash = 0
    for letter in letters:
        word_hash = compiled_extend_word_hash(word_hash, letter)
    return word_hash


@helper
def end_of_parameters(codes: Array, index: int) -> int:
    """The index of the first closing parenthesis from `index` on that balances those before it, or -1."""
    depth = 0
    for place in range(index, min(index + MAX_FUNCTION_BYTES, len(codes))):
        depth += (codes[place] == ord("(")) - int(codes[place] == ord(")"))
        if depth > 2 or (depth == 0 and codes[place] == ord("\n")):
            break
        if depth == 0 and codes[place] == ord(")"):
            return place
    return -1


@helper
def bytes_of_characters(codes: Array, characters: int) -> int:
    """How many bytes the first so many characters take."""
    for index in range(len(codes)):
        characters -= codes[index] & 0xC0 != 0x80
        if characters < 0:
            return index
    return len(codes)


@kernel
def function_at(text: Array, keyword: int) -> tuple[int, int, int]:
    """The line's start, the `opening_hash` and the outline of the function whose `def` is at `keyword`, or -1s."""
    line_start = keyword
    while line_start > 0 and is_blank(text[line_start - 1]):
        line_start -= 1
    if (line_start > 0 and text[line_start - 1] != ord("\n")) or not is_blank(text[keyword + 3]):
        return -1, -1, -1
    parameters_end = colon = end_of_parameters(text, keyword)
    while 0 <= colon < len(text) and text[colon] != ord(":") and text[colon] != ord("\n"):
        colon += 1
    if not 0 <= colon < len(text) or text[colon] != ord(":"):
        return -1, -1, -1
    body = text[colon + 1 :]
    total, end = outline(body[:MAX_BODY_CHARACTERS], keyword - line_start)
    if end >= MAX_BODY_CHARACTERS:
        total, _ = outline(body[: bytes_of_characters(body, MAX_BODY_CHARACTERS)], keyword - line_start)
    return line_start, opening_hash(text[keyword + 3 : parameters_end]), total


@kernel
def functions(data: Array, offsets: Array) -> Array:
    """[functions, 4]: the text's index, and then `function_at`, for all that may be a function in `Utf8Texts`."""
    found = [(0, 0, 0, 0)][:0]  # An empty list whose type numba can infer.
    text = 0
    for block_start in range(0, len(data), BLOCK_BYTES):
        # Most blocks have no `def`, which one vectorized loop shows.
        block = data[block_start : block_start + BLOCK_BYTES + 2]
        has_def = False
        for index in range(len(block) - 2):
            has_def |= (block[index] == ord("d")) & (block[index + 1] == ord("e")) & (block[index + 2] == ord("f"))
        for index in range(len(block) - 2 if has_def else 0):
            if (block[index] == ord("d")) & (block[index + 1] == ord("e")) & (block[index + 2] == ord("f")):
                keyword = block_start + index
                while offsets[text + 1] <= keyword:
                    text += 1
                if keyword + 3 < offsets[text + 1]:
                    line_start, opening, total = function_at(
                        data[offsets[text] : offsets[text + 1]], keyword - offsets[text]
                    )
                    if line_start >= 0:
                        found.append((text, line_start, opening, total))
    result = np.empty((len(found), 4), np.int64)
    for row, function in enumerate(found):
        result[row, 0], result[row, 1], result[row, 2], result[row, 3] = function
    return result
