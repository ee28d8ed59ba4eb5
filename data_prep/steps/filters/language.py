"""The `language` step: language identification by py3langid, on the prose of a document alone."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError, suggest
from recipes.schema.steps.source_steps import Language

SAMPLE_CHARACTERS = 4000
"""Only so much of a document's start is looked at."""
MIN_PROSE_BYTES = 80
MIN_LINE_BYTES = 30
MIN_BYTES_PER_SYMBOL = 25
"""A line with denser brackets and operators is code or mathematics."""
MIN_PROBABILITY = 0.2
"""If even the likeliest language is below this, the text is in none."""
NO_LANGUAGE = "zxx"
CHINESE_VARIETIES = frozenset({"yue", "wuu", "lzh"})
"""The identifier tells these from `zh`, which is meant to cover them."""
FORMULA_OR_IDENTIFIER = re.compile(r"\$[^$]*\$|\\\w+|\w*[0-9_]\w*", re.ASCII)
CODE_SYMBOL = re.compile(r"[;{}\[\]=<>()*+/^|]")


@functools.cache
def language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def prose_of(text: str) -> str:
    """The long lines at the text's start that are mostly letters, without their formulas."""
    prose = []
    for line in text[:SAMPLE_CHARACTERS].splitlines():
        words = " ".join(FORMULA_OR_IDENTIFIER.sub(" ", line).split())
        size = len(words.encode())
        if size > MIN_LINE_BYTES and size > MIN_BYTES_PER_SYMBOL * len(CODE_SYMBOL.findall(words)):
            prose.append(words)
    return " ".join(prose)


class LanguageFilter(Transform[Language]):
    """Drops only what is surely prose in another language, and notes the likeliest language of the rest."""

    config_type = Language

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        kept_codes = self._kept_codes()
        return each_document(lambda document: self._select(document, kept_codes), items)

    def _kept_codes(self) -> set[str]:
        """The identifier's codes for the config's languages, which may have a region, as `zh-CN` has."""
        codes = {re.split("[-_]", code.lower())[0] for code in self.config.keep}
        known = language_identifier().nb_classes
        if unknown := codes - set(known):
            raise MidtrainError(f"language: '{min(unknown)}' is no ISO 639 code that we can tell. {suggest('', known)}")
        return codes | CHINESE_VARIETIES if "zh" in codes else codes

    def _select(self, document: Document, kept_codes: set[str]) -> DocumentOrDrop:
        prose = prose_of(document.text)
        if len(prose.encode()) < MIN_PROSE_BYTES:
            return document
        ranking = language_identifier().rank(prose)
        best_code, best_probability = ranking[0]
        is_a_language = best_code != NO_LANGUAGE and best_probability >= MIN_PROBABILITY
        other_probability = 1 - sum(probability for code, probability in ranking if code in kept_codes)
        if is_a_language and other_probability >= self.config.confidence:
            return document.dropped("language", f"{best_code} ({best_probability:.2f})")
        return document.with_notes(language=best_code)
