"""A build as training reads it: documents numbered in one order across its shards, and grouped into blocks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from data_prep.shards.column_files import joined_chunks
from data_prep.shards.indexed_dataset import Ints, OpenFiles, Shard, narrowed
from data_prep.shards.manifest import BLOCKS, KEPT, Manifest
from data_prep.shards.skip_table import SkipTable
from data_prep.shards.spans import Spans
from data_prep.shards.turns import TRAINED_SPANS, trained_mask
from midtrain_common.files import Json, digest


@dataclass(frozen=True)
class Documents:
    """Training documents, or pieces of them, as columns of equal length. All units are tokens."""

    number: Ints
    """The document's number in the build."""
    start: Ints
    """The offset in its shard."""
    length: Ints
    position: Ints
    """The offset among all of the build's training tokens."""
    offset: Ints | None = None
    """The offset in its document. None if all are whole documents."""

    def take(self, rows: Ints) -> "Documents":
        offset = None if self.offset is None else self.offset[rows]
        return Documents(self.number[rows], self.start[rows], self.length[rows], self.position[rows], offset)

    def within(self, spans: Spans) -> "Documents":
        """Returns the pieces of these whole documents that lie in `spans`."""
        position = self.position.astype(np.int64)
        rows, starts, ends = spans.intersect(position, position + self.length)
        offset = starts - position[rows]
        return Documents(*map(narrowed, (self.number[rows], self.start[rows] + offset, ends - starts, starts, offset)))


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of an .npz file. Its zip checksums are verified as it is read."""
    return joined_chunks(path)


def sums_prefix(folder: Path, listed_prefix: str) -> Path:
    """Returns the prefix of the checksums of a shard that the manifest in `folder` lists.

    An `indexed` source's shards are the user's, so their checksums are kept in the build.
    """
    if Path(listed_prefix).is_absolute():
        return folder / f"indexed-{digest(listed_prefix)}"
    return shard_prefix(folder, listed_prefix)


def shard_prefix(folder: Path, listed_prefix: str) -> Path:
    """Returns the prefix of a shard that the manifest in `folder` lists. Most lie in the store beside that folder."""
    if listed_prefix.startswith("../"):
        return (folder.resolve() if folder.is_symlink() else folder).parent / listed_prefix.removeprefix("../")
    return folder / listed_prefix


class TokenizedDataset:
    """Random access to the documents of one build. Shards are opened on first use."""

    def __init__(self, folder: Path, files: OpenFiles | None = None) -> None:
        self.folder = folder
        self.files = files or OpenFiles()
        self.manifest = Manifest.read(folder)
        self.tokens = self.manifest.train_tokens
        self.shard_starts = [0, *accumulate(self.manifest.train_documents)]
        """The number of each training shard's first document, and then the number of documents."""
        self._shards: dict[int, Shard] = {}

    @cached_property
    def _blocks(self) -> dict[str, Ints]:
        saved = load_arrays(self.folder / BLOCKS)
        names = saved.keys() & {"first_document", "skipped_before", "skipped"}
        return {"tokens": saved["tokens"], **{name: narrowed(saved[name]) for name in names}}

    @cached_property
    def _skip_table(self) -> SkipTable:
        return SkipTable(self.folder)

    @property
    def block_tokens(self) -> Ints:
        """The number of tokens in each block, [blocks]."""
        return self._blocks["tokens"]

    @property
    def block_edges(self) -> Ints:
        """The position at which each block starts, and where the last ends, [blocks + 1]."""
        return np.append(0, np.cumsum(self.block_tokens))

    @cached_property
    def block_originals(self) -> Ints:
        """Each block's first document as numbered before any drop, [blocks + 1], for the first release's order."""
        return narrowed(load_arrays(self.folder / BLOCKS)["first_original"])

    @property
    def num_skipped(self) -> int:
        """How many documents lie in shards that are read in place, but are not trained on."""
        return len(self._blocks["skipped"]) if "skipped" in self._blocks else int(self._blocks["skipped_before"][-1])

    @cached_property
    def skipped(self) -> Ints:
        """The numbers of those documents, [num_skipped]. It reads them all, which training does not."""
        return self._blocks["skipped"] if "skipped" in self._blocks else self._skip_table.mapped()

    def skipped_among(self, first: int, stop: int) -> Ints:
        """Returns the numbers of the skipped documents from `first` to `stop - 1`. It reads only their blocks'."""
        if "skipped" in self._blocks:
            skipped = self._blocks["skipped"]
        else:
            block_starts, skipped_before = self._blocks["first_document"], self._blocks["skipped_before"]
            block = bisect_right(block_starts, first) - 1
            rows = (skipped_before[block] if block >= 0 else 0, skipped_before[bisect_left(block_starts, stop)])
            skipped = self._skip_table.read(self.files, *map(int, rows))
        return skipped[bisect_left(skipped, first) : bisect_left(skipped, stop)]

    @property
    def has_source_positions(self) -> bool:
        """Whether the build records `kept`. One of the first release may not."""
        return (self.folder / KEPT).is_file()

    @cached_property
    def kept(self) -> Spans:
        """The source positions of the training tokens: where they lay before any drop from outside the source.

        A build that does not record them counts as the whole source, and is compared with no other build.
        """
        if self.has_source_positions:
            return Spans.of(**load_arrays(self.folder / KEPT))
        return Spans.of([0], [self.tokens])

    def open_shard(self, listed_prefix: str) -> Shard:
        """Opens a shard that the manifest lists under `train` or `heldout`."""
        sums = sums_prefix(self.folder, listed_prefix) if self.manifest.has_checksums else None
        return Shard.open(shard_prefix(self.folder, listed_prefix), sums)

    def shards_by_part(self) -> list[list[str]]:
        """Returns the training shards of first copies, each followed by the shards of its documents' further copies."""
        train = self.manifest.train
        if not self.manifest.copy_of:
            # The first release tells copies by their names.
            by_name: dict[str, list[str]] = {}
            for prefix in train:
                by_name.setdefault(prefix if "/" in prefix else prefix.partition("-copy")[0], []).append(prefix)
            return list(by_name.values())
        groups = [[prefix] for prefix in train[: -len(self.manifest.copy_of)]]
        for first, prefix in zip(self.manifest.copy_of, train[len(groups) :], strict=True):
            groups[first].append(prefix)
        return groups

    def _shard(self, index: int) -> Shard:
        if index not in self._shards:
            self._shards[index] = self.open_shard(self.manifest.train[index])
        return self._shards[index]

    def _shard_index(self, document: int) -> int:
        return bisect_right(self.shard_starts, document) - 1

    def documents_in(self, blocks: Ints) -> Documents:
        """Returns the training documents of the given blocks, in the order of `blocks`."""
        runs = []
        for block in blocks.tolist():
            first, block_end = self._blocks["first_document"][block : block + 2].tolist()
            while first < block_end:
                index = self._shard_index(first)
                shard_start = self.shard_starts[index]
                stop = min(block_end, self.shard_starts[index + 1])
                offsets = self._shard(index).document_offsets(self.files, first - shard_start, stop - shard_start)
                run: tuple[Ints, ...] = (np.arange(first, stop), offsets[:-1], np.diff(offsets))
                if self.num_skipped and len(skipped := self.skipped_among(first, stop)):
                    run = tuple(np.delete(column, skipped - first) for column in run)
                runs.append(run)
                first = stop
        number, start, length = (narrowed(np.concatenate(column)) for column in zip(*runs, strict=True))
        # A document's offset among these blocks' tokens is moved to where its block lies among all blocks.
        position = np.cumsum(length, dtype=np.int64) - length
        block_ends = np.cumsum(self.block_tokens[blocks])
        position += (self.block_edges[blocks + 1] - block_ends)[np.searchsorted(block_ends, position, side="right")]
        return Documents(number, start, length, narrowed(position))

    def read(self, document: int, start: int, length: int) -> np.ndarray:
        """Returns token ids [length] of a document. `start` is an offset in its shard, as in `Documents.start`."""
        return self._shard(self._shard_index(document)).read(self.files, start, length)

    def prompt_length(self, document: int) -> int:
        """Returns how many of a document's first tokens are its prompt."""
        if not self.manifest.has_prompts:
            return 0
        index = self._shard_index(document)
        return int(self._shard(index).prompt_lengths(self.files, document - self.shard_starts[index], 1)[0])

    def turn_mask(self, document: int, offset: int, length: int) -> np.ndarray:
        """Returns whether each token of a piece of a conversation is trained on, [length]."""
        return trained_mask(offset + length, 0, self.describe(document)[TRAINED_SPANS])[offset:]

    def describe(self, document: int) -> Json:
        """Returns a document's `id`, its `place` in the input, and the notes of source steps."""
        index = self._shard_index(document)
        return self._shard(index).describe(document - self.shard_starts[index])

    def held_out(self) -> Iterator[np.ndarray]:
        """Yields each held-out document's token ids."""
        for shard in map(self.open_shard, self.manifest.heldout):
            yield from shard.each_document()

    def held_out_masks(self) -> list[np.ndarray]:
        """Returns which tokens of each held-out conversation have a loss. For other documents the list is empty."""
        if not self.manifest.has_turns:
            return []
        return [
            trained_mask(len(ids), 0, shard.describe(row)[TRAINED_SPANS])
            for shard in map(self.open_shard, self.manifest.heldout)
            for row, ids in enumerate(shard.each_document())
        ]

    def held_out_prompts(self) -> list[int]:
        """Returns each held-out document's prompt length."""
        shards = list(map(self.open_shard, self.manifest.heldout))
        if not self.manifest.has_prompts:
            return [0] * sum(shard.documents for shard in shards)
        return [length for shard in shards for length in shard.prompt_lengths(self.files, 0, shard.documents).tolist()]
