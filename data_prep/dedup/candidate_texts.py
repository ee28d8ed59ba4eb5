"""The texts of dedup's candidates, set aside so that any two can be read together. A part can only be read in order."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from data_prep.dedup.candidates import load_array
from data_prep.dedup.differences import Text, split_into_words
from data_prep.parts.part import Part
from data_prep.steps.tokens import BATCH_CHARACTERS
from midtrain_common.files import new_folder

OPEN_PARTS = 64


@dataclass(frozen=True)
class SetAside:
    """The texts of one part, whose documents are `start` to `end` of the pool, that the outputs of `Compare` name."""

    output: Path
    part: Part
    start: int
    end: int
    compared: tuple[Path, ...]

    def do(self) -> None:
        is_wanted = np.zeros(self.end - self.start, bool)
        for documents in (load_array(folder, "documents") for folder in self.compared):
            is_wanted[documents[slice(*documents.searchsorted([self.start, self.end]))] - self.start] = True
        sizes, rows_to_read = np.zeros(len(is_wanted), np.int64), int(np.flatnonzero(is_wanted).max(initial=-1)) + 1
        with new_folder(self.output) as draft:
            with (draft / "pass-texts").open("wb") as file:
                for row, text in enumerate(islice(self.part.texts(), rows_to_read)):
                    if is_wanted[row]:
                        sizes[row] = file.write(text.encode())
                # An empty file cannot be mapped.
                file.write(b"\n")
            np.save(draft / "pass-offsets.npy", np.append(0, np.cumsum(sizes)))


@dataclass(frozen=True)
class CandidateTexts:
    folders: tuple[Path, ...]
    """For each part, the output of `SetAside`."""
    starts: tuple[int, ...]

    def _reader(self) -> Callable[[int], str]:
        @lru_cache(OPEN_PARTS)
        def open_part(part: int) -> tuple[np.ndarray, memoryview]:
            folder = self.folders[part]
            return np.asarray(load_array(folder, "offsets")), np.memmap(folder / "pass-texts", mode="r").data

        def read(document: int) -> str:
            part = bisect_right(self.starts, document) - 1
            (offsets, content), row = open_part(part), document - self.starts[part]
            return str(content[offsets[row] : offsets[row + 1]], "utf-8")

        return read

    def of_pairs(self, pairs: Iterable[list[int]]) -> Iterator[tuple[int, int, Text, Text]]:
        """Each pair of documents, and then their texts. A text is split into words once for a whole batch of pairs."""
        read, remaining = self._reader(), iter(pairs)
        while True:
            batch, strings, size = [], dict[int, str](), 0
            for pair in remaining:
                batch.append(pair)
                for document in set(pair).difference(strings):
                    strings[document] = read(document)
                    size += len(strings[document]) + 100
                if size >= BATCH_CHARACTERS:
                    break
            if not batch:
                return
            distinct = list(dict.fromkeys(strings.values()))
            texts = dict(zip(distinct, split_into_words(distinct), strict=True))
            for later, earlier in batch:
                yield later, earlier, texts[strings[later]], texts[strings[earlier]]
