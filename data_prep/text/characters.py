"""Character folding: what each character is compared as, and what part it plays in a unit (see `normalize`)."""

import functools
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

# The kinds of character. The compiled scan relies on this order.
GAP = 0
"""Space, punctuation or a symbol. It is left out, and ends a unit."""
INVISIBLE = 1
"""A Latin accent or a format character, such as a zero-width space. It is left out, and does not end a unit."""
LETTER = 2
"""Part of a word."""
SINGLE = 3
"""A unit by itself: a digit, or a character of an unspaced script."""

UNSPACED_SCRIPTS = ((0x0E00, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0x20000, 0x3FFFF))
"""Ranges of code points, both ends included: Thai to Myanmar, Khmer, kana, and Han."""
TABLE_SIZE = 0x20001
"""Entries in `FoldTable`. The last gives the kind of all higher code points, each of which folds to itself."""
PAGE_SIZE = 256
PLAIN_PAGES = {
    **dict.fromkeys([*range(0x34, 0x4D), *range(0x4E, 0xA0)], SINGLE),
    **dict.fromkeys(range(0xAC, 0xD7), LETTER),
}
"""The pages of Han and Hangul, whose characters fold to themselves, each with their one kind."""


def fold_case(text: str) -> str:
    """The text in a form that is the same for all of its upper and lower cases.

    `str.casefold` alone is not: in Turkish, I is the capital of a dotless i, and İ that of i. All four become i.
    """
    return text.casefold().replace("ı", "i").replace("i\u0307", "i")


def fold(code: int) -> tuple[int, int]:
    """The code point that a character is compared as, without its case, width and Latin accents; and its kind."""
    decomposed = fold_case(unicodedata.normalize("NFKD", chr(code)))
    plain = unicodedata.normalize("NFC", "".join(part for part in decomposed if not "\u0300" <= part <= "\u036f"))
    # Each character must fold to just one, so one that stands for several, such as ß, only loses its case.
    character = plain if len(plain) == 1 else chr(code).lower()[0]
    category = unicodedata.category(character)
    if not plain or category == "Cf":
        return ord(character), INVISIBLE
    if category[0] not in "LMN":
        return ord(character), GAP
    is_single = category[0] == "N" or any(low <= ord(character) <= high for low, high in UNSPACED_SCRIPTS)
    return ord(character), SINGLE if is_single else LETTER


def may_compose(code: int) -> bool:
    """Whether a text with this character may change under NFC."""
    character = chr(code)
    # Besides marks, the vowels and finals of Hangul and the vowels of Kirat Rai join the character before them.
    joins = unicodedata.category(character)[0] == "M" or 0x1161 <= code <= 0x11C2 or 0x16D67 <= code <= 0x16D68
    return joins or code >= TABLE_SIZE - 1 or not unicodedata.is_normalized("NFC", character)


class FoldTable:
    """`fold` and `may_compose` as arrays indexed by code point, for compiled code.

    It is filled a page at a time, as texts need them: filling all of it takes longer than most batches do.
    """

    def __init__(self) -> None:
        self.folded = np.zeros(TABLE_SIZE, np.uint32)
        self.kinds = np.zeros(TABLE_SIZE, np.uint8)
        self.may_compose = np.zeros(TABLE_SIZE, bool)
        self._is_filled = np.zeros(TABLE_SIZE // PAGE_SIZE + 1, bool)
        self._fill_page(0)

    def _fill_page(self, page: int) -> None:
        codes = np.arange(page * PAGE_SIZE, min((page + 1) * PAGE_SIZE, TABLE_SIZE))
        if page in PLAIN_PAGES:
            self.folded[codes], self.kinds[codes] = codes, PLAIN_PAGES[page]
        else:
            self.folded[codes], self.kinds[codes] = zip(*map(fold, codes.tolist()), strict=True)
            self.may_compose[codes] = list(map(may_compose, codes.tolist()))
        self._is_filled[page] = True

    def fill(self, is_page_used: np.ndarray) -> bool:
        """Fills the pages that the mask `is_page_used` [pages] selects. Returns whether any was missing."""
        missing = np.flatnonzero(is_page_used & ~self._is_filled).tolist()
        for page in missing:
            self._fill_page(page)
        return bool(missing)

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a kernel that marks the pages it reads in its last argument; and again, if one was not filled."""
        is_page_used = np.zeros_like(self._is_filled)
        result = kernel(*arguments, is_page_used)
        return kernel(*arguments, is_page_used) if self.fill(is_page_used) else result


@functools.cache
def fold_table() -> FoldTable:
    """The process's one `FoldTable`."""
    return FoldTable()


def without_invisibles(text: str) -> str:
    """The text without soft hyphens, zero-width spaces and the like."""
    for character in () if text.isascii() else set(text):
        if unicodedata.category(character) == "Cf":
            text = text.replace(character, "")
    return text


class TranslationTable(dict[int, str]):
    """`fold` as a table for `str.translate`, which then gives the folded text with spaces between its units."""

    def __missing__(self, code: int) -> str:
        folded, kind = fold(code)
        self[code] = {GAP: " ", INVISIBLE: "", LETTER: chr(folded), SINGLE: f" {chr(folded)} "}[kind]
        return self[code]


@functools.cache
def translation_table() -> TranslationTable:
    """The process's one `TranslationTable`."""
    return TranslationTable()
