"""A document as words and lines, which is the form in which near-dedup aligns it with another."""

from typing import NamedTuple

import numpy as np

from data_prep.text import characters


class Words(NamedTuple):
    """One document's words. They are the units of `NormalizedText`, except that a number is one word, with its signs.

    A line break that only wraps a sentence starts no line.
    """

    text: str
    hashes: np.ndarray
    """[words] uint64"""
    starts: np.ndarray
    """[words]: the character at which each starts."""
    ends: np.ndarray
    """[words]: the character just after each."""
    line_starts: np.ndarray
    """[lines + 1]: the character at which each line starts, and then the length of the text."""
    first_words: np.ndarray
    """[lines + 1]: the number of words before each line, and then that of all."""
    starts_line: np.ndarray
    """[words + 1] bool: whether each is the first of its line. The last entry, for the end of the text, is True."""


def words_of(text: str) -> Words:
    from data_prep.dedup import kernels

    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    table = characters.fold_table()
    return Words(text, *table.run(kernels.split_words, codes, table.folded, table.kinds))
