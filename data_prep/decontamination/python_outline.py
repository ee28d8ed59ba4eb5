"""A lexer, compiled by numba, that sums up a Python function's keywords and operators into one number: its outline.

Functions of equal structure (see `code`) have equal outlines, and an outline costs far less than a parse.
Import this module inside the function that needs it: numba takes a while to load.
"""

import numba
import numpy as np

kernel = numba.njit(cache=True, nogil=True)
Array = np.ndarray


def extend_word_hash(word_hash: int, code: int) -> int:
    """The hash of a word with one more character, from that of the word. The empty word's is 0."""
    return (word_hash * 131 + code) & 0xFFFFFFFFFF


compiled_extend_word_hash = numba.njit(cache=True, inline="always")(extend_word_hash)


def hash_word(word: str) -> int:
    word_hash = 0
    for character in word:
        word_hash = extend_word_hash(word_hash, ord(character))
    return word_hash


KEYWORDS = np.array(
    [
        (hash_word(word), hash_word(word.removeprefix("el")) * 1009)
        for word in ("for", "while", "return", "if", "elif", "in", "and", "or", "not", "lambda")
    ]
)
"""[keywords, 2]: each one's hash, and what it adds to the outline. `elif` counts as the `if` that it is in the tree."""


@kernel
def end_of_string(codes: Array, start: int) -> int:
    """The index just past the string literal whose opening quote is at `start`."""
    quote = codes[start]
    is_triple = start + 2 < len(codes) and codes[start + 1] == quote and codes[start + 2] == quote
    quotes_to_close = 3 if is_triple else 1
    index = start + quotes_to_close
    quotes_in_a_row = 0
    while index < len(codes) and quotes_in_a_row < quotes_to_close:
        quotes_in_a_row = quotes_in_a_row + 1 if codes[index] == quote else 0
        index += 2 if codes[index] == ord("\\") else 1
    return index


@kernel
def leaves_the_block(codes: Array, line_start: int, indent: int) -> bool:
    """Whether the line at `line_start` holds code, and is indented no deeper than `indent` characters."""
    for index in range(line_start, min(line_start + indent + 1, len(codes))):
        if codes[index] != ord(" ") and codes[index] != ord("\t"):
            return codes[index] != ord("#") and codes[index] != ord("\n") and codes[index] != ord("\r")
    return False


@kernel
def is_word_character(code: int) -> bool:
    # Setting bit 5 turns an ASCII capital into its small letter.
    return ord("a") <= code | 32 <= ord("z") or code == ord("_") or code > 127 or ord("0") <= code <= ord("9")


@kernel
def outline(codes: Array, indent: int, keywords: Array) -> int:
    """A sum over the keywords, method calls and some operators of a function's body, outside strings and comments.

    `codes` [characters] starts just after the colon of a `def` that is indented by `indent`. `keywords` is KEYWORDS.
    """
    total = 0
    index = 0
    while index < len(codes) and not (codes[index] == ord("\n") and leaves_the_block(codes, index + 1, indent)):
        start = index
        word_hash = 0
        while index < len(codes) and is_word_character(codes[index]):
            word_hash = compiled_extend_word_hash(word_hash, codes[index])
            index += 1
        if index > start:
            is_method = start > 0 and codes[start - 1] == ord(".") and index < len(codes) and codes[index] == ord("(")
            if is_method:
                total += word_hash
            for keyword_hash, weight in keywords:
                if word_hash == keyword_hash:
                    total += weight
        elif codes[index] == ord('"') or codes[index] == ord("'"):
            index = end_of_string(codes, index)
        elif codes[index] == ord("#"):
            while index < len(codes) and codes[index] != ord("\n"):
                index += 1
        else:
            code = codes[index]
            if code == ord("=") or code == ord("+") or code == ord("%") or code == ord("<"):
                total += code**4
            index += 1
    return total
