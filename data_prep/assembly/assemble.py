"""Assembling a build: from a source's selected documents to its shards, its tables and its manifest.

After the two passes of its `Outcome`, one pass writes each part's shards, and one sums up groups of parts. What is left
for the serial job reads one file for each group.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_prep.assembly import prefixes
from data_prep.assembly.outcome import SCRATCH, Group, Outcome, outcome_of
from data_prep.assembly.part_shards import Destination, PartWriter
from data_prep.assembly.selection import GROUP_PARTS, PartSelection, in_groups, shard_documents
from data_prep.assembly.stats import SourceStats, distribution
from data_prep.assembly.store import Stamp, link_or_copy
from data_prep.assembly.summed_folders import new_summed_folder, verified
from data_prep.parts.part import TOKENS, Part, columns_of, names_of, step_drops
from data_prep.parts.token_store import PartTokens, TokensLost
from data_prep.read.tasks import RunPass, Task
from data_prep.shards.blocks import block_openers, save_blocks
from data_prep.shards.column_files import Columns, ColumnWriter, each_chunk
from data_prep.shards.indexed_dataset import token_type
from data_prep.shards.manifest import BLOCKS, DROPPED, DROPPED_COUNTS, KEPT, MATCHES, STORE, Manifest, RepeatedPrefix
from data_prep.tokenization.tokenizer import refuse_unknown, shared_tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import (
    Json,
    json_bytes,
    read_json,
    read_json_of_folder,
    remove_folder,
    sync,
    write_bytes,
    write_json,
)

MAX_WRITE_TASKS = 4000
"""A source of more parts gives a task several, so that there are few outputs to list and to remove."""
GATHERED = "gathered.json"


def num_choice_passes(num_parts: int) -> int:
    """Returns how many passes of more than one task the held-out choice and a call of `own_hash` have."""
    return 3 * (num_parts > GROUP_PARTS)


def num_passes(num_parts: int) -> int:
    """Returns how many passes of more than one task `Assembly.write` has, those of its outcome included."""
    return (num_parts > 1) + 3 * (num_parts > GROUP_PARTS)


@dataclass(frozen=True)
class WriteShardsTask:
    """Writes the shards of some parts. Its output says what they are, unless it is marked in `lost`."""

    output: Path
    selections: tuple[PartSelection, ...]
    first_part: int
    destination: Destination
    lost: Path
    """The folder in which it leaves a file for each part whose tokens it cannot get, named by the part's index."""
    remakes: tuple[Any, ...] = ()
    """For each part, None or a task that makes it again from the input."""

    def do(self) -> None:
        stats = SourceStats()
        parts = []
        self.output.parent.mkdir(parents=True, exist_ok=True)
        for row, selection in enumerate(self.selections):
            with tempfile.TemporaryDirectory(dir=self.output.parent, prefix=".") as scratch:
                writer = PartWriter(selection, self.first_part + row, self.destination, Path(scratch))
                if self.remakes and self.remakes[row]:
                    replace(self.remakes[row], output=Path(scratch, "part")).do()
                    writer.remade = Path(scratch, "part", TOKENS)
                try:
                    parts.append(vars(writer.write(stats)))
                except TokensLost as error:
                    if self.remakes:
                        advice = f"Nor does the input give them any more. Delete {selection.part.output} and run again."
                        raise MidtrainError(f"{error} {advice}") from None
                    write_bytes(self.lost / str(writer.index), b"")
        write_bytes(self.output, json_bytes({"parts": parts, "stats": stats.to_json()}, indent=None))


@dataclass(frozen=True)
class GatherTask:
    """Sums up what was written of a group of parts, finds where its blocks start, and counts the repeated prefix."""

    output: Path
    selections: tuple[PartSelection, ...]
    written: tuple[Path, ...]
    """The outputs of the group's `WriteShardsTask`s."""
    group: Group
    destination: Destination
    source_documents: int
    train_tokens: int

    def do(self) -> None:
        stats = SourceStats()
        parts = []
        for path in self.written:
            content = read_json(path)
            parts += content["parts"]
            stats.add_json(content["stats"])
        with new_summed_folder(self.output) as folder:
            for copy in range(len(self.group.totals.rows)):
                with closing(ColumnWriter(folder / f"{copy}-{BLOCKS}")) as table:
                    for openers in self._block_openers(copy):
                        table.append(**openers)
            gathered = {"parts": parts, "stats": stats.to_json(), "prefix": self._prefix()}
            (folder / GATHERED).write_bytes(json_bytes(gathered, indent=None))

    def _block_openers(self, copy: int) -> Iterator[Columns]:
        def shards() -> Iterator:
            first_original = copy * self.source_documents + self.group.first_document
            for selection in self.selections:
                columns = selection.columns()
                yield from list(shard_documents(selection.part, columns, first_original))[copy : copy + 1]
                first_original += len(columns.hashes)

        before = self.group.before
        return block_openers(shards(), self.train_tokens, before["train_tokens"][copy], before["rows"][copy])

    def _prefix(self) -> Json | None:
        prefix = prefixes.likeliest_prefix(self.destination.samples, self.destination.source_tokens)
        if prefix is None:
            return None
        documents = 0
        for selection in self.selections:
            tokens = PartTokens(selection.part, columns_of(selection.part), self.destination.store)
            documents += tokens.count_starting_with(np.flatnonzero(selection.columns().train_copies), prefix)
        tokenizer = shared_tokenizer(self.selections[0].part.tokenizer)
        ids = prefix[len(tokenizer.opening) :][: prefixes.TEXT_CHARACTERS].tolist()
        text = tokenizer.codec.decode(ids)[: prefixes.TEXT_CHARACTERS]
        return {"documents": documents, "tokens": len(prefix), "text": text}


