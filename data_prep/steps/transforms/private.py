"""Masking personal data and secrets."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.transforms.private_patterns import PATTERNS
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import MaskPrivate


def mask(text: str, kept_kinds: Collection[str] = ()) -> tuple[str, Counter[str]]:
    """The masked text, and how many values of each kind were masked."""
    counts = Counter[str]()

    def replace(found: re.Match[str]) -> str:
        if not pattern.confirm(found):
            return found[0]
        counts[pattern.kind] += 1
        start, end = found.span("value")
        return f"{text[found.start() : start]}MASKED_{pattern.kind.upper()}{text[end : found.end()]}"

    for pattern in PATTERNS:
        if pattern.kind not in kept_kinds:
            text = pattern.expression.sub(replace, text)
    return text, counts


def mask_private(items: Iterable[DocumentOrDrop], rule: MaskPrivate, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    def clean(document: Document) -> DocumentOrDrop:
        text, counts = mask(document.text, rule.keep)
        return document.with_text(text).noting(masked=counts.total()) if counts else document

    return each_document(clean, items)
