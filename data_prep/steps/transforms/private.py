"""The `mask_private` step: replacing personal data and secrets by placeholders."""

import re
from collections import Counter
from collections.abc import Collection

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from data_prep.steps.transforms.private_patterns import PATTERNS
from recipes.schema.steps.source_steps import MaskPrivate


def mask(text: str, kept_kinds: Collection[str] = ()) -> tuple[str, Counter[str]]:
    """The masked text, and how many values of each kind were masked."""
    counts = Counter[str]()

    def replacement(match: re.Match[str]) -> str:
        if not pattern.confirm(match):
            return match[0]
        counts[pattern.kind] += 1
        start, end = match.span("value")
        return f"{text[match.start() : start]}MASKED_{pattern.kind.upper()}{text[end : match.end()]}"

    for pattern in PATTERNS:
        if pattern.kind not in kept_kinds:
            text = pattern.expression.sub(replacement, text)
    return text, counts


class PrivateDataMasker(DocumentTransform[MaskPrivate]):
    """Masks a document's text, and notes the number of masked values as `masked`."""

    config_type = MaskPrivate

    def process(self, document: Document) -> DocumentOrDrop:
        text, counts = mask(document.text, self.config.keep)
        return document.with_text(text).with_notes(masked=counts.total()) if counts else document
