"""A document as words and lines, which is the form in which near-dedup aligns it with another."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_prep.shards.indexed_dataset import Ints
from data_prep.text.normalize import NormalizedText

LINE_BREAK = re.compile(r"\n(?:(?<![\w,]\n)(?<![\w,]\r\n)|(?![a-z]))")
"""A line break, unless it only wraps a sentence: after a word or a comma, and before a small letter."""
SIGNS = np.array([ord(sign) for sign in "+-*/^<>=×÷−"], np.uint32)
NAME_SIGNS = np.array([ord(sign) for sign in "+#"], np.uint32)
"""After a letter, these make another name, as in C++ and C#."""


@dataclass(frozen=True)
class Words:
    """One document's words. They are the units of `NormalizedText`, except that a number is one word, with its sign."""

    text: str
    hashes: np.ndarray
    """[words] uint64"""
    starts: Ints
    """[words]: the character at which each starts."""
    ends: Ints
    """[words]: the character just after each."""
    starts_line: np.ndarray
    """[words + 1] bool: whether each is the first of its line. The last entry, for the end of the text, is True."""
    line_starts: list[int]
    """[lines + 1]: the character at which each line starts, and then the length of the text."""


def split_into_words(texts: Sequence[str]) -> list[Words]:
    """The words of each text. The texts are normalized together, which is far quicker than one by one."""
    normalized = NormalizedText(texts)
    codes = normalized.codes
    # The extra entry is what index -1 finds, for the character before the first.
    is_digit = np.append((codes >= ord("0")) & (codes <= ord("9")), False)  # [places + 1]
    unit_places = normalized.places[normalized.starts[:-1]].astype(np.int64)  # [units]
    starts_word = ~(is_digit[unit_places] & is_digit[unit_places - 1])  # [units]

    first_letters = np.append(normalized.starts[:-1][starts_word], normalized.starts[-1])  # [words + 1]
    starts = unit_places[starts_word]
    ends = normalized.places[first_letters[1:] - 1].astype(np.int64) + 1
    hashes = normalized.hashes(first_letters[:-1], first_letters[1:])

    # A sign in the two characters before a number or a lone letter goes into its hash, so that "12 + 7" differs from
    # "12 - 7", and "x + y" from "x - y".
    is_lone_letter = (ends - starts == 1) & (codes[starts] < 128) & ~is_digit[starts]  # [words]
    operands = np.flatnonzero(is_digit[starts] | is_lone_letter)
    operand_texts = np.searchsorted(normalized.text_char_offsets, starts[operands], side="right") - 1
    for distance in (1, 2):
        before = np.maximum(starts[operands] - distance, normalized.text_char_offsets[operand_texts])
        hashes[operands] += np.where(np.isin(codes[before], SIGNS), codes[before], 0)
    # A line break follows each text but the last, whose own last character then stands in.
    after = codes[np.minimum(ends[operands], len(codes) - 1)]
    # "x+y" and "x + y" must stay alike, so a sign that leads to the next word is not counted again.
    next_starts = np.append(starts[1:], -1)[operands]
    ends_name = is_lone_letter[operands] & np.isin(after, NAME_SIGNS) & (next_starts != ends[operands] + 1)
    hashes[operands] += np.where(ends_name, after, 0)

    first_words = np.searchsorted(starts, normalized.text_char_offsets).tolist()  # [texts + 1]
    result = []
    for index, text in enumerate(texts):
        in_text = slice(first_words[index], first_words[index + 1])
        offset = normalized.text_char_offsets[index]
        word_starts = starts[in_text] - offset
        line_starts = [0, *(line_break.end() for line_break in LINE_BREAK.finditer(text)), len(text)]
        starts_line = np.zeros(len(word_starts) + 1, bool)
        starts_line[word_starts.searchsorted(line_starts)] = True
        result.append(Words(text, hashes[in_text], word_starts, ends[in_text] - offset, starts_line, line_starts))
    return result
