"""The two passes that work out what a build of some selections would hold, without writing a shard.

The first takes groups of parts, and writes what the whole source's tables and hashes need of each group. The second
lays those end to end.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from data_prep.assembly.later_drops import LATER_DROPS, later_drops_writer
from data_prep.assembly.selection import (
    PartSelection,
    SelectedColumns,
    in_groups,
    own_extents,
    selections_key,
    shard_documents,
)
from data_prep.assembly.summed_folders import new_summed_folder, verified
from data_prep.parts.drop_list import hits_of, labelled_documents
from data_prep.parts.part import summary_of
from data_prep.read.tasks import RunPass
from data_prep.shards.checksums import chunks_of
from data_prep.shards.column_files import Columns, ColumnWriter, each_chunk
from data_prep.shards.manifest import KEPT, MATCHES, Manifest
from data_prep.shards.spans import Spans
from midtrain_common.files import read_json, read_json_of_folder, write_json

SCRATCH = "assembly"
"""The folder of all that is needed only until a build is finished."""
OWN_HASHES = "own-hashes"
"""The folder of the `own_hash` of earlier selections, which is asked for again after `SCRATCH` is gone."""
TOTALS = "totals.json"
OWN_HASH = "own_hash"
CONTENT_HASH = "content_hash"


@dataclass
class Totals:
    """The counts of some parts, which add up. Those by copy are keyed by its number as text, as in JSON."""

    sums: Counter[str] = field(default_factory=Counter)
    """`heldout_tokens`, and the parts' `documents`, `tokens`, `unknown` and `without_eod` before any drop."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Dropped documents by reason, those that steps dropped included."""
    benchmark_overlap: Counter[str] = field(default_factory=Counter)
    own_tokens: Counter[str] = field(default_factory=Counter)
    """By copy: the training tokens before later drops."""
    train_tokens: Counter[str] = field(default_factory=Counter)
    """By copy."""
    rows: Counter[str] = field(default_factory=Counter)
    """By copy: the documents in training shards, which for a part that is read in place include the skipped."""

    def add(self, other: "Totals") -> None:
        for name, counts in vars(other).items():
            vars(self)[name].update(counts)


@dataclass(frozen=True)
class Group:
    """The output of a `SelectTask`, and the place of that group in the source."""

    folder: Path
    totals: Totals
    first_document: int
    """The number of its first document through all parts of the source."""
    before: dict[str, list[int]]
    """For `own_tokens`, `train_tokens` and `rows`: how many lie before each copy of the group in the whole build."""

    def path(self, name: str, copy: int) -> Path:
        return self.folder / f"{copy}-{name}"


