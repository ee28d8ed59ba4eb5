"""Dividing a source's documents between training, the held-out set and the dropped ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from data_prep.build.blocks import Run
from data_prep.heldout.choice import choose_held_out
from data_prep.parts.drop_list import read_findings
from data_prep.parts.part import Part, PretokenizedPart, columns_of
from data_prep.shards.indexed_dataset import Ints
from data_prep.shards.spans import Spans
from midtrain_common.files import Json


@dataclass(frozen=True)
class Split:
    """One part, with the files of what was found against its documents."""

    part: Part
    copies_within: tuple[Path, ...] = ()
    other_findings: tuple[Path, ...] = ()
    """Benchmark items, and copies in rival sources."""
    heldout_copies: tuple[Path, ...] = ()
    held_out: np.ndarray | None = None
    """The content hashes of the source's held-out documents."""

    def is_chosen(self, hashes: np.ndarray) -> np.ndarray:
        return np.isin(hashes, [] if self.held_out is None else self.held_out)

    def own_columns(self) -> tuple[np.ndarray, Ints, Ints]:
        """By document, before benchmarks and other sources have their say: hash, length and copies."""
        hashes, lengths, copies = columns_of(self.part)
        copies[list(read_findings(self.copies_within))] = 0
        return hashes, lengths, copies

    def findings(self) -> dict[int, Json]:
        """By document, why it is dropped. Being like a held-out document is no reason to drop a held-out one."""
        is_chosen = self.is_chosen(columns_of(self.part)[0])
        copies = {number: one for number, one in read_findings(self.heldout_copies).items() if not is_chosen[number]}
        return copies | read_findings([*self.copies_within, *self.other_findings])

    def sides(self) -> tuple[np.ndarray, Ints, Ints, np.ndarray]:
        """By document: hash, length, how often it is trained on, and whether it is held out."""
        hashes, lengths, copies = columns_of(self.part)
        copies[list(self.findings())] = 0
        held = self.is_chosen(hashes) & (copies > 0)
        return hashes, lengths, np.where(held, 0, copies), held


def rounds_of(splits: Sequence[Split]) -> int:
    """The most copies that any document has."""
    return max(int(columns_of(split.part)[2].max(initial=1)) for split in splits)


def training_runs(splits: Sequence[Split]) -> Iterator[Run]:
    """As the training shards hold them: further copies of documents come after all first ones, and so far apart."""
    first = 0
    for number in range(rounds_of(splits)):
        for split in splits:
            hashes, lengths, copies, _ = split.sides()
            originals, wanted = first + np.arange(len(hashes)), copies > number
            if isinstance(split.part, PretokenizedPart):
                yield Run(hashes, lengths * wanted, originals)
            else:
                yield Run(hashes[wanted], lengths[wanted], originals[wanted])
            first += len(hashes)


def source_positions(splits: Sequence[Split]) -> Iterator[tuple[int, Split, Ints, Ints]]:
    """By round of copies and split: where each document starts and ends, with none taken out.

    All builds of a source share these positions.
    """
    tokens = 0
    for number in range(rounds_of(splits)):
        for split in splits:
            lengths = columns_of(split.part)[1]
            ends = tokens + np.cumsum(lengths)
            yield number, split, ends - lengths, ends
            tokens += int(lengths.sum())


def joined(spans: Sequence[Spans]) -> Spans:
    return Spans.of(np.concatenate([one.starts for one in spans]), np.concatenate([one.ends for one in spans]))


def kept_positions(splits: Sequence[Split]) -> Spans:
    kept = []
    for number, split, starts, ends in source_positions(splits):
        is_kept = split.sides()[2] > number
        kept.append(Spans.of(starts[is_kept], ends[is_kept]))
    return joined(kept)


def held_out_hashes(splits: Sequence[Split], holdout: int | None) -> np.ndarray:
    """Before benchmarks and other sources have their say, so that adding one cannot move trained text into it."""

    def distinct() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for hashes, lengths, copies in (split.own_columns() for split in splits):
            yield hashes[copies > 0], lengths[copies > 0]

    return choose_held_out(distinct(), sum(int(lengths.sum()) for _, lengths in distinct()), holdout)


def own_hash(splits: Sequence[Split]) -> str:
    """Of the source as its own definition makes it, before benchmarks and other sources take anything away."""
    held_out = splits[0].held_out
    state = xxhash.xxh3_64(b"" if held_out is None else held_out.tobytes())
    for split in splits:
        hashes, _, copies, _ = replace(split, other_findings=(), heldout_copies=()).sides()
        state.update(np.column_stack([hashes, copies.astype(np.uint64)]).tobytes())
    return state.hexdigest()
