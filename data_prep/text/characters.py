"""Character folding: what each character is compared as, and what part it plays in a unit (see `normalize`)."""

import functools
import unicodedata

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


class FoldTable:
    """`fold` as arrays indexed by code point, for compiled code.

    It is filled a page at a time, as texts need them: filling all of it takes longer than most batches do.
    """

    def __init__(self) -> None:
        self.folded = np.zeros(TABLE_SIZE, np.uint32)
        self.kinds = np.zeros(TABLE_SIZE, np.uint8)
        self._filled_pages: set[int] = set()

    def fill(self, is_page_used: np.ndarray) -> None:
        """Fills page 0, and those that the mask `is_page_used` [pages] selects."""
        for page in {0, *np.flatnonzero(is_page_used).tolist()} - self._filled_pages:
            codes = range(page * PAGE_SIZE, min((page + 1) * PAGE_SIZE, TABLE_SIZE))
            self.folded[codes], self.kinds[codes] = zip(*map(fold, codes), strict=True)
            self._filled_pages.add(page)


@functools.cache
def fold_table() -> FoldTable:
    """The process's one `FoldTable`."""
    return FoldTable()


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
