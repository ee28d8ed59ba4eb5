"""The held-out documents of all sources, in a form that training text can be searched against."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from data_prep.decontamination.stems import is_stem
from data_prep.heldout.documents import HeldOutDocument, question_of, spellings
from data_prep.heldout.files import load_mapped
from data_prep.heldout.lookup import Lookup, window_keys
from data_prep.heldout.prompts import PromptMatcher
from data_prep.heldout.sketch import sketch_symbols
from data_prep.heldout.words import BATCH_BYTES, GRAM, PHRASE, SearchedText, symbol_hash
from data_prep.shards.indexed_dataset import Ints, narrowed
from data_prep.text.utf8 import Utf8Texts


def searched_batches(texts: Sequence[str], is_decoded: bool = False) -> Iterator[tuple[int, SearchedText]]:
    """Yields the texts in batches, each with the index of its first text."""
    batches = np.cumsum([len(text) + 100 for text in texts]) // BATCH_BYTES
    firsts = np.unique(batches, return_index=True)[1].tolist()
    for first, end in zip(firsts, [*firsts[1:], len(texts)], strict=True):
        yield first, SearchedText(Utf8Texts.encoded(texts[first:end]), is_decoded)


def gram_columns(first: int, searched: SearchedText) -> tuple[np.ndarray, ...]:
    """Returns, for each gram of a batch [grams]: its hash, its text, whether it opens with a digit, whether a phrase
    starts with it, that phrase's key, and the key of that phrase's sketch."""
    normalized = searched.normalized
    words, grams = normalized.grams(GRAM)
    texts = normalized.owner[words]
    first_characters = normalized.codes[normalized.places[normalized.starts[words]]]
    return (
        grams,
        first + texts,
        (first_characters >= ord("0")) & (first_characters <= ord("9")),
        words + PHRASE <= searched.offsets[texts + 1],
        window_keys(searched.words, PHRASE)[words],
        window_keys(sketch_symbols(searched.words), PHRASE)[words],
    )


class HeldOutIndex:
    """Lookup tables of the held-out documents' whole texts, phrases, grams and prompts.

    Each of a document's `spellings` counts as a document with its name. They are numbered in the order given.
    """

    def __init__(self, originals: Sequence[HeldOutDocument]) -> None:
        documents = [spelling for document in originals for spelling in spellings(document)]
        self.names = [(document.source, document.id) for document in documents]
        self.has_prompt = np.array([bool(document.prompt) for document in documents])
        symbol_hashes: list[int] = []
        wordings = []
        columns = []
        for first, searched in searched_batches([document.text for document in documents]):
            symbol_hashes += map(symbol_hash, searched.utf8.texts())
            wordings.append(searched.wordings)
            columns.append(gram_columns(first, searched))
        grams, owners, opens_with_digit, starts_phrase, phrase_keys, signatures = map(
            np.concatenate, zip(*columns, strict=True)
        )

        distinct_symbols, self.first_with_symbols = np.unique(np.array(symbol_hashes, np.uint64), return_index=True)
        self.symbol_table = Lookup(distinct_symbols)
        # A wording is a text without its case, width, spacing and punctuation. `wording_ids` has shape [documents].
        distinct_wordings, self.first_with_wording, self.wording_ids = np.unique(
            np.concatenate(wordings), return_index=True, return_inverse=True
        )
        self.wording_table = Lookup(distinct_wordings)
        distinct_grams, gram_ids = np.unique(grams, return_inverse=True)
        self.gram_table = Lookup(distinct_grams)
        # These three have an entry for every gram of every document, in the order of the text.
        self.gram_owners = narrowed(owners)
        self.gram_ids = narrowed(gram_ids)
        self.opens_with_digit = opens_with_digit
        # These two have one for every phrase: its first gram among those, and the key that it has in a sketch.
        self.phrase_starts = narrowed(np.flatnonzero(starts_phrase))
        self.phrase_signatures = signatures[starts_phrase]
        distinct_phrases, first_phrases = np.unique(phrase_keys[starts_phrase], return_index=True)
        self.phrase_table = Lookup(distinct_phrases)
        self.first_phrases = narrowed(first_phrases)
        """For each row of `phrase_table`, the first phrase with that key."""
        self.prompts = PromptMatcher(documents)
        self.question_grams = self._question_grams(documents)
        """The distinct grams of each document's question, as sorted keys: gram id * documents + document."""

    @property
    def distinct_grams(self) -> np.ndarray:
        """The hash of each gram, by its id."""
        return self.gram_table.keys

    def _question_grams(self, documents: Sequence[HeldOutDocument]) -> Ints:
        questions = ["" if not question or is_stem(question) else question for question in map(question_of, documents)]
        keys = []
        for first, searched in searched_batches(questions, is_decoded=True):
            gram_starts, grams = searched.normalized.grams(GRAM)
            hit_grams, gram_ids = self.gram_table.find(grams)
            keys.append(gram_ids * len(documents) + first + searched.normalized.text_of_unit(gram_starts[hit_grams]))
        return np.unique(np.concatenate(keys))


@functools.lru_cache(maxsize=2)
def load_index(path: Path) -> HeldOutIndex:
    """Returns a saved index. A worker keeps it, and the one before it, for all of its tasks."""
    return load_mapped(path)
