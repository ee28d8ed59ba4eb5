"""Where a part's tokens lie, and reading them. They are stored once: in its shards, as soon as those exist.

A new part holds all of its tokens. Once its training shards are written, it hands them over: it keeps the shards' names
and the documents that they lack, in `REST`, and deletes its own copy. What is read after that is checked against the
documents' hashes, and a document that fails is tokenized again from the part's text. So no damage to a shard, and no
task that runs at the same time, can give wrong tokens.
"""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.parts.part import Part, PartColumns, document_hash, summary_of, texts_of
from data_prep.shards.checksums import ShardFile
from data_prep.shards.indexed_dataset import Ints, OpenFiles, Shard, beside, token_type
from data_prep.shards.turns import hash_seed
from data_prep.tokenization.tokenizer import shared_tokenizer
from midtrain_common.errors import Damaged
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import file_digest, sync

REST = "tokens.rest"
"""In a part: a line of JSON, a bit for each document that is set if a shard holds it, and the others' tokens."""
BATCH_TOKENS = 1 << 20
BYTE = np.dtype(np.uint8)


class TokensLost(Damaged):
    """A document's tokens are damaged, and its text does not give them again, because a source step made them."""


class Handover(NamedTuple):
    """The first line of `REST`."""

    shards: list[tuple[str, int]]
    """The name and the number of documents of each shard that holds the part's tokens, in order."""
    shard_tokens: int
    """About how many tokens those shards were cut to, or 0 if the part is one shard."""
    itemsize: int

    def line(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"

    @staticmethod
    def of(part_folder: Path) -> "Handover | None":
        """Returns a part's record, or None if it has none that can be read."""
        with suppress_unless_passing(OSError, ValueError, TypeError), (part_folder / REST).open("rb") as file:
            handover = Handover(**json.loads(file.readline()))
            return handover._replace(shards=[(name, documents) for name, documents in handover.shards])
        return None


class Places(NamedTuple):
    """Where each of a part's documents lies."""

    paths: list[Path]
    path_index: Ints
    """[documents]"""
    offsets: Ints
    """In bytes, [documents]."""
    dtype: np.dtype
    is_verified: bool = False


def starts_of(sizes: Ints) -> Ints:
    return np.cumsum(sizes) - sizes


@dataclass
class PartTokens:
    """The tokens of one part, for one task."""

    part: Part
    columns: PartColumns
    store: Path
    """The folder of the source's shards."""
    prompt_lengths: Ints | None = None
    """[documents], for a source with a `prompt` or with conversations."""
    remade: Path | None = None
    """The prefix of the tokens of the same part, made again from the input, which are read instead of its own."""

    @cached_property
    def _files(self) -> OpenFiles:
        return OpenFiles()

    @cached_property
    def _hash_seeds(self) -> np.ndarray:
        """[documents]"""
        if self.prompt_lengths is None:
            return np.zeros(len(self.columns.hashes), np.uint64)
        return np.fromiter((hash_seed(json.loads(line)) for line in self.part.names()), np.uint64)

    @property
    def _own_file(self) -> Path:
        return beside(self.remade or self.part.prefix, ".bin")

    @cached_property
    def _recorded_digest(self) -> str | None:
        """The digest of the part's own file of tokens. The first release and a part that is read in place have none."""
        return summary_of(self.part).get("files", {}).get(self._own_file.name)

    @cached_property
    def _places(self) -> Places:
        lengths = self.columns.lengths
        in_one_file = np.zeros(len(lengths), np.int64)
        if self.part.IS_READ_IN_PLACE:
            shard = Shard.open(self.part.prefix)
            offsets = shard.document_offsets(self._files, 0, shard.documents)[:-1] * shard.dtype.itemsize
            return Places([shard.data_path], in_one_file, shard.first_byte + offsets, shard.dtype, is_verified=True)
        with contextlib.suppress(FileNotFoundError):
            if self._recorded_digest and file_digest(self._own_file) == self._recorded_digest:
                dtype = self._type_of_size(self._own_file.stat().st_size // max(int(lengths.sum()), 1))
                return Places([self._own_file], in_one_file, starts_of(lengths) * dtype.itemsize, dtype, True)
        if not self.remade and (handover := Handover.of(self.part.output)):
            with suppress_unless_passing(Damaged, OSError, ValueError, TypeError):
                return self._places_after(handover)
        dtype = token_type(shared_tokenizer(self.part.tokenizer).size)
        return Places([self._own_file], in_one_file, starts_of(lengths) * dtype.itemsize, dtype)

    @staticmethod
    def _type_of_size(itemsize: int) -> np.dtype:
        """Returns the `token_type` of this size. Unlike the tokenizer's size, that is known without loading it."""
        return token_type(256**itemsize)

    def _places_after(self, handover: Handover) -> Places:
        rest = self.part.output / REST
        sizes = self.columns.lengths * handover.itemsize
        header_size = len(handover.line())
        bits = self._files.read(ShardFile(str(rest)), BYTE, header_size, -(-len(sizes) // 8))
        in_shards = np.unpackbits(bits, count=len(sizes)).astype(bool)
        counts = np.array([documents for _, documents in handover.shards], np.int64)
        path_index = np.full(len(sizes), len(counts))
        path_index[in_shards] = np.repeat(np.arange(len(counts)), counts)
        starts = starts_of(sizes[in_shards])
        offsets = np.empty(len(sizes), np.int64)
        offsets[in_shards] = starts - np.repeat(starts[starts_of(counts)], counts)
        offsets[~in_shards] = header_size + len(bits) + starts_of(sizes[~in_shards])
        paths = [*(self.store / f"{name}.bin" for name, _ in handover.shards), rest]
        return Places(paths, path_index, offsets, self._type_of_size(handover.itemsize))

    @property
    def dtype(self) -> np.dtype:
        return self._places.dtype

    def whole_file(self) -> Path | None:
        """Returns the part's own file with all of its tokens, if it has been verified and is about to be given up."""
        return self._own_file if self._recorded_digest and self._places.is_verified else None

    def _stored_bytes(self, path_index: int, offset: int, size: int) -> np.ndarray | None:
        try:
            return self._files.read(ShardFile(str(self._places.paths[path_index])), BYTE, offset, size)
        except (Damaged, FileNotFoundError):
            if self.part.IS_READ_IN_PLACE:
                raise
            return None

    def in_batches(self, numbers: Ints) -> list[Ints]:
        """Divides documents' numbers into batches that are small enough to `read`."""
        batch_of = starts_of(self.columns.lengths[numbers]) // BATCH_TOKENS
        return np.split(numbers, np.flatnonzero(np.diff(batch_of)) + 1) if len(numbers) else []

    def read(self, numbers: Ints) -> np.ndarray:
        """Returns the token ids of the documents with these rising numbers, end to end. There is at least one."""
        places = self._places
        sizes = self.columns.lengths[numbers] * places.dtype.itemsize
        path_index, offsets = places.path_index[numbers], places.offsets[numbers]
        edges = np.append(0, np.cumsum(sizes))
        opens_run = np.append(True, (np.diff(offsets) != sizes[:-1]) | (np.diff(path_index) != 0))
        run_edges = pairwise(edges[np.append(opens_run, True)].tolist())
        content = np.zeros(edges[-1], BYTE)
        is_verified = places.is_verified
        for index, offset, (start, end) in zip(
            path_index[opens_run].tolist(), offsets[opens_run].tolist(), run_edges, strict=True
        ):
            if (run := self._stored_bytes(index, offset, end - start)) is None:
                is_verified = False
            else:
                content[start:end] = run
        if not is_verified:
            self._mend(numbers, content, edges)
        return content.view(places.dtype)

    def _mend(self, numbers: Ints, content: np.ndarray, edges: Ints) -> None:
        """Checks each document in `content` against its hash, and tokenizes those that fail again."""
        seeds = self._hash_seeds[numbers].tolist()
        stored = content.tobytes()
        documents = (stored[start:end] for start, end in pairwise(edges.tolist()))
        hashes = np.fromiter(map(document_hash, documents, seeds), np.uint64)
        failed = np.flatnonzero(hashes != self.columns.hashes[numbers])
        if not len(failed):
            return
        texts = [text for _, text in texts_of(self.part, numbers[failed])]
        for row, ids in zip(failed.tolist(), shared_tokenizer(self.part.tokenizer).encode_corpus(texts), strict=True):
            tokens = ids.astype(self.dtype)
            if document_hash(tokens.tobytes(), seeds[row]) != self.columns.hashes[numbers[row]]:
                path = self._places.paths[self._places.path_index[numbers[row]]]
                raise TokensLost(f"{path} is damaged, and the text in {self.part.output} does not give its tokens.")
            content[edges[row] : edges[row + 1]] = tokens.view(BYTE)

    def count_starting_with(self, numbers: Ints, prefix: Ints) -> int:
        """Returns how many of the documents with these numbers start with the token ids `prefix`."""
        places = self._places
        expected = prefix.astype(places.dtype).tobytes()
        numbers = numbers[self.columns.lengths[numbers] >= len(prefix)]
        count = 0
        for index in np.unique(places.path_index[numbers]).tolist():
            with contextlib.suppress(FileNotFoundError), places.paths[index].open("rb") as file:
                for offset in places.offsets[numbers[places.path_index[numbers] == index]].tolist():
                    file.seek(offset)
                    count += file.read(len(expected)) == expected
        return count

    def hand_over(self, shards: Sequence[tuple[str, Ints]], shard_tokens: int, scratch: Path) -> None:
        """Leaves the tokens to these finished shards, each given by its name and the numbers of its documents."""
        if not self._recorded_digest:
            return
        counts = [(name, len(numbers)) for name, numbers in shards]
        before = Handover.of(self.part.output)
        if not before or (before.shards, before.shard_tokens) != (counts, shard_tokens) or self.remade:
            in_shards = np.zeros(len(self.columns.lengths), bool)
            for _, numbers in shards:
                in_shards[numbers] = True
            with (scratch / REST).open("wb") as file:
                file.write(Handover(counts, shard_tokens, self.dtype.itemsize).line())
                file.write(np.packbits(in_shards).tobytes())
                file.writelines(self.read(batch).data for batch in self.in_batches(np.flatnonzero(~in_shards)))
            sync(scratch / REST)
            (scratch / REST).replace(self.part.output / REST)
            # The part's own copy may only go once the shards and the record would outlast a power cut.
            sync(self.store)
            sync(self.part.output)
        for suffix in (".bin", ".idx"):
            beside(self.part.prefix, suffix).unlink(missing_ok=True)
