"""Selecting which of a source's documents are trained on, which are held out, and which are dropped.

A source's own documents are those that are left after its steps and its own dedup. Later drops come from outside the
source: benchmark items, duplicates in earlier sources, SFT data, and copies of held-out documents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from data_prep.heldout.choice import choose_held_out
from data_prep.parts.drop_list import Drop, read_drop_lists
from data_prep.parts.part import Part, PartColumns, columns_of
from data_prep.shards.blocks import ShardDocuments
from data_prep.shards.indexed_dataset import Ints
from data_prep.shards.spans import Spans


class SelectedColumns(NamedTuple):
    """A part's documents after all drops. Each column has shape [documents]."""

    hashes: np.ndarray
    lengths: Ints
    train_copies: Ints
    """How often an epoch holds the document: 0 if it is dropped or held out."""
    is_held_out: np.ndarray


@dataclass(frozen=True)
class PartSelection:
    """One part, with the drop lists that apply to it and the source's choice of held-out documents."""

    part: Part
    duplicates_within: tuple[Path, ...] = ()
    """The drop list of the source's own dedup, if it has one."""
    later_drop_lists: tuple[Path, ...] = ()
    heldout_copies: tuple[Path, ...] = ()
    """The drop list of copies of held-out documents. It does not apply to those that are held out themselves."""
    held_out_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    def is_chosen(self, hashes: np.ndarray) -> np.ndarray:
        """Returns whether documents with these hashes were chosen to be held out."""
        return np.isin(hashes, self.held_out_hashes)

    def own_columns(self) -> PartColumns:
        """Returns the part's columns before any later drop. A duplicate within the source has 0 copies."""
        columns = columns_of(self.part)
        columns.copies[list(read_drop_lists(self.duplicates_within))] = 0
        return columns

    def drops(self) -> dict[int, Drop]:
        """Returns why each dropped document is dropped, by its number."""
        is_chosen = self.is_chosen(columns_of(self.part).hashes)
        copies = {
            number: drop for number, drop in read_drop_lists(self.heldout_copies).items() if not is_chosen[number]
        }
        return copies | read_drop_lists([*self.duplicates_within, *self.later_drop_lists])

    def columns(self) -> SelectedColumns:
        hashes, lengths, copies = columns_of(self.part)
        copies[list(self.drops())] = 0
        is_held_out = self.is_chosen(hashes) & (copies > 0)
        return SelectedColumns(hashes, lengths, np.where(is_held_out, 0, copies), is_held_out)

    def without_later_drops(self) -> "PartSelection":
        return replace(self, later_drop_lists=(), heldout_copies=())


def holding_out(selections: Sequence[PartSelection], hashes: np.ndarray) -> list[PartSelection]:
    return [replace(selection, held_out_hashes=hashes) for selection in selections]


def with_held_out_chosen(selections: Sequence[PartSelection], holdout_tokens: int | None) -> list[PartSelection]:
    """Returns the selections with held-out documents chosen among the source's own.

    Later drops play no part, so that adding a benchmark or a source cannot move trained text into the held-out set.
    """

    def own_documents() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for selection in selections:
            hashes, lengths, copies = selection.own_columns()
            yield hashes[copies > 0], lengths[copies > 0]

    source_tokens = sum(int(lengths.sum()) for _, lengths in own_documents())
    return holding_out(selections, choose_held_out(own_documents(), source_tokens, holdout_tokens))


def own_hash(selections: Sequence[PartSelection]) -> str:
    """Returns a manifest's `own_hash`: a hash of the source's own documents, and of which are held out."""
    state = xxhash.xxh3_64(selections[0].held_out_hashes.tobytes())
    for selection in selections:
        columns = selection.without_later_drops().columns()
        state.update(np.column_stack([columns.hashes, columns.train_copies.astype(np.uint64)]).tobytes())
    return state.hexdigest()


def in_training_order(selections: Sequence[PartSelection]) -> Iterator[tuple[int, PartSelection]]:
    """Yields a pair for each training shard: which copy of its documents it holds, from 0, and its part.

    All first copies come before all second ones, so that an upsampled document's copies lie far apart.
    """
    max_copies = max(int(columns_of(selection.part).copies.max(initial=1)) for selection in selections)
    for copy in range(max_copies):
        for selection in selections:
            yield copy, selection


def training_shards(selections: Sequence[PartSelection]) -> Iterator[ShardDocuments]:
    """Yields the documents of each training shard, without writing any."""
    documents_before = 0
    for copy, selection in in_training_order(selections):
        hashes, lengths, train_copies, _ = selection.columns()
        originals = documents_before + np.arange(len(hashes))
        is_trained = train_copies > copy
        if selection.part.IS_READ_IN_PLACE:
            yield ShardDocuments(hashes, np.where(is_trained, lengths, 0), originals)
        else:
            yield ShardDocuments(hashes[is_trained], lengths[is_trained], originals[is_trained])
        documents_before += len(hashes)


def source_positions(selections: Sequence[PartSelection]) -> Iterator[tuple[int, PartSelection, Ints, Ints]]:
    """Yields each pair of `in_training_order`, with the token positions [documents] at which documents start and end.

    No document is left out of these positions, so they are the same in all builds of a source.
    """
    tokens_before = 0
    for copy, selection in in_training_order(selections):
        lengths = columns_of(selection.part).lengths
        ends = tokens_before + np.cumsum(lengths)
        yield copy, selection, ends - lengths, ends
        tokens_before += int(lengths.sum())


def kept_positions(selections: Sequence[PartSelection]) -> Spans:
    """Returns the source positions of all training tokens."""
    kept = []
    for copy, selection, starts, ends in source_positions(selections):
        is_trained = selection.columns().train_copies > copy
        kept.append(Spans.of(starts[is_trained], ends[is_trained]))
    return Spans.union(kept)
