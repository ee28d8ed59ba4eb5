"""A prepared source, as training reads it: documents in one order across shards, grouped into blocks."""

import json
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.shards.checksums import Damaged
from data_prep.shards.indexed_dataset import NAMES, Ints, OpenFiles, Shard, beside, narrowed
from data_prep.shards.manifest import BLOCKS, KEPT, Manifest
from data_prep.shards.spans import Spans
from midtrain_common.files import digest


@dataclass(frozen=True)
class Documents:
    """Documents, or parts of them, as columns of equal length."""

    number: Ints
    start: Ints
    """Within its shard, in tokens."""
    length: Ints
    position: Ints
    """Among all of the build's training tokens."""
    offset: Ints | None = None
    """Within its document, if these are parts."""

    def take(self, rows: Ints) -> "Documents":
        offset = None if self.offset is None else self.offset[rows]
        return Documents(self.number[rows], self.start[rows], self.length[rows], self.position[rows], offset)

    def within(self, spans: Spans) -> "Documents":
        """The parts of whole documents that lie in those spans."""
        position = self.position.astype(np.int64)
        rows, starts, ends = spans.cut(position, position + self.length)
        offset = starts - position[rows]
        return Documents(*map(narrowed, (self.number[rows], self.start[rows] + offset, ends - starts, starts, offset)))


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """An archive checks its own checksums as it is read."""
    try:
        with np.load(path) as saved:
            return dict(saved)
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise Damaged(f"{path} is damaged. Delete it and run again, and it is rebuilt.") from None


def sums_prefix(folder: Path, listed: str) -> Path:
    """Where the checksums of a shard that a manifest lists are. Those of an indexed source's stay in the build."""
    return folder / (f"indexed-{digest(listed)}" if Path(listed).is_absolute() else listed)


class TokenizedDataset:
    def __init__(self, folder: Path, files: OpenFiles | None = None) -> None:
        self.folder = folder
        self.files = files or OpenFiles()
        self.manifest: Any = Manifest.read(folder)  # TRANSITION: the annotation goes with the dict-style reads.
        self.tokens: int = self.manifest.train_tokens
        self.shard_starts = [0, *accumulate(self.manifest.train_documents)]
        self.shards: dict[int, Shard] = {}

    @cached_property
    def _blocks(self) -> dict[str, Ints]:
        saved = load_arrays(self.folder / BLOCKS)
        return {"tokens": saved["tokens"], **{name: narrowed(saved[name]) for name in ("first_document", "skipped")}}

    @property
    def block_tokens(self) -> Ints:
        return self._blocks["tokens"]

    @property
    def block_edges(self) -> Ints:
        """The position at which each block starts, and where the last ends."""
        return np.append(0, np.cumsum(self.block_tokens))

    @cached_property
    def block_originals(self) -> Ints:
        """Only the first release's order needs them."""
        return narrowed(load_arrays(self.folder / BLOCKS)["first_original"])

    @property
    def skipped(self) -> Ints:
        """The documents of an indexed source's shards that are not trained on."""
        return self._blocks["skipped"]

    @property
    def has_source_positions(self) -> bool:
        return (self.folder / KEPT).is_file()

    @cached_property
    def kept(self) -> Spans:
        """Where its training tokens lay in the source, before anything was taken out.

        A build of the first release may not say. It is then compared with no other build.
        """
        return Spans(**load_arrays(self.folder / KEPT)) if self.has_source_positions else Spans.of([0], [self.tokens])

    def open_shard(self, listed: str) -> Shard:
        sums = sums_prefix(self.folder, listed) if self.manifest.has_checksums else None
        return Shard.open(self.folder / listed, sums)

    def _shard(self, index: int) -> Shard:
        if index not in self.shards:
            self.shards[index] = self.open_shard(self.manifest.train[index])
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
                columns.append((np.arange(first, end), edges[:-1], np.diff(edges)))
                first = end
        number, start, length = (narrowed(np.concatenate(column)) for column in zip(*columns, strict=True))
        if len(self.skipped):
            is_read = ~np.isin(number, self.skipped)
            number, start, length = number[is_read], start[is_read], length[is_read]
        # A document's place among these blocks' tokens, moved to where its own block lies among all.
        position, block_ends = np.cumsum(length, dtype=np.int64) - length, np.cumsum(self.block_tokens[blocks])
        position += (self.block_edges[blocks + 1] - block_ends)[np.searchsorted(block_ends, position, side="right")]
        return Documents(number, start, length, narrowed(position))

    def read(self, document: int, start: int, length: int) -> np.ndarray:
        return self._shard(self._shard_of(document)).read(self.files, start, length)

    def prompt_length(self, document: int) -> int:
        if not self.manifest.has_prompts:
            return 0
        index = self._shard_of(document)
        return int(self._shard(index).prompt_lengths(self.files, document - self.shard_starts[index], 1)[0])

    def describe(self, document: int) -> dict[str, str]:
        """A document's id, and its place in the input."""
        index = self._shard_of(document)
        prefix, row = self._shard(index).prefix, document - self.shard_starts[index]
        if not beside(prefix, NAMES).is_file():
            return {"id": f"{prefix}:{row}", "place": f"{prefix}, document {row}"}
        with beside(prefix, NAMES).open() as names:
            line = next(islice(names, row, None), "")
        try:
            return json.loads(line)
        except ValueError:
            raise Damaged(f"{names.name} is damaged. Delete it and run again, and it is rebuilt.") from None

    def held_out(self) -> Iterator[np.ndarray]:
        for shard in map(self.open_shard, self.manifest.heldout):
            yield from shard.each_document()

    def held_out_prompts(self) -> list[int]:
        shards = list(map(self.open_shard, self.manifest.heldout))
        if not self.manifest.has_prompts:
            return [0] * sum(shard.documents for shard in shards)
        return [length for one in shards for length in one.prompt_lengths(self.files, 0, one.documents).tolist()]