@dataclass(frozen=True)
class SelectTask:
    """Applies the drop lists to a group of parts. Positions and document numbers in its files count from its start."""

    output: Path
    selections: tuple[PartSelection, ...]

    def do(self) -> None:
        totals = Totals()
        with new_summed_folder(self.output) as folder:
            with ExitStack() as stack:
                writers: dict[str, Any] = {}

                def writer(name: str) -> Any:
                    if name not in writers:
                        file = ColumnWriter(folder / name) if name.endswith(".npz") else (folder / name).open("wb")
                        writers[name] = stack.enter_context(closing(file))
                    return writers[name]

                writers[LATER_DROPS] = stack.enter_context(later_drops_writer(folder / LATER_DROPS))
                for selection in self.selections:
                    self._add(selection, totals, writer)
            write_json(folder / TOTALS, vars(totals))

    def _add(self, selection: PartSelection, totals: Totals, writer: Callable[[str], Any]) -> None:
        columns = selection.columns()
        own = selection.without_later_drops().columns()
        writer(OWN_HASH).write(np.column_stack([own.hashes, own.train_copies.astype(np.uint64)]).tobytes())
        for copy, shard in enumerate(shard_documents(selection.part, columns)):
            writer(f"{copy}-{CONTENT_HASH}").write(shard.hashes[shard.lengths > 0].tobytes())
            totals.train_tokens[str(copy)] += int(shard.lengths.sum())
            totals.rows[str(copy)] += len(shard.lengths)
        self._add_positions(selection, columns, own, totals, writer)

        drops = selection.drops()
        is_own = ((own.train_copies > 0) | own.is_held_out).tolist()
        writer(LATER_DROPS)(
            totals.sums["documents"], {number: drop for number, drop in drops.items() if is_own[number]}
        )
        totals.dropped.update(drop["reason"] for drop in drops.values())
        for drop in drops.values():
            if drop["reason"] == "contaminated":
                totals.benchmark_overlap.update({hit["benchmark"] for hit in hits_of(drop)})
        summary = summary_of(selection.part)
        totals.dropped.update(summary["dropped"])
        totals.sums.update(
            documents=summary["documents"],
            tokens=summary["tokens"],
            unknown=summary["unknown"],
            without_eod=summary["without_eod"],
            heldout_tokens=int(selection.held_out_lengths(columns).sum()),
        )

    def _add_positions(
        self,
        selection: PartSelection,
        columns: SelectedColumns,
        own: SelectedColumns,
        totals: Totals,
        writer: Callable[[str], Any],
    ) -> None:
        """Records where the training tokens and the matches of scored text lie among the source positions."""
        labelled = list(labelled_documents([*selection.later_drop_lists, *selection.heldout_copies]))
        matched = np.array([number for number, _ in labelled], np.int64)
        labels = np.array([label for _, label in labelled], str)
        for copy in range(own.train_copies.max(initial=0)):
            starts, ends = own_extents(own, copy, totals.own_tokens[str(copy)])
            totals.own_tokens[str(copy)] = int(ends[-1])
            is_trained = columns.train_copies > copy
            writer(f"{copy}-{KEPT}").append(**vars(Spans.of(starts[is_trained], ends[is_trained])))
            if (has_copy := own.train_copies[matched] > copy).any():
                rows = matched[has_copy]
                documents = totals.sums["documents"] + rows
                writer(f"{copy}-{MATCHES}").append(
                    starts=starts[rows], ends=ends[rows], documents=documents, labels=labels[has_copy]
                )


def read_groups(folders: Sequence[Path]) -> list[Group]:
    all_totals = [
        Totals(**{name: Counter(counts) for name, counts in read_json_of_folder(folder / TOTALS).items()})
        for folder in folders
    ]
    copies = [str(copy) for copy in range(max(len(totals.own_tokens | totals.rows) for totals in all_totals) + 1)]
    before = {}
    for name in ("own_tokens", "train_tokens", "rows"):
        counts = np.array([[vars(totals)[name][copy] for totals in all_totals] for copy in copies])  # [copies, groups]
        before[name] = (np.cumsum(counts).reshape(counts.shape) - counts).T.tolist()
    first_documents = np.cumsum([0, *(totals.sums["documents"] for totals in all_totals)]).tolist()
    return [
        Group(folder, totals, first_documents[index], {name: table[index] for name, table in before.items()})
        for index, (folder, totals) in enumerate(zip(folders, all_totals, strict=True))
    ]


def in_training_order(groups: Sequence[Group], name: str) -> Iterator[tuple[Path, Group, int]]:
    """Yields the groups' files of this name, each with its group and its copy: all first copies, then all second."""
    for copy in range(len(groups[0].before["rows"])):
        for group in groups:
            has_copy = str(copy) in group.totals.own_tokens or str(copy) in group.totals.rows
            if has_copy and group.path(name, copy).is_file():
                yield verified(group.path(name, copy)), group, copy


@dataclass(frozen=True)
class JoinTask:
    """Makes some of the whole source's hashes and tables, each by one read of the groups' files for it."""

    output: Path
    names: tuple[str, ...]
    groups_folder: Path
    num_groups: int
    choice_bytes: bytes

    def do(self) -> None:
        groups = read_groups([self.groups_folder / f"{index:05d}" for index in range(self.num_groups)])
        with new_summed_folder(self.output) as folder:
            for name in self.names:
                if name == OWN_HASH:
                    paths = [verified(group.folder / OWN_HASH) for group in groups]
                    (folder / name).write_text(hash_of(paths, self.choice_bytes))
                elif name == CONTENT_HASH:
                    (folder / name).write_text(hash_of([path for path, _, _ in in_training_order(groups, name)]))
                else:
                    join_positions(groups, name, folder / name)


