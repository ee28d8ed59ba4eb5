"""The first pass of the search: which held-out text occurs in a part, and in how many of its documents.

What is found in a document depends only on the phrases, prompts and wordings of the index that it has. So when the
index changes, the earlier survey is corrected for the documents whose sketch may have one that came or went.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.heldout import files
from data_prep.heldout.index import HeldOutIndex, load_index
from data_prep.heldout.lookup import Lookup
from data_prep.heldout.probes import Probes
from data_prep.heldout.prompts import WHOLE
from data_prep.heldout.sketch import PartBatch, part_batches, short_keys, sketch_blocks, sketch_symbols, sketching
from data_prep.heldout.words import GRAM, PHRASE, symbol_hash
from data_prep.parts.part import Part
from data_prep.shards.dataset import load_arrays
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.hashing import BASE
from midtrain_common.files import write_arrays

MAX_EARLIER_INDEXES = 8
"""How many earlier indexes a task looks for a survey by."""


class Findings(NamedTuple):
    """A `Survey` with its index's numbers in place of hashes."""

    grams: Ints
    copies: Ints
    """Pairs [n, 2] of a document and a held-out document that differ only in case and spacing."""
    same_words: Ints
    """Pairs [n, 2] of a document and a held-out document that have the same words, but other symbols."""
    prompts: Ints
    """Rows [n, 3] of a document, a held-out prompt that occurs in it, and the likeness."""


def sorted_rows(rows: np.ndarray) -> np.ndarray:
    return rows[np.lexsort(rows.T[::-1])]


@dataclass(frozen=True)
class Survey:
    """What a part shares with the held-out documents, by hash. Documents are given by their number in the part."""

    grams: np.ndarray
    """The sorted hashes of the grams that occur in a shared phrase."""
    documents_with_gram: Ints
    """For each of those, the number of documents that have it there."""
    wordings: np.ndarray
    """Sorted rows [n, 3] uint64 of a document with a held-out one's wording, that wording, and its `symbol_hash`."""
    prompts: np.ndarray
    """Sorted rows [n, 4] uint64 of what `PromptMatcher` has found, each beginning with the document."""

    @staticmethod
    def load(path: Path) -> "Survey":
        return Survey(**load_arrays(path))

    def corrected(self, numbers: Ints, before: "Survey", after: "Survey") -> "Survey":
        """Returns the survey with what was found `before` in these documents replaced by what is found `after`."""
        grams, ids = np.unique(np.concatenate([self.grams, before.grams, after.grams]), return_inverse=True)
        changes = np.concatenate([self.documents_with_gram, -before.documents_with_gram, after.documents_with_gram])
        counts = np.bincount(ids, changes).astype(np.int32)

        def replaced(rows: np.ndarray, new_rows: np.ndarray) -> np.ndarray:
            return sorted_rows(np.concatenate([rows[~np.isin(rows[:, 0].astype(np.int64), numbers)], new_rows]))

        wordings, prompts = replaced(self.wordings, after.wordings), replaced(self.prompts, after.prompts)
        return Survey(grams[counts > 0], counts[counts > 0], wordings, prompts)

    def in_terms_of(self, index: HeldOutIndex) -> Findings:
        numbers = self.wordings[:, 0].astype(np.int64)
        copies, rows = index.symbol_table.find(self.wordings[:, 2])
        same_words = np.column_stack(
            [numbers, index.first_with_wording[index.wording_table.find(self.wordings[:, 1])[1]]]
        )
        prompts = self.prompts[:, :3].astype(np.int64)
        prompts[:, 1] = index.prompts.prompts_by_key[index.prompts.by_key.find(self.prompts[:, 1])[1]]
        return Findings(
            grams=index.gram_table.find(self.grams)[1],
            copies=np.column_stack([numbers[copies], index.first_with_symbols[rows]]),
            same_words=np.delete(same_words, copies, axis=0),
            prompts=prompts,
        )


