"""The plain NumPy forms of the compiled text kernels, to test those against."""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np

from data_prep.shards.indexed_dataset import Ints

GAP, INVISIBLE, LETTER, SINGLE = range(4)
UNSPACED = ((0x0E00, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0x20000, 0x3FFFF))
TABLE_SIZE = 0x20001
BASE = 0x9E3779B97F4A7C15


@functools.cache
def character_table() -> tuple[np.ndarray, np.ndarray]:
    """By code point: what it folds to, and its kind. The last entry stands for all above it."""
    folded = []
    kinds = []
    for code in range(TABLE_SIZE):
        plain = "".join(c for c in unicodedata.normalize("NFKD", chr(code)).casefold() if not "\u0300" <= c <= "\u036f")
        plain = unicodedata.normalize("NFC", plain)
        character = plain if len(plain) == 1 else chr(code).lower()[0]
        category = unicodedata.category(character)
        if not plain or category == "Cf":
            kinds.append(INVISIBLE)
        elif category[0] not in "LMN":
            kinds.append(GAP)
        else:
            single = category[0] == "N" or any(low <= ord(character) <= high for low, high in UNSPACED)
            kinds.append(SINGLE if single else LETTER)
        folded.append(ord(character))
    return np.array(folded, np.uint32), np.array(kinds, np.uint8)


@functools.lru_cache(maxsize=2)
def powers(size: int) -> tuple[np.ndarray, np.ndarray]:
    forward, backward = (np.cumprod(np.full(size, base, np.uint64)) for base in (BASE, pow(BASE, -1, 2**64)))
    return forward, backward


def mixed(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ (values >> np.uint64(29))


class PlainUnits:
    """`letters` is the folded text with nothing between units. All positions count in it, unless they say otherwise."""

    def __init__(self, texts: Sequence[str]) -> None:
        codes = np.frombuffer("\n".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        folded, kinds = character_table()
        kind = kinds[np.minimum(codes, TABLE_SIZE - 1)]
        visible = np.flatnonzero(kind != INVISIBLE)
        kind = kind[visible]
        kept = kind >= LETTER
        self.places: Ints = visible[kept]
        """For each letter, its place in the joined texts."""
        codes = codes[self.places]
        self.letters = np.where(codes < TABLE_SIZE, folded[np.minimum(codes, TABLE_SIZE - 1)], codes)
        opens = (kind == SINGLE) | (np.append(np.uint8(GAP), kind[:-1]) != LETTER)[: len(kind)]
        self.starts: Ints = np.append(np.flatnonzero(opens[kept]), len(self.letters))
        """For each unit, its first letter; and then the end."""
        self.text_char_offsets: Ints = np.cumsum([0, *(len(text) + 1 for text in texts)])
        self.text_letter_offsets: Ints = np.searchsorted(self.places, self.text_char_offsets)
        self.text_unit_offsets: Ints = np.searchsorted(self.starts, self.text_letter_offsets)
        self.owner: Ints = np.repeat(np.arange(len(texts)), np.diff(self.text_unit_offsets))
        """For each unit, its text."""
        forward, self._backward = powers(1 << max(len(self.letters).bit_length(), 21))
        self._sums = np.append(np.uint64(0), np.cumsum(self.letters * forward[: len(self.letters)]))

    def hashes(self, start: Ints, end: Ints) -> np.ndarray:
        """Of runs of letters, wherever they stand."""
        return mixed((self._sums[end] - self._sums[start]) * self._backward[start])

    def grams(self, size: int) -> tuple[Ints, np.ndarray]:
        """The first unit and the hash of every `size` units in a row within one text."""
        count = max(len(self.owner) - size + 1, 0)
        first = np.flatnonzero(self.owner[:count] == self.owner[size - 1 :])
        return first, self.hashes(self.starts[first], self.starts[first + size])