def hash_of(paths: Sequence[Path], opening: bytes = b"") -> str:
    """Returns the hash of the files' bytes, end to end. Stages are identified by it, so it can never change."""
    state = xxhash.xxh3_64(opening)
    for path in paths:
        for chunk in chunks_of(path):
            state.update(chunk)
    return state.hexdigest()


def join_positions(groups: Sequence[Group], name: str, path: Path) -> None:
    """Writes the source's `KEPT` or `MATCHES`."""
    none = np.empty(0, np.int64)
    empty: Columns = {"starts": none, "ends": none}
    if name == MATCHES:
        empty |= {"documents": none, "labels": np.empty(0, str)}
    with closing(ColumnWriter(path)) as table:
        table.append(**empty)
        for group_path, group, copy in in_training_order(groups, name):
            tokens_before = group.before["own_tokens"][copy]
            shifts = {"starts": tokens_before, "ends": tokens_before, "documents": group.first_document}
            for chunk in each_chunk(group_path):
                for column in shifts.keys() & chunk.keys():
                    chunk[column] += shifts[column]
                table.append(**chunk)


@dataclass(frozen=True)
class Outcome:
    """What a build of some selections holds. Its files are there until the scratch is removed."""

    folder: Path
    groups: list[Group]
    joined: dict[str, Path]
    """The results of the `JoinTask`s, by name."""

    @cached_property
    def own_hash(self) -> str:
        return verified(self.joined[OWN_HASH]).read_text()

    @cached_property
    def content_hash(self) -> str:
        return verified(self.joined[CONTENT_HASH]).read_text()

    @cached_property
    def totals(self) -> Totals:
        totals = Totals()
        for group in self.groups:
            totals.add(group.totals)
        return totals

    def describes(self, manifest: Manifest) -> bool:
        """Returns whether a manifest agrees in the fields that tell two builds of a source apart."""
        ours = (self.own_hash, self.content_hash, dict(self.totals.dropped), dict(self.totals.benchmark_overlap))
        return ours == (manifest.own_hash, manifest.content_hash, manifest.dropped, manifest.benchmark_overlap)


def outcome_of(selections: Sequence[PartSelection], folder: Path, run_pass: RunPass, label: str = "") -> Outcome:
    """Runs both passes, in a scratch folder within `folder`. `label` ends their labels."""
    scratch = folder / SCRATCH / selections_key(selections, folder)
    selects = [
        SelectTask(scratch / "groups" / f"{index:05d}", group) for index, group in enumerate(in_groups(selections))
    ]
    run_pass(selects, f"applying drops{label}")
    names = (OWN_HASH, CONTENT_HASH, KEPT, MATCHES)
    joins = [
        JoinTask(scratch / "joined" / share[0], share, scratch / "groups", len(selects), selections[0].choice_bytes)
        for share in ([(name,) for name in names] if len(selects) > 1 else [names])
    ]
    run_pass(joins, f"hashing documents{label}")
    joined = {name: task.output / name for task in joins for name in task.names}
    return Outcome(scratch, read_groups([task.output for task in selects]), joined)


@dataclass(frozen=True)
class KeepTask:
    """Copies a small result out of the scratch."""

    output: Path
    own_hash: str

    def do(self) -> None:
        write_json(self.output, {OWN_HASH: self.own_hash})


def own_hash(selections: Sequence[PartSelection], folder: Path, run_pass: RunPass) -> str:
    """Returns a manifest's `own_hash`: a hash of the source's own documents, and of which are held out."""
    own = [selection.without_later_drops() for selection in selections]
    path = folder / OWN_HASHES / f"{selections_key(own, folder)}.json"
    if not path.is_file():
        outcome = outcome_of(own, folder, run_pass, " within the source")
        run_pass([KeepTask(path, outcome.own_hash)], "keeping the hash")
    return read_json(path)[OWN_HASH]
