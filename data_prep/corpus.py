"""A prepared source, as training reads it: documents in one order across shards, grouped into blocks."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from data_prep.indexed import Ints, OpenFiles, Shard, beside, narrowed
from data_prep.parts import NAMES, PROMPTS
from data_prep.prepare import MANIFEST
from recipes.storage import read_json


@dataclass(frozen=True)
class Documents:
    """Columns of equal length."""

    number: Ints
    start: Ints
    """Within its shard, in tokens."""
    length: Ints
    block: Ints

    def take(self, rows: Ints) -> "Documents":
        return Documents(self.number[rows], self.start[rows], self.length[rows], self.block[rows])


class Corpus:
    def __init__(self, folder: Path, files: OpenFiles | None = None) -> None:
        self.folder = folder
        self.files = files or OpenFiles()
        self.manifest = read_json(folder / MANIFEST)
        self.tokens: int = self.manifest["train_tokens"]
        self.shard_starts = [0, *accumulate(self.manifest["train_documents"])]
        self.shards: dict[int, Shard] = {}

    @cached_property
    def _blocks(self) -> dict[str, Ints]:
        with np.load(self.folder / "blocks.npz") as saved:
            return {name: values if name == "tokens" else narrowed(values) for name, values in saved.items()}

    @property
    def block_tokens(self) -> Ints:
        return self._blocks["tokens"]

    @property
    def block_originals(self) -> Ints:
        return self._blocks["first_original"]

    def _shard(self, index: int) -> Shard:
        if index not in self.shards:
            self.shards[index] = Shard.open(self.folder / self.manifest["train"][index])
        return self.shards[index]

    def _shard_of(self, document: int) -> int:
        return bisect_right(self.shard_starts, document) - 1

    def documents_in(self, blocks: Ints) -> Documents:
        columns = []
        for block in blocks.tolist():
            first, last = self._blocks["first_document"][block : block + 2].tolist()
            while first < last:
                index = self._shard_of(first)
                base, end = self.shard_starts[index], min(last, self.shard_starts[index + 1])
                edges = self._shard(index).edges(self.files, first - base, end - base)
                columns.append(
                    (np.arange(first, end), edges[:-1], np.diff(edges), np.full(end - first, block, np.uint16))
                )
                first = end
        found = Documents(*(narrowed(np.concatenate(column)) for column in zip(*columns, strict=True)))
        skipped = self._blocks["skipped"]
        return found.take(np.flatnonzero(~np.isin(found.number, skipped))) if len(skipped) else found

    def read(self, document: int, start: int, length: int) -> np.ndarray:
        return self._shard(self._shard_of(document)).read(self.files, start, length)

    def prompt_length(self, document: int) -> int:
        if not self.manifest["has_prompts"]:
            return 0
        index = self._shard_of(document)
        path, row = beside(self._shard(index).prefix, PROMPTS), document - self.shard_starts[index]
        return int(self.files.read(path, "<i4", 4 * row, 1)[0])

    def describe(self, document: int) -> dict[str, str]:
        """A document's id, and its place in the input."""
        index = self._shard_of(document)
        prefix, row = self._shard(index).prefix, document - self.shard_starts[index]
        if not beside(prefix, NAMES).is_file():
            return {"id": f"{prefix}:{row}", "place": f"{prefix}, document {row}"}
        with beside(prefix, NAMES).open() as names:
            return json.loads(next(islice(names, row, None)))

    def held_out(self) -> Iterator[np.ndarray]:
        for prefix in self.manifest["heldout"]:
            yield from Shard.open(self.folder / prefix).each_document()

    def held_out_prompts(self) -> list[int]:
        shards = [Shard.open(self.folder / prefix) for prefix in self.manifest["heldout"]]
        if not self.manifest["has_prompts"]:
            return [0] * sum(shard.documents for shard in shards)
        return [length for shard in shards for length in np.fromfile(beside(shard.prefix, PROMPTS), "<i4").tolist()]
