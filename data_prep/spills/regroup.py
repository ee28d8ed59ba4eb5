"""Spills: a task's items on disk, in their own order or regrouped so that documents with one key come together."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pyarrow
import xxhash
from backports import zstd

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.spills.shuffle import HASH, HashRange, write_run
from data_prep.steps.base import Transform
from data_prep.tokenization.tokenizer import Tokenizer

SPILL_FORMAT = 3
"""Part of a spill's key. A pickle names its classes by module path, so raise this when Document, Dropped or a class of
a record's values moves or changes."""
REGROUP_REVISION = 1
"""The revision of the order in which regrouped documents come."""
ITEM = "item"


def spill_in_order(items: Iterable[DocumentOrDrop], path: Path) -> None:
    with pyarrow.output_stream(path, compression="zstd", buffer_size=1 << 20) as file:
        for item in items:
            file.write(pickle.dumps(item))


@dataclass(frozen=True)
class SpilledItems:
    """The items that `spill_in_order` wrote."""

    path: Path

    def items(self) -> Iterator[DocumentOrDrop]:
        with io.BufferedReader(pyarrow.input_stream(self.path, compression="zstd"), 1 << 20) as file:
            while file.peek(1):
                yield pickle.load(file)


def group_hash(item: DocumentOrDrop, group_key: Callable[[Document], str]) -> int:
    key = group_key(item) if isinstance(item, Document) else item.id
    return xxhash.xxh3_64_intdigest(key.encode(errors="surrogatepass"))


def spill_by_group(items: Iterable[DocumentOrDrop], group_key: Callable[[Document], str], path: Path) -> None:
    """Writes the items as a run for `shuffle`."""
    compressor = zstd.ZstdCompressor(level=1)
    hashes = []
    pickles = []
    for item in items:
        hashes.append(group_hash(item, group_key))
        pickles.append(compressor.compress(pickle.dumps(item), compressor.FLUSH_FRAME))
    schema = pyarrow.schema({HASH: pyarrow.uint64(), ITEM: pyarrow.large_binary()})
    rows = pyarrow.table([hashes, pickles], schema=schema)
    pickles.clear()
    write_run(path, rows)


@dataclass(frozen=True)
class SpilledGroups:
    """The items of all tasks whose groups are in one range of hashes: by group, and then in the order of the input."""

    hash_range: HashRange

    def items(self) -> Iterator[DocumentOrDrop]:
        for compressed in self.hash_range.rows().sort_by(HASH)[ITEM]:
            yield pickle.loads(zstd.decompress(compressed.as_py()))


@dataclass(frozen=True)
class GroupByGroup:
    """Applies a step to one group at a time, so that its output does not depend on which groups share a task."""

    transform: Transform

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        for _, group in groupby(items, lambda item: group_hash(item, self.transform.group_key)):
            yield from self.transform.apply(group, tokenizer)
