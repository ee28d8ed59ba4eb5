"""The `language` step: language identification by py3langid, on the prose of a document alone."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.steps.filters.language_identifier import language_identifier
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError, suggest
from recipes.schema.steps.filters import Language

SAMPLE_CHARACTERS = 4000
"""So much of a document is looked at. In a longer one, it is divided among windows from its start to its end."""
NUM_WINDOWS = 8
MIN_PROSE_BYTES = 80
MIN_LINE_BYTES = 30
MIN_BYTES_PER_SYMBOL = 25
"""A line with denser brackets and operators is code or mathematics."""
MIN_PROBABILITY = 0.2
"""If even the likeliest language is below this, the text is in none."""
NO_LANGUAGE = "zxx"
CHINESE_VARIETIES = frozenset({"yue", "wuu", "lzh"})
"""The identifier tells these from `zh`, which is meant to cover them."""


def sample_of(text: str) -> str:
    """The text, or else evenly spaced windows of it, each on lines of its own."""
    if len(text) <= SAMPLE_CHARACTERS:
        return text
    width = SAMPLE_CHARACTERS // NUM_WINDOWS
    windows = []
    for number in range(NUM_WINDOWS):
        start = number * (len(text) - width) // (NUM_WINDOWS - 1)
        # Without its start, a line of code or a formula may look like prose.
        start = text.rfind("\n", max(start - width, 0), start) + 1 or start
        windows.append(text[start : start + width])
    return "\n".join(windows)


def prose_of(text: str) -> str:
    """The text's long lines that are mostly letters, without their formulas."""
    from data_prep.steps.scan_kernels import character_classes, codes_of, prose_lines, text_of

    return text_of(prose_lines(codes_of(text), character_classes(), MIN_LINE_BYTES, MIN_BYTES_PER_SYMBOL))


class LanguageFilter(Transform[Language]):
    """Drops only what is surely prose in another language, and notes the likeliest language of the rest."""

    config_type = Language

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        kept_columns = np.flatnonzero(np.isin(language_identifier().codes, list(self._kept_codes())))
        return each_document(lambda document: self._select(document, kept_columns), items)

    def _kept_codes(self) -> set[str]:
        """The identifier's codes for the config's languages, which may have a region, as `zh-CN` has."""
        codes = {re.split("[-_]", code.lower())[0] for code in self.config.keep}
        known = language_identifier().codes
        if unknown := codes - set(known):
            raise MidtrainError(f"language: '{min(unknown)}' is no ISO 639 code that we can tell. {suggest('', known)}")
        return codes | CHINESE_VARIETIES if "zh" in codes else codes

    def _select(self, document: Document, kept_columns: np.ndarray) -> DocumentOrDrop:
        # Most tiny documents need not be looked at.
        text = document.text
        prose = "" if text.isascii() and len(text) < MIN_PROSE_BYTES else prose_of(sample_of(text))
        if len(prose.encode()) < MIN_PROSE_BYTES:
            return document
        probabilities = language_identifier().probabilities(prose)
        best_column = probabilities.argmax()
        best_code = language_identifier().codes[best_column]
        best_probability = float(probabilities[best_column])
        is_a_language = best_code != NO_LANGUAGE and best_probability >= MIN_PROBABILITY
        other_probability = 1 - sum(probabilities[kept_columns].tolist())
        if is_a_language and other_probability >= self.config.confidence:
            return document.dropped("language", f"{best_code} ({best_probability:.2f})")
        return document.with_notes(language=best_code)
