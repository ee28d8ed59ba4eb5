"""A batch of texts as the matchers see it: bytes and hashes for all, and strings and spans for the few that match."""

import numpy as np

from data_prep.text.normalize import NormalizedText
from data_prep.text.utf8 import Utf8Texts


class ScannedTexts:
    """A batch with its letters and units."""

    def __init__(self, batch: Utf8Texts) -> None:
        self.batch = batch
        self.normalized = NormalizedText(batch)
        self._texts: dict[int, str] = {}
        self._normalized_alone: dict[int, NormalizedText] = {}
        self._run_hashes: dict[int, np.ndarray] = {}

    def run_hashes(self, letters: int) -> np.ndarray:
        """The hash of so many letters from each unit on, but for the last units of the batch, which have fewer."""
        if letters not in self._run_hashes:
            starts = self.normalized.starts
            starts = starts[: np.searchsorted(starts, self.normalized.text_letter_offsets[-1] - letters, side="right")]
            self._run_hashes[letters] = self.normalized.hashes(starts, starts + letters)
        return self._run_hashes[letters]

    def text(self, index: int) -> str:
        if index not in self._texts:
            self._texts[index] = self.batch.text(index)
        return self._texts[index]

    def span(self, index: int, start: int, end: int) -> tuple[int, int]:
        """Where the batch's letters `start` to `end` stand in the text number `index`, as a slice of its characters."""
        if index not in self._normalized_alone:
            self._normalized_alone[index] = NormalizedText([self.text(index)])
        first_letter = int(self.normalized.text_letter_offsets[index])
        return self._normalized_alone[index].span(0, int(start) - first_letter, int(end) - first_letter)
