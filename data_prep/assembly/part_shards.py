"""Writing one part's shards and its list of dropped documents, as far as the store lacks them."""

import io
import json
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, compress
from pathlib import Path

import numpy as np
import xxhash

from data_prep.assembly import store
from data_prep.assembly.prefixes import save_sample
from data_prep.assembly.selection import PartSelection, SelectedColumns, in_place_shards
from data_prep.assembly.stats import SourceStats
from data_prep.assembly.trace import dedup_id_of
from data_prep.parts.array_parts import is_array_part
from data_prep.parts.drop_list import ROWS_AT_ONCE, parsed_lines
from data_prep.parts.part import Part, columns_of, each_name, name_bytes, prompt_spans_of, refuse_damaged, summary_of
from data_prep.parts.step_drops import STEP_DROPS
from data_prep.parts.token_store import Handover, PartTokens
from data_prep.shards import checksums
from data_prep.shards.dataset import sums_prefix
from data_prep.shards.indexed_dataset import (
    INT32,
    NAMES,
    ORIGIN,
    PROMPTS,
    SPANS,
    Ints,
    beside,
    write_index,
)
from data_prep.shards.manifest import DROPPED, STORE
from data_prep.shards.shuffle import noise
from midtrain_common.errors import Damaged
from midtrain_common.files import FORMAT, Json, digest, write_bytes

MIN_SHARDS = 32
"""A source of few parts is cut into at least about this many shards, so that a new drop rewrites little of it."""
MIN_SHARD_TOKENS = 1 << 16


