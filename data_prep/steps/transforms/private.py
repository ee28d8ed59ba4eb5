"""The `mask_private` step: replacing personal data and secrets by placeholders."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence

import numpy as np
import pyarrow

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.batches import BatchTransform
from data_prep.steps.transforms.private_patterns import PATTERNS
from recipes.schema.steps.source_steps import MaskPrivate

ALL_PATTERNS = range(len(PATTERNS))


def hinted_patterns(texts: Sequence[str]) -> dict[int, set[int]]:
    """For each text that has any, by its index, the indices of the patterns whose hints it has."""
    from pyarrow.compute import match_substring_regex

    def indices_with(hint: str, array: pyarrow.Array) -> np.ndarray:
        return np.flatnonzero(match_substring_regex(array, hint).to_numpy(zero_copy_only=False))

    all_texts = pyarrow.array(texts, pyarrow.large_string())
    suspects = indices_with("|".join(pattern.hint for pattern in PATTERNS), all_texts)
    suspect_texts = all_texts.take(suspects)
    hinted: dict[int, set[int]] = {}
    for number, pattern in enumerate(PATTERNS if len(suspects) else ()):
        for index in suspects[indices_with(pattern.hint, suspect_texts)].tolist():
            hinted.setdefault(index, set()).add(number)
    return hinted


def mask(
    text: str, kept_kinds: Collection[str] = (), hinted: Container[int] = ALL_PATTERNS
) -> tuple[str, Counter[str]]:
    """The masked text, and how many values of each kind were masked. `hinted` is from `hinted_patterns`."""
    counts = Counter[str]()

    def replacement(match: re.Match[str]) -> str:
        if not pattern.confirm(match):
            return match[0]
        counts[pattern.kind] += 1
        start, end = match.span("value")
        return f"{text[match.start() : start]}MASKED_{pattern.kind.upper()}{text[end : match.end()]}"

    for number, pattern in enumerate(PATTERNS):
        # The placeholder MASKED_SECRET may itself be a later pattern's hint.
        if pattern.kind not in kept_kinds and (number in hinted or "secret" in counts):
            text = pattern.expression.sub(replacement, text)
    return text, counts


class PrivateDataMasker(BatchTransform[MaskPrivate]):
    """Masks a document's text, and notes the number of masked values as `masked`."""

    config_type = MaskPrivate

    def process_batch(self, documents: list[Document]) -> Iterator[DocumentOrDrop]:
        hinted = hinted_patterns([document.text for document in documents])
        for index, document in enumerate(documents):
            yield self._masked(document, hinted[index]) if index in hinted else document

    def _masked(self, document: Document, hinted: set[int]) -> Document:
        text, counts = mask(document.text, self.config.keep, hinted)
        return document.with_text(text).with_notes(masked=counts.total()) if counts else document
