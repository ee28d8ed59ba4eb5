"""The texts of dedup's candidates, copied so that any two can be read together. A part can only be read in order."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from data_prep.dedup.candidates import load_array
from data_prep.dedup.words import Words, split_into_words
from data_prep.parts.part import Part
from data_prep.steps.tokens import BATCH_CHARACTERS
from midtrain_common.files import new_folder

TEXTS_FILE = "pass-texts"
MAX_OPEN_PARTS = 64


@dataclass(frozen=True)
class CopyTextsTask:
    """The task that copies the candidates of one part, uncompressed and end to end.

    It also saves `offsets` [rows + 1], the byte at which each row's text starts. Other rows have no bytes.
    """

    output: Path
    part: Part
    start: int
    """The part's first document in the pool."""
    end: int
    """The next part's first document."""
    comparisons: tuple[Path, ...]
    """The outputs of `CompareKeysTask`, which name the candidates."""

    def do(self) -> None:
        is_candidate = np.zeros(self.end - self.start, bool)
        for folder in self.comparisons:
            documents = load_array(folder, "documents")
            in_part = slice(*documents.searchsorted([self.start, self.end]))
            is_candidate[documents[in_part] - self.start] = True
        rows_to_read = int(np.flatnonzero(is_candidate).max(initial=-1)) + 1
        sizes = np.zeros(len(is_candidate), np.int64)
        with new_folder(self.output) as tmp_dir:
            with (tmp_dir / TEXTS_FILE).open("wb") as file:
                for row, text in enumerate(islice(self.part.texts(), rows_to_read)):
                    if is_candidate[row]:
                        sizes[row] = file.write(text.encode())
                # An empty file cannot be mapped.
                file.write(b"\n")
            np.save(tmp_dir / "pass-offsets.npy", np.append(0, np.cumsum(sizes)))


@dataclass(frozen=True)
class CandidateTexts:
    """Random access to the texts of all candidates of a pool."""

    folders: tuple[Path, ...]
    """For each part, the output of `CopyTextsTask`."""
    starts: tuple[int, ...]
    """As in `SignaturePool`."""

    def _reader(self) -> Callable[[int], str]:
        """A function from a document to its text, which keeps the last parts that it used open."""

        @lru_cache(MAX_OPEN_PARTS)
        def open_part(part: int) -> tuple[np.ndarray, memoryview]:
            folder = self.folders[part]
            return np.asarray(load_array(folder, "offsets")), np.memmap(folder / TEXTS_FILE, mode="r").data

        def read(document: int) -> str:
            part = bisect_right(self.starts, document) - 1
            row = document - self.starts[part]
            offsets, content = open_part(part)
            return str(content[offsets[row] : offsets[row + 1]], "utf-8")

        return read

    def _batches(self, pairs: Iterable[list[int]]) -> Iterator[tuple[list[list[int]], dict[int, str]]]:
        """The pairs in batches of about BATCH_CHARACTERS, each with the texts of its documents."""
        read = self._reader()
        batch: list[list[int]] = []
        texts: dict[int, str] = {}
        size = 0
        for pair in pairs:
            batch.append(pair)
            for document in set(pair).difference(texts):
                texts[document] = read(document)
                size += len(texts[document]) + 100
            if size >= BATCH_CHARACTERS:
                yield batch, texts
                batch = []
                texts = {}
                size = 0
        if batch:
            yield batch, texts

    def words_of_pairs(self, pairs: Iterable[list[int]]) -> Iterator[tuple[int, int, Words, Words]]:
        """For each pair: the later document, the earlier one, and the words of each.

        A text is split into words once for a whole batch, so two equal texts give the same object.
        """
        for batch, texts in self._batches(pairs):
            distinct = list(dict.fromkeys(texts.values()))
            words_by_text = dict(zip(distinct, split_into_words(distinct), strict=True))
            for later, earlier in batch:
                yield later, earlier, words_by_text[texts[later]], words_by_text[texts[earlier]]