class Draft(NamedTuple):
    """A build that lacks only its seal."""

    folder: Path
    manifest: Manifest
    """Without `benchmarks`, `definition` and `made_from`."""
    stamps: dict[str, Stamp]
    """Of the files that tasks wrote, by path from the build's folder."""
    linked: list[str]


@dataclass(frozen=True)
class Assembly:
    """The making of one build. `outcome` and `write` only run passes. The other methods are for the serial job."""

    selections: Sequence[PartSelection]
    source_folder: Path
    folder: Path
    """The folder in which its scratch lies."""
    tokenizer_fingerprint: str
    run_pass: RunPass
    remake: Callable[[Sequence[Part]], Sequence[Task]]
    """Returns, for each of some parts, a task that is a dataclass and makes the part again from the input."""

    @cached_property
    def outcome(self) -> Outcome:
        return outcome_of(self.selections, self.folder, self.run_pass)

    @property
    def _work(self) -> Path:
        """The folder of the outputs of `write`. They say what is in the unfinished build, so they go before it does."""
        return self.outcome.folder / "work"

    @property
    def _destination(self) -> Destination:
        return Destination(
            self.source_folder / STORE,
            self.outcome.folder / "build",
            self._work / "samples",
            self.tokenizer_fingerprint,
            self.outcome.totals.train_tokens["0"],
        )

    def write(self) -> list[Path]:
        """Writes the shards that the store lacks, and returns the outputs of the `GatherTask`s."""
        totals = self.outcome.totals
        refuse_unknown(totals.sums["unknown"], totals.sums["tokens"])
        if not totals.train_tokens.total():
            raise MidtrainError(self._why_empty())
        written = self._write_shards()
        destination = self._destination
        tasks = [
            GatherTask(
                self._work / "gathered" / f"{index:05d}",
                selections,
                tuple(dict.fromkeys(written[index * GROUP_PARTS : (index + 1) * GROUP_PARTS])),
                group,
                destination,
                totals.sums["documents"],
                totals.train_tokens.total(),
            )
            for index, (selections, group) in enumerate(
                zip(in_groups(self.selections), self.outcome.groups, strict=True)
            )
        ]
        self.run_pass(tasks, "summing up")
        return [task.output for task in tasks]

    def _write_shards(self) -> list[Path]:
        """Returns, for each part, the output of the task that wrote its shards."""
        # A power of two, so that no task has parts of two groups.
        size = min(1 << (len(self.selections) // MAX_WRITE_TASKS).bit_length(), GROUP_PARTS)
        destination, folder, lost = self._destination, self._work / "written", self._work / "lost"
        tasks = [
            WriteShardsTask(
                folder / f"{first:05d}", tuple(self.selections[first : first + size]), first, destination, lost
            )
            for first in range(0, len(self.selections), size)
        ]
        self.run_pass(tasks, "writing shards")
        if lost_parts := sorted(int(path.name) for path in lost.glob("[0-9]*")):
            remakes = self.remake([self.selections[index].part for index in lost_parts])
            by_part = dict(zip(lost_parts, remakes, strict=True))
            again = sorted({index // size for index in lost_parts})
            for row in again:
                of_task = tuple(map(by_part.get, range(row * size, (row + 1) * size)))
                tasks[row] = replace(tasks[row], output=folder / f"{row * size:05d}-again", remakes=of_task)
            self.run_pass([tasks[row] for row in again], "tokenizing again")
        return [task.output for task in tasks for _ in task.selections]

    def _why_empty(self) -> str:
        """Returns the end of the error for a source with no training document."""
        dropped = self.outcome.totals.dropped
        if not dropped:
            return "its files hold no documents."
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        first = next(filter(None, map(first_drop, self.selections)))
        return f"no document is left; dropped: {reasons}. The first, {first['place']}: {first['evidence']}"

    def save_matches(self, build: Path) -> None:
        """Gives a build of the same documents the matches of these selections."""
        draft = self.outcome.folder / MATCHES
        link_or_copy(verified(self.outcome.joined[MATCHES]), draft)
        draft.replace(build / MATCHES)

    def draft(self) -> Draft:
        """Writes the build's tables, and returns it as it then is."""
        outputs = self.write()
        folder = self._destination.build
        (folder / DROPPED).mkdir(parents=True, exist_ok=True)
        totals = self.outcome.totals
        openers = (
            chunk
            for copy in range(len(totals.rows))
            for output, group in zip(outputs, self.outcome.groups, strict=True)
            if str(copy) in group.totals.rows
            for chunk in each_chunk(verified(output / f"{copy}-{BLOCKS}"))
        )
        save_blocks(openers, totals.train_tokens.total(), totals.rows.total(), folder / BLOCKS)
        sync(folder / BLOCKS)
        for name in (KEPT, MATCHES):
            link_or_copy(verified(self.outcome.joined[name]), folder / name)

        stats = SourceStats()
        parts = []
        prefix_counts = []
        for gathered in (read_json_of_folder(output / GATHERED) for output in outputs):
            parts += gathered["parts"]
            stats.add_json(gathered["stats"])
            prefix_counts += [gathered["prefix"]] if gathered["prefix"] else []
        write_json(
            folder / DROPPED_COUNTS, {name: counts for part in parts for name, counts in part["dropped"].items()}
        )
        stamps = {name: stamp for part in parts for name, stamp in part["stamps"].items()}
        linked = [name for part in parts for name in part["linked"]]
        return Draft(folder, self._manifest(parts, stats, prefix_counts), stamps, linked)

    def publish(self, build: Path) -> None:
        """Gives the sealed draft its name."""
        folder = self._destination.build
        self._work.rename(Path(tempfile.mkdtemp(dir=self.outcome.folder), "used"))
        for path in (self.source_folder / STORE, folder / DROPPED, folder):
            sync(path)
        folder.rename(build)
        sync(build.parent)

    def _manifest(self, parts: list[Json], stats: SourceStats, prefix_counts: list[Json]) -> Manifest:
        totals = self.outcome.totals
        pieces = [piece for part in parts for piece in part["train"]]
        train = sorted((copy, index, *shard) for index, piece in enumerate(pieces) for copy, *shard in piece)
        first = self.selections[0].part
        repeated_prefix = None
        if prefix_counts:
            counted = prefix_counts[0] | {"documents": sum(counts["documents"] for counts in prefix_counts)}
            share = counted["documents"] * counted["tokens"] / totals.train_tokens["0"]
            if share >= prefixes.MIN_SHARE:
                repeated_prefix = RepeatedPrefix(share=round(share, 4), **counted)
        return Manifest(
            documents_in=stats.lengths.total() + totals.dropped.total(),
            documents_kept=stats.lengths.total(),
            dropped=dict(totals.dropped),
            documents_without_eod=totals.sums["without_eod"],
            tokens=totals.train_tokens.total() + totals.sums["heldout_tokens"],
            heldout_tokens=totals.sums["heldout_tokens"],
            has_prompts=any(part["has_prompts"] for part in parts),
            has_checksums=True,
            unknown_tokens=totals.sums["unknown"],
            train_tokens=totals.train_tokens.total(),
            content_hash=self.outcome.content_hash,
            own_hash=self.outcome.own_hash,
            tokenizer=self.tokenizer_fingerprint,
            length=distribution(stats.lengths),
            quality=distribution(stats.qualities),
            languages=dict(stats.languages.most_common()),
            tiers=dict(stats.tiers.most_common()),
            edits=dict(stats.edits),
            benchmark_overlap=dict(totals.benchmark_overlap),
            train_documents=[documents for *_, documents in train],
            train=[prefix for _, _, prefix, _ in train],
            copy_of=[index for copy, index, *_ in train if copy],
            heldout=[prefix for part in parts for prefix in part["heldout"]],
            benchmarks={},
            token_type=token_type(shared_tokenizer(first.tokenizer).size).name if first.IS_READ_IN_PLACE else None,
            repeated_prefix=repeated_prefix,
        )


def first_drop(selection: PartSelection) -> Json | None:
    """Returns the place and the evidence of the first document that a part lists as dropped."""
    if row := next(step_drops(selection.part), None):
        return row
    if drops := selection.drops():
        return {**names_of(selection.part, [min(drops)])[min(drops)], **drops[min(drops)]}
    return None


def remove_scratch(folder: Path) -> None:
    """Deletes what the outcomes and assemblies in `folder` have left."""
    remove_folder(folder / SCRATCH)
