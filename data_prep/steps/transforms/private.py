"""The `mask_private` step: replacing personal data and secrets by placeholders."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pyarrow

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import Transform
from data_prep.steps.batches import each_batch
from data_prep.steps.transforms.private_patterns import PATTERNS
from data_prep.tokenization.fim_order import USUAL_SENTINELS, in_text_order, marker_pattern, markers_of, readings_of
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.transforms import MaskPrivate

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


def mask_pieces(
    pieces: Sequence[str], kept_kinds: Collection[str], hinted: Container[int]
) -> tuple[list[str], Counter[str]]:
    """Masks the text that the pieces make up. A value's placeholder goes to the piece in which the value starts."""
    text = "".join(pieces)
    cuts = np.array([0, *accumulate(map(len, pieces))])
    counts = Counter[str]()
    edits: list[tuple[int, int, int]] = []

    def replacement(match: re.Match[str]) -> str:
        if not pattern.confirm(match):
            return match[0]
        counts[pattern.kind] += 1
        start, end = match.span("value")
        placeholder = f"MASKED_{pattern.kind.upper()}"
        edits.append((start, end, len(placeholder)))
        return text[match.start() : start] + placeholder + text[end : match.end()]

    for number, pattern in enumerate(PATTERNS):
        # The placeholder MASKED_SECRET may itself be a later pattern's hint.
        if pattern.kind not in kept_kinds and (number in hinted or "secret" in counts):
            text = pattern.expression.sub(replacement, text)
            while edits:
                start, end, length = edits.pop()
                later = cuts[cuts.searchsorted(start, "right") :]
                later[:] = np.maximum(later - end, 0) + start + length
    return [text[start:end] for start, end in pairwise(cuts.tolist())], counts


def mask(
    text: str,
    kept_kinds: Collection[str] = (),
    hinted: Container[int] = ALL_PATTERNS,
    markers: tuple[str, ...] = USUAL_SENTINELS,
) -> tuple[str, Counter[str]]:
    """The masked text, and how many values of each kind were masked. `hinted` is from `hinted_patterns`.

    An infill is read in the order of its text too, since its cuts may lie within a value. Its `markers` all stay.
    """
    segments = marker_pattern(markers).split(text)
    counts = Counter[str]()
    stored = list(range(len(segments)))
    readings = readings_of(markers_of(segments), list(map(len, segments)), {})
    # The stored order comes last, since it would mask a part of a value that is cut.
    for order in [*(order for order, _ in readings if order != stored), stored]:
        # A marker that is no sentinel ends a value, as the end of a line does.
        masked, found = mask_pieces(["\n" if index % 2 else segments[index] for index in order], kept_kinds, hinted)
        counts += found
        for index, piece in zip(order, masked, strict=True):
            if not index % 2:
                segments[index] = piece
    return "".join(segments), counts


class PrivateDataMasker(Transform[MaskPrivate]):
    """Masks a document's text, and notes the number of masked values as `masked`."""

    config_type = MaskPrivate

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_batch(partial(self._masked, (*USUAL_SENTINELS, *tokenizer.file.special_tokens)), items)

    def _masked(self, markers: tuple[str, ...], documents: list[Document]) -> Iterator[Document]:
        orders = (dict.fromkeys([document.text, in_text_order(document.text, markers)]) for document in documents)
        hinted = hinted_patterns(list(map("\n".join, orders)))
        for index, document in enumerate(documents):
            if index in hinted:
                text, counts = mask(document.text, self.config.keep, hinted[index], markers)
                if counts:
                    document = document.with_text(text).with_notes(masked=counts.total())
            yield document
