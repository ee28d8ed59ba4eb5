"""What each character folds to, and whether it is part of a unit."""

import functools
import unicodedata

import numpy as np

GAP, INVISIBLE, LETTER, SINGLE = range(4)
UNSPACED = ((0x0E00, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0x20000, 0x3FFFF))
TABLE_SIZE = 0x20001
"""The last entry stands for all above it."""
PAGE = 256
BASE = 0x9E3779B97F4A7C15
POWER_BITS = 14


def fold(code: int) -> tuple[int, int]:
    plain = "".join(c for c in unicodedata.normalize("NFKD", chr(code)).casefold() if not "\u0300" <= c <= "\u036f")
    plain = unicodedata.normalize("NFC", plain)
    character = plain if len(plain) == 1 else chr(code).lower()[0]
    category = unicodedata.category(character)
    if not plain or category == "Cf":
        return ord(character), INVISIBLE
    if category[0] not in "LMN":
        return ord(character), GAP
    single = category[0] == "N" or any(low <= ord(character) <= high for low, high in UNSPACED)
    return ord(character), SINGLE if single else LETTER


class Table:
    """Filled a page at a time, as texts need them: all of it takes longer than most batches do."""

    def __init__(self) -> None:
        self.folded, self.kinds = np.zeros(TABLE_SIZE, np.uint32), np.zeros(TABLE_SIZE, np.uint8)
        self.pages: set[int] = set()

    def covering(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for page in {0, *np.flatnonzero(pages).tolist()} - self.pages:
            codes = range(page * PAGE, min((page + 1) * PAGE, TABLE_SIZE))
            self.folded[codes], self.kinds[codes] = zip(*map(fold, codes), strict=True)
            self.pages.add(page)
        return self.folded, self.kinds


@functools.cache
def table() -> Table:
    return Table()


class Spacing(dict[int, str]):
    """For `str.translate`: each character folded, with spaces between units."""

    def __missing__(self, code: int) -> str:
        folded, kind = fold(code)
        self[code] = {GAP: " ", INVISIBLE: "", LETTER: chr(folded), SINGLE: f" {chr(folded)} "}[kind]
        return self[code]


@functools.cache
def spacing() -> Spacing:
    return Spacing()


@functools.cache
def inverse_powers() -> np.ndarray:
    """BASE to the power -n is the product of one from each row: by n's low bits, and by the rest."""
    inverse = pow(BASE, -1, 2**64)
    bases = (inverse, pow(inverse, 1 << POWER_BITS, 2**64))
    return np.array(
        [np.cumprod(np.append(np.uint64(1), np.full((1 << POWER_BITS) - 1, base, np.uint64))) for base in bases]
    )