@dataclass(frozen=True)
class Destination:
    """What all parts of one build are written with."""

    store: Path
    build: Path
    """The build's folder while it is unfinished."""
    samples: Path
    """The folder of the parts' samples for `likeliest_prefix`."""
    tokenizer_fingerprint: str
    source_tokens: int
    """The training tokens of the whole source, without upsampled copies."""

    @property
    def shard_tokens(self) -> int:
        """The mean size that parts are cut to. It is a power of two, so that it seldom changes as a source grows."""
        return max(1 << (self.source_tokens // (2 * MIN_SHARDS)).bit_length(), MIN_SHARD_TOKENS)


@dataclass
class Written:
    """What a build records of one part's files."""

    train: list[list[tuple[int, str, int]]] = field(default_factory=list)
    """For each piece of the part, and each copy: the copy, its shard's listed prefix, and its number of documents."""
    heldout: list[str] = field(default_factory=list)
    stamps: dict[str, store.Stamp] = field(default_factory=dict)
    """By path from the build's folder."""
    linked: list[str] = field(default_factory=list)
    """The files of the store that the build holds under names of its own."""
    dropped: dict[str, dict[str, int]] = field(default_factory=dict)
    """For its list of dropped documents, if it has one: how many it holds, by reason."""
    has_prompts: bool = False


def cut_points(columns: SelectedColumns, shard_tokens: int) -> Ints:
    """Returns the numbers of the documents that open a new shard, about one in every `shard_tokens`, unless 0.

    A document's hash and length decide, so no cut moves when other documents are dropped, added or changed.
    """
    if not 0 < shard_tokens < columns.lengths.sum():
        return np.empty(0, np.int64)
    numbers = np.flatnonzero(noise(columns.hashes, "cut") / 2.0**64 < columns.lengths / shard_tokens)
    # Only the first of equal documents, of which there may be millions.
    return np.sort(numbers[np.unique(columns.hashes[numbers], return_index=True)[1]])


@dataclass
class PartWriter:
    """Puts one part's files into the store, and links into the build those that it holds itself."""

    selection: PartSelection
    index: int
    """The part's place in the source."""
    destination: Destination
    scratch: Path
    """A folder for drafts, which no other task uses."""
    remade: Path | None = None
    """See `PartTokens.remade`."""
    written: Written = field(default_factory=Written)

    @property
    def part(self) -> Part:
        return self.selection.part

    @cached_property
    def _columns(self) -> SelectedColumns:
        return self.selection.columns()

    @cached_property
    def _lines(self) -> list[bytes]:
        """Each document's name."""
        return name_bytes(self.part).splitlines(keepends=True)

    @cached_property
    def _spans(self) -> Ints | None:
        return prompt_spans_of(self.part)

    @cached_property
    def _is_verified(self) -> bool:
        """Raises if the part is damaged. It is asked before anything is made of the part, and reads it once."""
        refuse_damaged(self.part)
        return True

    def write(self, stats: SourceStats) -> Written:
        """Writes what is missing, and adds the part's kept documents to `stats`."""
        columns = self._columns
        self.destination.store.mkdir(exist_ok=True)
        try:
            prompt_lengths = self._count(stats)
        except ValueError:
            # A name that cannot be parsed is damage, and this says where.
            refuse_damaged(self.part)
            raise
        self.written.has_prompts = prompt_lengths is not None
        tokens = PartTokens(self.part, columns_of(self.part), self.destination.store, prompt_lengths, self.remade)
        self._write_dropped()
        if columns.is_held_out.any():
            numbers, lengths = np.flatnonzero(columns.is_held_out), self.selection.held_out_lengths(columns)
            self.written.heldout = [self._shard("heldout", numbers, tokens, lengths)]
        trained = np.flatnonzero(columns.train_copies)
        save_sample(tokens, trained, self.destination.source_tokens, self.destination.samples / f"{self.index:05d}.npz")
        if is_array_part(self.part.output):
            self._store_array_index()
        elif self.part.IS_READ_IN_PLACE:
            self._list_in_place()
        else:
            self._write_training_shards(trained, tokens)
        return self.written

    def _count(self, stats: SourceStats) -> Ints | None:
        """Counts the kept documents. Returns all documents' prompt lengths, if they have any."""
        is_kept = (self._columns.train_copies > 0) | self._columns.is_held_out
        stats.add_lengths(self._columns.lengths[is_kept])
        if not summary_of(self.part).get("has_notes", True):
            return None
        prompt_lengths: list[int] = []
        for batch in batched(parsed_lines(self._lines), ROWS_AT_ONCE):
            stats.add_notes(compress(batch, is_kept[len(prompt_lengths) : len(prompt_lengths) + len(batch)].tolist()))
            prompt_lengths += [name.get("prompt_tokens", -1) for name in batch]
        return np.maximum(prompt_lengths, 0) if max(prompt_lengths, default=-1) >= 0 else None

    def _write_dropped(self) -> None:
        """Lists what the source's steps dropped, and then the selection's drops. A part with neither has no list."""
        drops = self.selection.drops()
        counts = dict(summary_of(self.part)["dropped"])
        if not drops and not counts:
            return
        lines = io.BytesIO()
        if counts:
            lines.write((self.part.output / STEP_DROPS).read_bytes())
        for number, name in each_name(self.part, drops):
            row: Json = {"id": name["id"], "place": name["place"], **drops[number]}
            counts[row["reason"]] = counts.get(row["reason"], 0) + 1
            lines.write(json.dumps(row).encode() + b"\n")
        path = store.dropped_list_path(self.destination.store, lines.getvalue())
        if not store.holds_list(path) and self._is_verified:
            write_bytes(path, lines.getvalue())
        listed = f"{DROPPED}/{self.index:05d}.jsonl"
        self._link(path, listed)
        self.written.stamps[listed].append(path.stem.removeprefix("dropped-"))
        self.written.dropped[listed] = counts

    def _link(self, path: Path, name: str) -> None:
        link = self.destination.build / name
        link.parent.mkdir(parents=True, exist_ok=True)
        store.link_or_copy(path, link)
        self.written.stamps[name] = store.stamp(link)
        self.written.linked.append(path.name)

    def _list_in_place(self) -> None:
        """Lists shards that are not the store's, and gives the build their checksums."""
        hashes = self._columns.hashes
        piece = []
        for copy, (prefix, rows, own_sums) in enumerate(in_place_shards(self.part, len(hashes))):
            key = digest([str(prefix), self.part.output.name, xxhash.xxh3_64_hexdigest(hashes.tobytes())])
            sums = self.destination.store / f"indexed-{key}{checksums.SUFFIX}"
            if own_sums:
                write_bytes(sums, beside(own_sums, checksums.SUFFIX).read_bytes())
            else:
                store.store_checksums(prefix, sums)
            self._link(sums, sums_prefix(Path(), str(prefix)).name + checksums.SUFFIX)
            piece.append((copy, str(prefix), len(rows)))
        self.written.train += [piece] if piece else []

    def _store_array_index(self) -> None:
        """Gives the store the shard of a range of a token array, so that the build outlasts its part."""
        if len(self._columns.hashes) and self._is_verified:
            name = f"array-{self.part.output.name}"
            stamps = store.add_array_shard(self.part.prefix, self.destination.store / name)
            self.written.stamps |= {f"../{STORE}/{file_name}": stamp for file_name, stamp in stamps.items()}
            self.written.train.append([(0, f"../{STORE}/{name}", len(self._columns.hashes))])

    def _write_training_shards(self, trained: Ints, tokens: PartTokens) -> None:
        copies = self._columns.train_copies
        before = Handover.of(self.part.output)
        # A part with no drop stays whole, since its own file is then the shard. One that was cut keeps its cuts.
        shard_tokens = before.shard_tokens if before else 0
        if not shard_tokens and len(trained) < len(copies):
            shard_tokens = self.destination.shard_tokens
        cuts = trained.searchsorted(cut_points(self._columns, shard_tokens))
        first_copies = []
        for numbers in filter(len, np.split(trained, cuts)):
            by_copy = [numbers[copies[numbers] > copy] for copy in range(copies[numbers].max())]
            piece = [(copy, self._shard("train", rows, tokens), len(rows)) for copy, rows in enumerate(by_copy)]
            self.written.train.append(piece)
            first_copies.append((store.entry_of(piece[0][1]), numbers))
        tokens.hand_over(first_copies, shard_tokens, self.scratch)

    def _names(self, numbers: Ints, lengths: Ints) -> bytes:
        """Returns a shard's lines of names. A document that it holds only the start of has its dedup id there."""
        cut = set(numbers[lengths < self._columns.lengths[numbers]].tolist())
        if not cut and not self.part.IS_READ_IN_PLACE:
            return b"".join(map(self._lines.__getitem__, numbers.tolist()))
        names = (
            name | {"dedup_id": dedup_id_of(int(self._columns.hashes[number]))} if number in cut else name
            for number, name in each_name(self.part, numbers)
        )
        return "".join(json.dumps(name) + "\n" for name in names).encode()

    def _shard(self, kind: str, numbers: Ints, tokens: PartTokens, lengths: Ints | None = None) -> str:
        """Makes sure that the store has a shard of these documents, and returns its prefix as a manifest lists it.

        It holds the first `lengths` tokens of each, or else all.
        """
        lengths = self._columns.lengths[numbers] if lengths is None else lengths
        names = self._names(numbers, lengths)
        spans = None if self._spans is None else self._spans[numbers]
        key = xxhash.xxh3_128(self.destination.tokenizer_fingerprint.encode() + self._columns.hashes[numbers].tobytes())
        key.update(lengths.tobytes())
        key.update(names)
        key.update(b"" if spans is None else spans.tobytes())
        prefix = self.destination.store / f"{kind}-{key.hexdigest()[:20]}"
        stamps = store.sound_stamps(prefix)
        if not stamps and self._is_verified:
            draft = self.scratch / prefix.name
            self._write_tokens(draft, numbers, lengths, tokens)
            beside(draft, NAMES).write_bytes(names)
            origin = {"format": FORMAT, "tokenizer": self.destination.tokenizer_fingerprint}
            beside(draft, ORIGIN).write_text(json.dumps(origin))
            if tokens.prompt_lengths is not None:
                tokens.prompt_lengths[numbers].astype(INT32).tofile(beside(draft, PROMPTS))
            if spans is not None:
                np.save(beside(draft, SPANS), spans)
            store.add_shard(draft, prefix)
            stamps = store.sound_stamps(prefix)
        if not stamps:
            raise Damaged.rebuildable(beside(prefix, ".bin"))
        self.written.stamps |= {f"../{STORE}/{name}": stamp for name, stamp in stamps.items()}
        return f"../{STORE}/{prefix.name}"

    def _write_tokens(self, draft: Path, numbers: Ints, lengths: Ints, tokens: PartTokens) -> None:
        if lengths.sum() == self._columns.lengths.sum() and (whole_file := tokens.whole_file()):
            store.link_or_copy(whole_file, beside(draft, ".bin"))
        else:
            with beside(draft, ".bin").open("wb") as file:
                if np.array_equal(lengths, self._columns.lengths[numbers]):
                    file.writelines(tokens.read(batch).data for batch in tokens.in_batches(numbers))
                else:
                    file.writelines(tokens.read(numbers[[row]])[:length].data for row, length in enumerate(lengths))
        write_index(draft, lengths, tokens.dtype)
