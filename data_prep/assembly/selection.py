"""Selecting which of a source's documents are trained on, which are held out, and which are dropped.

A source's own documents are those that are left after its steps and its own dedup. Later drops come from outside the
source: benchmark items, duplicates in earlier sources, SFT data, and copies of held-out documents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from data_prep.parts.drop_list import Drop, dropped_numbers, read_drop_lists
from data_prep.parts.part import Part, PartColumns, columns_of, each_name
from data_prep.parts.prepared_part import InPlaceShard, PreparedPart
from data_prep.shards.blocks import ShardDocuments
from data_prep.shards.indexed_dataset import Ints
from data_prep.shards.pairs import REJECTED_START

GROUP_PARTS = 64
"""How many parts a task sums up, so that what comes after it reads one file for them all."""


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
    """Those of the whole source, sorted."""
    may_hold_out: bool = True
    """False if the part is known to hold none of those documents, so that a search for them need not read it."""
    cut: tuple[int, int] | None = None
    """The hash of a held-out document that is too long, and how many of its tokens the held-out shard gets."""

    def is_chosen(self, hashes: np.ndarray) -> np.ndarray:
        """Returns whether documents with these hashes were chosen to be held out."""
        is_chosen = np.zeros(len(hashes), bool)
        if len(self.held_out_hashes):
            # The chosen hashes are among the lowest, so one comparison rules out nearly all documents.
            is_low = hashes <= self.held_out_hashes[-1]
            is_chosen[is_low] = np.isin(hashes[is_low], self.held_out_hashes)
        return is_chosen

    def own_columns(self) -> PartColumns:
        """Returns the part's columns before any later drop. A duplicate within the source has 0 copies."""
        columns = columns_of(self.part)
        columns.copies[dropped_numbers(self.duplicates_within)] = 0
        return columns

    def drops(self) -> dict[int, Drop]:
        """Returns why each dropped document is dropped, by its number."""
        hashes, _, copies = columns_of(self.part)
        is_chosen = self.is_chosen(hashes)
        drops = {number: drop for number, drop in read_drop_lists(self.heldout_copies).items() if not is_chosen[number]}
        drops |= read_drop_lists([*self.duplicates_within, *self.later_drop_lists])
        # The other workdir of a `prepared` source has dropped these already.
        for number in np.flatnonzero(copies == 0).tolist():
            drops.pop(number, None)
        return drops

    def columns(self) -> SelectedColumns:
        hashes, lengths, copies = self.own_columns()
        is_chosen = self.is_chosen(hashes)
        heldout_copies = dropped_numbers(self.heldout_copies)
        copies[heldout_copies[~is_chosen[heldout_copies]]] = 0
        copies[dropped_numbers(self.later_drop_lists)] = 0
        is_held_out = is_chosen & (copies > 0)
        return SelectedColumns(hashes, lengths, np.where(is_held_out, 0, copies), is_held_out)

    def held_out_lengths(self, columns: SelectedColumns) -> Ints:
        """Returns how many tokens the held-out shard gets of each held-out document. No prompt or pair is cut."""
        lengths = columns.lengths.copy()
        if self.cut:
            cut_hash, tokens = self.cut
            for number, name in each_name(self.part, np.flatnonzero(columns.hashes == np.uint64(cut_hash))):
                if REJECTED_START not in name:
                    lengths[number] = min(lengths[number], max(tokens, name.get("prompt_tokens", 0) + 1))
        return lengths[columns.is_held_out]

    @property
    def choice_bytes(self) -> bytes:
        """The source's choice of held-out documents, as `own_hash` begins with it."""
        return self.held_out_hashes.tobytes() + np.array(self.cut or (), np.uint64).tobytes()

    def without_later_drops(self) -> "PartSelection":
        return replace(self, later_drop_lists=(), heldout_copies=())


def holding_out(selections: Sequence[PartSelection], hashes: np.ndarray) -> list[PartSelection]:
    """Returns the selections with these sorted hashes chosen."""
    return [
        replace(selection, held_out_hashes=hashes, may_hold_out=len(hashes) > 0, cut=None) for selection in selections
    ]


def in_groups(selections: Sequence[PartSelection]) -> list[tuple[PartSelection, ...]]:
    return list(batched(selections, GROUP_PARTS))


def selections_key(selections: Sequence[PartSelection], folder: Path) -> str:
    """Returns a digest of the selections, to name what is made of them in `folder`. Their paths name their content."""
    state = xxhash.xxh3_64(selections[0].choice_bytes)
    # Paths count from the source's folder, since machines may mount the workdir in different places.
    root = next((parent for parent in folder.parents if selections[0].part.output.is_relative_to(parent)), Path())
    for selection in selections:
        lists = ((selection.part.output,), selection.duplicates_within, selection.later_drop_lists)
        line = "\t".join(" ".join(map(str, paths)) for paths in (*lists, selection.heldout_copies))
        state.update(f"{line.replace(f'{root}/', '')}\n".encode(errors="surrogateescape"))
    return state.hexdigest()


def in_place_shards(part: Part, documents: int) -> list[InPlaceShard]:
    """Returns the shards that training reads of a part that is read in place: that of first copies, and so on."""
    if isinstance(part, PreparedPart):
        return part.in_place_shards()
    return [InPlaceShard(part.prefix, np.arange(documents), None)]


def shard_documents(part: Part, columns: SelectedColumns, first_original: int = 0) -> Iterator[ShardDocuments]:
    """Yields the documents of a part's shards of first copies, then of second copies, and so on, without writing any.

    In a build all first copies come before all second ones, so that an upsampled document's copies lie far apart.
    """
    hashes, lengths, train_copies, _ = columns
    if part.IS_READ_IN_PLACE:
        for copy, (_, rows, _) in enumerate(in_place_shards(part, len(hashes))):
            yield ShardDocuments(hashes[rows], lengths[rows] * (train_copies[rows] > copy), first_original + rows)
    else:
        for copy in range(train_copies.max(initial=0)):
            rows = np.flatnonzero(train_copies > copy)
            yield ShardDocuments(hashes[rows], lengths[rows], first_original + rows)


def own_extents(own: SelectedColumns, copy: int, tokens_before: int) -> tuple[Ints, Ints]:
    """Returns the source positions [documents] at which one copy of a part's documents starts and ends.

    `own` is the part's columns without later drops. What those do not train on has no extent.
    """
    lengths = own.lengths * (own.train_copies > copy)
    ends = tokens_before + np.cumsum(lengths)
    return ends - lengths, ends


def source_positions(selections: Sequence[PartSelection]) -> Iterator[tuple[int, PartSelection, Ints, Ints]]:
    """Yields which copy a training shard holds, from 0, its part, and its `own_extents`. It reads every part."""
    tokens_before = 0
    copy = 0
    max_copies = 1
    while copy < max_copies:
        for selection in selections:
            own = selection.without_later_drops().columns()
            max_copies = max(max_copies, int(own.train_copies.max(initial=0)))
            starts, ends = own_extents(own, copy, tokens_before)
            yield copy, selection, starts, ends
            tokens_before += int((ends - starts).sum())
        copy += 1
