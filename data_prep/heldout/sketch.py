"""A part's sketch: five bits of each word's hash, and 32 of a few hashes of each document. It lies beside the part.

Eight words in a row have 40 bits, which few others share. So the sketch shows which documents may have a phrase or a
prompt, at a small share of the cost of reading them. It never hides one that has.
"""

import zipfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.heldout.files import sketch_path
from data_prep.heldout.words import MAX_LABEL_WORDS, PHRASE, SearchedText, selected_batches
from data_prep.parts.part import Part, prompt_spans_of
from data_prep.parts.prompts import without_labels
from data_prep.shards.column_files import opened
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.utf8 import Utf8Texts
from midtrain_common.files import new_file

BLOCK_WORDS = 1 << 19
"""A sketch is stored and searched in blocks of about this many words."""
COLUMNS = ("low_bits", "high_bits", "word_counts", "keys", "key_counts")
"""The arrays of a block: the symbols' low four bits in pairs, their packed fifth bits, each document's number of words,
the documents' `short_keys`, and each one's number of those."""
MAX_SHORT_PROMPT_CHARACTERS = 120
"""A document's prompt that is longer, with its labels, is not compared with the short held-out prompts."""


def sketch_symbols(words: np.ndarray) -> np.ndarray:
    """[words] uint8: what a sketch keeps of words' hashes."""
    return words.astype(np.uint8) & 31


def short_keys(hashes: np.ndarray) -> np.ndarray:
    """What a sketch keeps of the hashes of whole texts, openings and short prompts, as uint32."""
    return (hashes >> np.uint64(32)).astype(np.uint32)


class PartBatch:
    """Some documents of a part, as words."""

    def __init__(self, numbers: Ints, texts: Utf8Texts, prompt_spans: Ints | None) -> None:
        self.numbers = numbers
        self.searched = SearchedText(texts)
        self._texts = texts
        self._spans = np.zeros((0, 2), np.int64) if prompt_spans is None else prompt_spans[numbers]

    @cached_property
    def short_prompts(self) -> tuple[Ints, np.ndarray]:
        """The texts whose prompt, which may follow a system prompt, has few words; and the hash of each prompt."""
        sizes = self._spans[:, 1] - self._spans[:, 0]
        indices = np.flatnonzero((sizes > 0) & (sizes <= MAX_SHORT_PROMPT_CHARACTERS))
        if not len(indices):
            return indices, np.empty(0, np.uint64)
        spans = zip(indices.tolist(), self._spans[indices].tolist(), strict=True)
        labelled = SearchedText(Utf8Texts.encoded(self._texts.text(index)[start:end] for index, (start, end) in spans))
        few_words = np.flatnonzero(np.diff(labelled.offsets) < PHRASE + 4 * MAX_LABEL_WORDS)
        prompts = Utf8Texts.encoded(without_labels(labelled.utf8.text(index)) for index in few_words.tolist())
        return indices[few_words], SearchedText(prompts, is_decoded=True).wordings

    def sketched(self) -> list[np.ndarray]:
        """Its symbols, and then the last three `COLUMNS`."""
        searched = self.searched
        texts = np.concatenate([np.arange(len(self.numbers)), searched.openings.texts, self.short_prompts[0]])
        hashes = np.concatenate([searched.wordings, searched.openings.hashes, self.short_prompts[1]])
        keys = short_keys(hashes[np.argsort(texts, kind="stable")])
        return [sketch_symbols(searched.words), np.diff(searched.offsets), keys, np.bincount(texts)]


def part_batches(part: Part, numbers: Ints | None = None) -> Iterator[PartBatch]:
    """Yields the documents with these sorted numbers, or else all."""
    spans = prompt_spans_of(part) if numbers is None or len(numbers) else None
    return (PartBatch(batch_numbers, texts, spans) for batch_numbers, texts in selected_batches(part, numbers))


def _write_block(archive: zipfile.ZipFile, batches: list[list[np.ndarray]]) -> None:
    symbols, word_counts, keys, key_counts = map(np.concatenate, zip(*batches, strict=True))
    pairs = np.append(symbols & 15, np.zeros(len(symbols) % 2, np.uint8)).view("<u2")
    word_counts = word_counts.astype(np.min_scalar_type(word_counts.max()))
    planes = (pairs | pairs >> 4).astype(np.uint8), np.packbits(symbols & 16)
    arrays = (*planes, word_counts, keys, key_counts.astype(np.uint8))
    block = len(archive.filelist) // len(COLUMNS)
    for name, array in zip(COLUMNS, arrays, strict=True):
        with archive.open(f"{name}{block}.npy", "w") as file:
            np.save(file, array)


def sketching(batches: Iterable[PartBatch], path: Path) -> Iterator[PartBatch]:
    """Yields all batches of a part, and meanwhile writes their sketch."""
    with new_file(path) as tmp_path, zipfile.ZipFile(tmp_path, "w") as archive:
        block: list[list[np.ndarray]] = []
        for batch in batches:
            block.append(batch.sketched())
            if sum(len(symbols) + len(keys) for symbols, _, keys, _ in block) >= BLOCK_WORDS:
                _write_block(archive, block)
                block = []
            yield batch
        if block:
            _write_block(archive, block)


class SketchBlock(NamedTuple):
    """The sketch of consecutive documents."""

    first: int
    """The number of its first document."""
    symbols: np.ndarray
    """[words] uint8"""
    offsets: Ints
    """[documents + 1]: each document's first word, and then the end."""
    keys: np.ndarray
    key_counts: np.ndarray


def sketch_blocks(part: Part) -> Iterator[SketchBlock]:
    """Yields a part's sketch, which is made first if it is missing."""
    path = sketch_path(part)
    if not path.is_file():
        for _ in sketching(part_batches(part), path):
            pass
    first = 0
    with opened(path) as saved:
        for block in range(len(saved.files) // len(COLUMNS)):
            low_bits, high_bits, word_counts, keys, key_counts = (saved[f"{name}{block}"] for name in COLUMNS)
            pairs = low_bits.astype("<u2")
            symbols = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
            symbols |= np.unpackbits(high_bits, count=len(symbols)) * 16
            yield SketchBlock(first, symbols, np.append(0, np.cumsum(word_counts, dtype=np.int64)), keys, key_counts)
            first += len(word_counts)
