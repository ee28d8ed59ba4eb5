"""The `quality` and `unsafe` steps, which go by a score from a classifier or from a field of the record."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.read.formats.rows import BadRecord
from data_prep.steps.base import Transform
from data_prep.steps.batches import each_batch, readable
from data_prep.steps.filters.list_files import read_list
from data_prep.text.classifier import CLASSIFIER, MAX_TOKENS, classify, load_model
from data_prep.text.normalize import NormalizedText
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.filters import Classifier, Quality, Unsafe

FILTER_SIZE = 1 << 20
MAX_CHARACTERS_PER_TOKEN = 8
"""A text with more characters than this for each token of a window is halved without being tokenized."""
MAX_OVERLAP = 100
"""The characters by which a window reaches past a cut, so that a sentence at the cut is whole in one of the two."""


def number_in(document: Document, template: str) -> float:
    """The finite number that the template gives for the document. True and False count as 1 and 0."""
    # Most scores are a field's plain float, which need not be written and read again.
    name = template.removeprefix("{").removesuffix("}")
    value = document.notes.get(name, document.fields.get(name))
    if type(value) is float and math.isfinite(value) and value:
        return value
    text = document.fill(template)
    try:
        number = float({"True": "1", "False": "0"}.get(text or "", text or ""))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadRecord(document.place, f"{template} should be a number with a decimal point or none, and is {text!r}.")
    return number


def scores_of(documents: list[Document], config: Classifier) -> list[float]:
    """Each document's score. That is -inf where the config names neither a model nor a field."""
    if config.model:
        return classify(config.model, config.label, [document.text for document in documents])
    return [number_in(document, config.score) if config.score else -math.inf for document in documents]


def windows_of(text: str, model_tokenizer: Any) -> list[str]:
    """Overlapping pieces that cover the text, each of which the classifier reads to its end."""
    max_tokens = min(model_tokenizer.model_max_length, MAX_TOKENS)
    may_fit = len(text) <= MAX_CHARACTERS_PER_TOKEN * max_tokens
    if len(text) < 2 or (may_fit and len(model_tokenizer(text, verbose=False)["input_ids"]) <= max_tokens):
        return [text]
    middle = len(text) // 2
    overlap = min(len(text) // 8, MAX_OVERLAP)
    halves = (text[: middle + overlap], text[middle - overlap :])
    return [window for half in halves for window in windows_of(half, model_tokenizer)]


def scored_windows(documents: list[Document], model: str, label: str | None) -> Iterator[tuple[list[str], list[float]]]:
    """Yields each document's windows, with the model's score for each."""
    model_tokenizer, _ = load_model(model, CLASSIFIER)
    windows = [windows_of(document.text, model_tokenizer) for document in documents]
    scores = iter(classify(model, label, [window for own in windows for window in own]))
    return ((own, list(islice(scores, len(own)))) for own in windows)


def quality_scores(documents: list[Document], config: Quality) -> list[float]:
    """As `scores_of`, but under `whole` a score is the mean of the windows' scores, weighted by their lengths."""
    if not (config.model and config.whole):
        return scores_of(documents, config)
    return [
        round(float(np.average(scores, weights=[max(len(window), 1) for window in windows])), 4)
        for windows, scores in scored_windows(documents, config.model, config.label)
    ]


def highest_scores(documents: list[Document], config: Classifier) -> list[float]:
    """As `scores_of`, but a model reads all of each document, and its highest score for any window counts."""
    if not config.model:
        return scores_of(documents, config)
    return [max(scores) for _, scores in scored_windows(documents, config.model, config.label)]


def with_readable_scores(items: Iterable[DocumentOrDrop], config: Classifier) -> Iterable[DocumentOrDrop]:
    template = config.score
    return readable(lambda document: number_in(document, template), items) if template else items


class QualityFilter(Transform[Quality]):
    """Drops documents that score below `min`, and notes the score of the others as `quality`."""

    config_type = Quality

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_batch(self._select, with_readable_scores(items, self.config))

    def _select(self, documents: list[Document]) -> Iterator[DocumentOrDrop]:
        for document, score in zip(documents, quality_scores(documents, self.config), strict=True):
            if self.config.min is not None and score < self.config.min:
                yield document.dropped("quality", f"score {score:g}")
            else:
                yield document.with_notes(quality=score)


class WordList:
    """Words and phrases that are matched as whole words, so that none is found inside an innocent word."""

    def __init__(self, entries: list[str]) -> None:
        self.entries = entries
        normalized = NormalizedText(entries)
        hashes = normalized.text_hashes()
        self.word_counts = set(np.diff(normalized.text_unit_offsets).tolist()) - {0}
        self.indices_by_hash: dict[int, list[int]] = {}
        for index, entry_hash in enumerate(hashes.tolist()):
            self.indices_by_hash.setdefault(entry_hash, []).append(index)
        self.may_be_listed = np.zeros(FILTER_SIZE, bool)
        """By a hash's low bits. It rules out nearly all n-grams in one array operation."""
        self.may_be_listed[hashes.view(np.int64) & (FILTER_SIZE - 1)] = True

    def entries_in(self, texts: Sequence[str]) -> dict[int, list[str]]:
        """For each of the texts that holds any entries, by its index, those entries in the list's order."""
        if not self.word_counts:
            return {}
        normalized = NormalizedText(texts)
        found: dict[int, set[int]] = {}
        for count in self.word_counts:
            first_units, ngrams = normalized.grams(count)
            suspects = np.flatnonzero(self.may_be_listed.take(ngrams.view(np.int64) & (FILTER_SIZE - 1)))
            owners = normalized.text_of_unit(first_units[suspects])
            for owner, ngram in zip(owners.tolist(), ngrams[suspects].tolist(), strict=True):
                if ngram in self.indices_by_hash:
                    found.setdefault(owner, set()).update(self.indices_by_hash[ngram])
        return {owner: [self.entries[index] for index in sorted(indices)] for owner, indices in found.items()}


class UnsafeFilter(Transform[Unsafe]):
    """Drops documents that hold more than `max_words` of the listed words, or that score above `max_score`."""

    config_type = Unsafe

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        word_list = WordList(read_list(self.config.words))
        return each_batch(
            lambda documents: self._select(documents, word_list), with_readable_scores(items, self.config)
        )

    def _select(self, documents: list[Document], word_list: WordList) -> Iterator[DocumentOrDrop]:
        entries = word_list.entries_in([document.text for document in documents])
        scores = highest_scores(documents, self.config)
        for index, (document, score) in enumerate(zip(documents, scores, strict=True)):
            if len(matches := entries.get(index, [])) > self.config.max_words:
                yield document.dropped("unsafe", f"holds {', '.join(matches[:10])}")
            elif score > self.config.max_score:
                yield document.dropped("unsafe", f"score {score:g}")
            else:
                yield document