class Surveyor:
    """Makes a `Survey` of the batches that it is given, in the order of the part."""

    def __init__(self, index: HeldOutIndex) -> None:
        self._index = index
        self._counts = np.zeros(len(index.gram_table), np.int32)
        self._last_counted = np.zeros(len(index.gram_table), np.int64)
        self._wordings = [np.empty((0, 3), np.uint64)]
        self._prompts = [np.empty((0, 4), np.uint64)]

    def add(self, batch: PartBatch) -> None:
        from data_prep.heldout import kernels

        index, searched = self._index, batch.searched
        texts, _, rows = index.phrase_table.find_windows(searched.words, searched.offsets, PHRASE)
        starts = index.phrase_starts[index.first_phrases[rows]]
        size = PHRASE - GRAM + 1
        kernels.count_grams(batch.numbers[texts], starts, size, index.gram_ids, self._last_counted, self._counts)

        wordings = [
            (int(batch.numbers[text]), int(searched.wordings[text]), symbol_hash(searched.utf8.text(text)))
            for text in index.wording_table.find(searched.wordings)[0].tolist()
        ]
        self._wordings.append(np.array(wordings, np.uint64).reshape(-1, 3))

        found = set(index.prompts.find_long(searched))
        if len(index.prompts.short_table):
            found.update(index.prompts.find_openings(searched))
            texts, hashes = batch.short_prompts
            found.update(
                (int(texts[hit]), int(hashes[hit]), WHOLE, 0) for hit in index.prompts.short_table.find(hashes)[0]
            )
        prompts = [(int(batch.numbers[text]), *rest) for text, *rest in found]
        self._prompts.append(np.array(prompts, np.uint64).reshape(-1, 4))

    def survey(self) -> Survey:
        ids = np.flatnonzero(self._counts)
        wordings, prompts = (sorted_rows(np.concatenate(rows)) for rows in (self._wordings, self._prompts))
        return Survey(self._index.distinct_grams[ids], self._counts[ids], wordings, prompts)


def surveys_of(batches: Iterable[PartBatch], *indexes: HeldOutIndex) -> list[Survey]:
    surveyors = list(map(Surveyor, indexes))
    for batch in batches:
        for surveyor in surveyors:
            surveyor.add(batch)
    return [surveyor.survey() for surveyor in surveyors]


class Difference:
    """The phrases, prompts and wordings that only one of two indexes has, as a sketch would have them."""

    def __init__(self, earlier: HeldOutIndex, later: HeldOutIndex) -> None:
        signatures = []
        hashes = []
        self.probes = []
        for index, other in ((earlier, later), (later, earlier)):
            is_own_phrase = ~other.phrase_table.has(index.phrase_table.keys)
            signatures.append(index.phrase_signatures[index.first_phrases[is_own_phrase]])
            prompts = index.prompts
            hashes.append(np.setdiff1d(index.wording_table.keys, other.wording_table.keys))
            hashes.append(np.setdiff1d(prompts.short_table.keys, other.prompts.short_table.keys))
            is_own_seed = ~other.prompts.by_key.has(prompts.keys[prompts.seed_prompts])
            symbols = sketch_symbols(prompts.probes.symbols)
            self.probes.append(
                Probes(symbols, prompts.probes.bounds[is_own_seed], prompts.probes.max_edits[is_own_seed])
            )
        self.phrase_table = Lookup(np.unique(np.concatenate(signatures)))
        self.key_table = Lookup(short_keys(np.concatenate(hashes)) * np.uint64(BASE))

    def documents_in(self, part: Part) -> Ints:
        """Returns the sorted numbers of the documents that may have any of it."""
        numbers = [np.empty(0, np.int64)]
        for block in sketch_blocks(part):
            is_found = np.zeros(len(block.key_counts), bool)
            is_found[self.phrase_table.find_windows(block.symbols, block.offsets, PHRASE)[0]] = True
            for probes in self.probes:
                is_found[probes.find(block.symbols, block.offsets).texts] = True
            key_hits, _ = self.key_table.find(block.keys * np.uint64(BASE))
            is_found[np.searchsorted(np.cumsum(block.key_counts, dtype=np.int64), key_hits, side="right")] = True
            numbers.append(block.first + np.flatnonzero(is_found))
        return np.concatenate(numbers)


@functools.lru_cache(maxsize=1)
def difference_between(earlier: Path, later: Path) -> Difference:
    """A worker keeps it for all of its tasks."""
    return Difference(load_index(earlier), load_index(later))


@dataclass(frozen=True)
class SurveyTask:
    """Writes one part's `Survey`. The first time, it reads all of the text, and also writes the part's sketch."""

    part: Part
    index: Path

    @property
    def output(self) -> Path:
        return files.survey_path(self.part, self.index)

    def _survey(self) -> Survey:
        index = load_index(self.index)
        sketch = files.sketch_path(self.part)
        if not sketch.is_file():
            return surveys_of(sketching(part_batches(self.part), sketch), index)[0]
        for earlier in files.other_indexes(self.index)[:MAX_EARLIER_INDEXES]:
            if (earlier_survey := files.survey_path(self.part, earlier)).is_file():
                numbers = difference_between(earlier, self.index).documents_in(self.part)
                before, after = surveys_of(part_batches(self.part, numbers), load_index(earlier), index)
                return Survey.load(earlier_survey).corrected(numbers, before, after)
        return surveys_of(part_batches(self.part), index)[0]

    def do(self) -> None:
        write_arrays(self.output, **vars(self._survey()))
