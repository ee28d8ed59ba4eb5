"""Text as a run of comparable units, in any script: words, single digits, and single characters of unspaced scripts.

Case, width, Latin accents, punctuation and spacing are gone. Many texts are handled at once.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from data_prep.shards.indexed_dataset import Ints
from data_prep.text import characters


def mixed(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ (values >> np.uint64(29))


class NormalizedText:
    """Positions count letters: the folded text with nothing between units. Those called places count characters."""

    def __init__(self, texts: Sequence[str]) -> None:
        from data_prep.text import kernels

        self._kernels, self._inverses = kernels, characters.inverse_powers()
        self.codes = np.frombuffer("\n".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        self._table = characters.table().covering(kernels.pages_in(self.codes))
        # For each letter its place in the joined texts; and for each unit its first letter, and then the end.
        self.places, self._sums, self.starts = kernels.scan(self.codes, *self._table)
        self.text_places: Ints = np.cumsum([0, *(len(text) + 1 for text in texts)])
        self.text_letters: Ints = np.searchsorted(self.places, self.text_places.astype(np.uint32))
        self.text_units: Ints = np.searchsorted(self.starts, self.text_letters)

    @cached_property
    def owner(self) -> Ints:
        """For each unit, its text."""
        return np.repeat(np.arange(len(self.text_units) - 1), np.diff(self.text_units))

    def owner_of(self, units: Ints) -> Ints:
        return np.searchsorted(self.text_units, units, side="right") - 1

    def hashes(self, start: Ints, end: Ints) -> np.ndarray:
        """Of runs of letters, wherever they stand."""
        return self._kernels.run_hashes(self._sums, self._inverses, start, end)

    def grams(self, size: int) -> tuple[Ints, np.ndarray]:
        """The first unit and the hash of every `size` units in a row within one text."""
        return self._kernels.grams(self._sums, self._inverses, self.starts, self.text_units, size)

    def span(self, text: int, start: int, end: int) -> tuple[int, int]:
        """Letters start..end, as characters of their own text."""
        return int(self.places[start] - self.text_places[text]), int(self.places[end - 1] - self.text_places[text]) + 1

    def canonical(self, start: int, end: int) -> str:
        codes, last = self.codes[self.places[start:end]], characters.TABLE_SIZE - 1
        return np.where(codes <= last, self._table[0][codes.clip(max=last)], codes).tobytes().decode("utf-32-le")

    def canonical_text(self, text: int) -> str:
        return self.canonical(*self.text_letters[text : text + 2])


def unit_list(text: str) -> list[str]:
    """The units of one text, as strings. For a short text this is quicker than `Units`."""
    return text.translate(characters.spacing()).split()


def find_units(needle: str, haystack: str) -> tuple[int, int] | None:
    """The characters of `haystack` where the needle's units first stand, whole."""
    units = NormalizedText([haystack, needle])
    wanted, within = units.canonical_text(1), units.canonical_text(0)
    at = within.find(wanted) if wanted else -1
    while at >= 0:
        start, end = units.span(0, at, at + len(wanted))
        in_a_number = any(
            haystack[edge - 1 : edge + 1].isdecimal() for edge in (start, end) if 0 < edge < len(haystack)
        )
        if np.isin([at, at + len(wanted)], units.starts).all() and not in_a_number:
            return start, end
        at = within.find(wanted, at + 1)
    return None
