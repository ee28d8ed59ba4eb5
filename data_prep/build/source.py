"""Building one source's shards under `data/SOURCE/`, doing only what is missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from data_prep.assembly.assemble import Assembly, remove_scratch
from data_prep.assembly.outcome import Outcome
from data_prep.assembly.selection import PartSelection
from data_prep.build import backups, integrity
from data_prep.build.builds import Builds
from data_prep.build.finish import finish_build
from data_prep.build.first_half import FirstHalf, OwnDocuments
from data_prep.build.matches import scanned_matches_path
from data_prep.build.passes import PassRunner, PassUnfinished, Phase
from data_prep.build.protection import ProtectedText, Scanners
from data_prep.decontamination.benchmarks import benchmark_coverage
from data_prep.dedup.kept_ids import KeptIds
from data_prep.heldout import search as held_out_search
from data_prep.heldout.same_prompts import find_same_prompts
from data_prep.parts import prepared_part
from data_prep.parts.part_list import PartList
from data_prep.read.formats.rows import BAD_LINE
from data_prep.read.tasks import Map, RunPass, map_here
from data_prep.shards.dataset import load_arrays
from data_prep.shards.manifest import MATCHES, BenchmarkCoverage, Manifest
from midtrain_common.errors import Damaged
from midtrain_common.faults import is_passing
from midtrain_common.files import digest, read_json, write_json


@dataclass(frozen=True)
class SourceBuild(FirstHalf):
    """Makes a source's build under one recipe. A build's shards are never rewritten, so a started stage keeps its own.

    The first half reads, scans and deduplicates the source, and chooses its held-out documents. The second begins when
    every source has done that. It searches for their held-out documents and SFT data, and writes the shards. All work
    is in passes. `end_first_half` and `run` do whatever is missing; `run_share` lets many machines do it beforehand.
    """

    peers: Callable[[], Sequence["SourceBuild"]] | None = None
    """Returns all of the recipe's sources, this one included."""
    is_mixed: bool = False
    """Whether a stage that is no probe trains on it."""

    @property
    def builds(self) -> Builds:
        return Builds(self.folder)

    @cached_property
    def _protected_peers(self) -> list["SourceBuild"]:
        """The sources whose held-out documents or SFT data this one is searched for."""
        peers = sorted(self.peers() if self.peers else [self], key=lambda peer: peer.name)
        return [peer for peer in peers if peer._holds_out or self._avoids_all_of(peer)]

    def _avoids_all_of(self, peer: "SourceBuild") -> bool:
        """Returns whether every document of `peer` is kept out of this source, as a probe's data is."""
        # Between two SFT sources of plain text it never is, as in the first release, whose builds must stay valid.
        is_mid_trained = not self.is_sft_data or (self.is_mixed and peer.source.shape != "text")
        return peer.is_sft_data and self.source.decontaminate and is_mid_trained

    @cached_property
    def key(self) -> str:
        """A digest of all that the build depends on."""
        peers = [(peer.name, peer.first_half_key, self._avoids_all_of(peer)) for peer in self._protected_peers]
        return digest([self.first_half_key, peers, held_out_search.VERSION])

    @property
    def shards(self) -> Path:
        """The folder of the recipe's build. It need not exist."""
        return self.builds.of(self.key)

    @property
    def damage(self) -> str | None:
        """A sentence on what is known to be wrong with the recipe's build."""
        return integrity.known_damage(self.shards) if self.shards.is_dir() else None

    @property
    def _is_built(self) -> bool:
        if not (self.shards / MATCHES).is_file() or self.damage:
            return False
        # `max_bad_lines` is in no key, so that raising it redoes nothing. It may have been lowered.
        bad_lines = Manifest.read(self.shards).dropped.get(BAD_LINE, 0) if self.source.files else 0
        return bad_lines <= self.source.max_bad_lines

    @property
    def done(self) -> bool:
        """Whether the recipe's build is there and sound, and no earlier build in use waits to be made again."""
        return self._is_built and not self._restorable_builds()

    def _restorable_builds(self) -> list[Path]:
        earlier_builds = [build for build in self.in_use if build != self.shards]
        if not earlier_builds or not (manifest := integrity.readable_manifest(self.shards)):
            return []
        return [build for build in earlier_builds if backups.can_be_restored(build, manifest.own_hash)]

    def damaged_builds(self) -> dict[Path, str]:
        """Returns the damaged builds that `run` will make again, each with a sentence on its damage."""
        builds = [self.shards] if self.damage else []
        builds += self._restorable_builds()
        return {build: damage for build in builds if (damage := integrity.known_damage(build))}

    def verify(self) -> None:
        """Looks for damage in the builds that stages read or will read, and records it."""
        for build in {self.shards, *self.in_use}:
            integrity.verify(build)
        if self._is_built:
            try:
                load_arrays(self.shards / MATCHES)
            except Damaged as error:
                if is_passing(error):
                    raise
                (self.shards / MATCHES).unlink()

    def run_share(self, phase: Phase, map_tasks: Map, share: int, num_shares: int) -> bool:
        """Runs one machine's share of the first unfinished pass up to a phase's end. Returns whether all are done.

        After every share has been run n times, the first n passes are done.
        """
        if self._is_built:
            return True
        runner = self._runner(map_tasks, share, num_shares)
        try:
            if phase == "read":
                self._read(runner)
            elif phase == "dedup":
                self._first_half(runner)
            elif phase == "match":
                self._search(self._first_half(runner), runner)
            else:
                self._write(self._first_half(runner), runner)
        except PassUnfinished:
            return False
        return True

    def _protected(self, map_tasks: Map) -> ProtectedText:
        """Returns the text of this source that the others are searched for."""
        saved = self._saved_protected()
        if saved and (not saved.sft_index or (self.indexes / saved.sft_index).is_dir()):
            return saved
        self._first_half(self._runner(map_tasks))
        return ProtectedText.load(self._protected_path)

    def _protected_origins(self) -> dict[str, str | None]:
        """Returns the `made_from` of each peer with steps, which may give other text when its parts are made again."""
        saved = {peer.name: peer._saved_protected() for peer in self._protected_peers if peer.source.steps}
        return {name: text.made_from for name, text in saved.items() if text}

    @property
    def _searched_path(self) -> Path:
        """The record of the `_protected_origins` that the recipe's build was searched for."""
        return self.folder / "protected" / f"searched-{self.key}.json"

    def _has_missed_protected_text(self) -> bool:
        """Returns whether a peer protects other text now than when this source was searched, under the same key."""
        searched = read_json(self._searched_path) if self._searched_path.is_file() else {}
        return bool(searched) and not self._protected_origins().items() <= searched.items()

    def _scanners(self, protected: Callable[["SourceBuild"], ProtectedText], run_pass: RunPass) -> Scanners:
        held_out = []
        indexes = []
        for peer in self._protected_peers:
            text = protected(peer)
            held_out += text.held_out
            if text.sft_index and self._avoids_all_of(peer):
                indexes.append(self.indexes / text.sft_index)
        if not held_out:
            return Scanners(tuple(indexes))
        indexing = held_out_search.IndexTask(tuple(held_out), self.indexes)
        run_pass([indexing], "indexing held-out text")
        return Scanners(tuple(indexes), indexing.output)

    def indexes_used(self) -> set[Path]:
        """Returns the indexes that a finished build was searched with, and that of its own SFT data. It only reads."""

        def saved(peer: SourceBuild) -> ProtectedText:
            return peer._saved_protected() or ProtectedText([])

        scanners = self._scanners(saved, lambda _tasks, _label: None)
        sft_index = saved(self).sft_index
        paths = [self.benchmarks.index if self.benchmarks else None, self.indexes / sft_index if sft_index else None]
        return {path for path in (*paths, *scanners.indexes, scanners.held_out_index) if path}

    def _search(self, own: OwnDocuments, runner: PassRunner) -> tuple[list[PartSelection], Scanners]:
        """Searches the source for protected text. Returns the final selections, and all that it was searched with."""
        scanners = self._scanners(lambda peer: peer._protected(runner.map_tasks), runner)
        drop_lists = scanners.search(own.parts.parts, sum(own.parts.documents), own.parts.folder, runner)
        selections = [
            replace(selection, later_drop_lists=selection.later_drop_lists + items, heldout_copies=heldout_copies)
            for selection, (items, heldout_copies) in zip(own.selections, drop_lists, strict=True)
        ]
        if self.source.shape in ("pairs", "problems") and scanners.held_out_index:
            held_out = (each for peer in self._protected_peers for each in peer._protected(runner.map_tasks).held_out)
            folder = own.parts.folder / scanners.held_out_index.stem
            selections = [
                replace(selection, heldout_copies=(*selection.heldout_copies, path))
                for selection, path in zip(
                    selections, find_same_prompts(own.parts.parts, held_out, folder, runner), strict=True
                )
            ]
        if self.benchmarks:
            scanners = replace(scanners, indexes=(self.benchmarks.index, *scanners.indexes))
        return selections, scanners

    def _kept_ids(self, own: OwnDocuments, runner: PassRunner) -> KeptIds:
        lists = []
        for source in (*self.earlier_sources, self):
            parts = source.parts.make(source.cache, runner)
            within, across, _ = source._duplicates(parts, runner)
            lists += [[each[index] for each in (within, across) if each] for index in range(len(parts.parts))]
        return KeptIds(own.searches[-1], lists)

    def _write(self, own: OwnDocuments, runner: PassRunner) -> tuple[Assembly, Scanners]:
        """Writes the shards that the source's store lacks, unless an earlier build may do for the recipe."""
        selections, scanners = self._search(own, runner)
        if self.earlier_sources:
            id_lists = self._kept_ids(own, runner).drop_lists(runner)
            selections = [
                replace(selection, later_drop_lists=(*selection.later_drop_lists, path))
                for selection, path in zip(selections, id_lists, strict=True)
            ]
        assembly = self._assembly(selections, own.parts, runner)
        outcome = assembly.outcome
        # Whether a released build will do is known once the serial job has upgraded it.
        is_released = any(self.builds.sound(lambda _, each: not each.has_checksums and outcome.describes(each)))
        if not is_released and not self._reusable_build(outcome, coverage_of(scanners)):
            assembly.write()
        return assembly, scanners

    def _assembly(self, selections: list[PartSelection], parts: PartList, runner: PassRunner) -> Assembly:
        remake = partial(self.parts.tasks_that_make, run_pass=runner)
        return Assembly(selections, self.folder, parts.folder, self.tokenizer.fingerprint, runner, remake)

    def run(self, map_tasks: Map = map_here) -> Path:
        """Runs all that is missing, and returns the folder of the build."""
        if not self._is_built or self._has_missed_protected_text():
            self.builds.refer(self.key, self._second_half(map_tasks))
            if origins := self._protected_origins():
                write_json(self._searched_path, origins)
        for build in self._restorable_builds():
            self._restore(build, map_tasks)
        if parts := self.parts.finished(self.cache):
            remove_scratch(parts.folder)
            self.parts.remove_scratch(self.cache)
        self.builds.point_at(self.shards, self.source)
        return self.shards

    def _second_half(self, map_tasks: Map) -> Path:
        """Returns the folder of the recipe's build: an earlier one with just the same documents, or else a new one."""
        runner = self._runner(map_tasks)
        own = self.end_first_half(map_tasks)
        assembly, scanners = self._write(own, runner)
        if self.earlier_sources:
            self._kept_ids(own, runner).remove_scratch()
        benchmarks = coverage_of(scanners)
        outcome = assembly.outcome
        self.history.upgrade_released_builds(assembly.selections, outcome, benchmarks)
        build = self._reusable_build(outcome, benchmarks) or self.builds.unused_folder(self.key)
        for earlier in self.history.incomparable_builds(outcome.own_hash):
            matches = scanners.matches_in(earlier, self.tokenizer.file, runner)
            matches.save(scanned_matches_path(earlier.folder, build))
        if build.is_dir():
            assembly.save_matches(build)
        else:
            self._write_build(build, assembly, benchmarks)
        return build

    def _reusable_build(self, outcome: Outcome, benchmarks: dict[str, BenchmarkCoverage]) -> Path | None:
        """Returns a sound build whose manifest would be the new one's. One that is in use is preferred."""
        reusable = [
            build
            for build, manifest in self.builds.sound(lambda _, manifest: outcome.describes(manifest))
            if item_counts(manifest.benchmarks) == item_counts(benchmarks)
            and self.history.made_from(build) == self.history.caches
        ]
        return min(reusable, key=lambda build: build not in self.in_use, default=None)

    def _write_build(self, build: Path, assembly: Assembly, benchmarks: dict[str, BenchmarkCoverage]) -> None:
        origin = {"benchmarks": benchmarks, "definition": self.history.definition, "made_from": self.history.caches}
        finish_build(assembly, build, lambda draft: prepared_part.inherit(draft.model_copy(update=origin), self.source))

    def _restore(self, damaged: Path, map_tasks: Map) -> None:
        """Mends an earlier build, or writes a sound copy of it, with that build's drops and not the recipe's."""
        manifest = integrity.readable_manifest(damaged)
        assert manifest
        runner = self._runner(map_tasks)
        own = self.end_first_half(map_tasks)
        if selections := backups.selections_of(damaged, manifest, own.selections, own.parts, runner):
            assembly = self._assembly(selections, own.parts, runner)
            assembly.write()
            if integrity.known_damage(damaged):
                self._write_build(self.builds.unused_folder(damaged.name), assembly, manifest.benchmarks)


def coverage_of(scanners: Scanners) -> dict[str, BenchmarkCoverage]:
    """Returns the benchmarks that a source is searched for."""
    return {name: coverage for index in scanners.indexes for name, coverage in benchmark_coverage(index).items()}


def item_counts(benchmarks: dict[str, BenchmarkCoverage]) -> dict[str, int]:
    return {name: coverage.items for name, coverage in benchmarks.items()}
