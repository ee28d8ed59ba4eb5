"""Building one source's shards under `data/SOURCE/`, doing only what is missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from data_prep.build import backups, integrity
from data_prep.build.assemble import Outcome, assemble
from data_prep.build.builds import Builds
from data_prep.build.matches import matches_in_source, scanned_matches_path
from data_prep.build.passes import PassRunner
from data_prep.build.protection import SEARCH_LABEL, ProtectedText, Scanners, held_out_documents, sft_items
from data_prep.build.selection import PartSelection, with_held_out_chosen
from data_prep.build.source_history import SourceHistory, dedup_name
from data_prep.decontamination import detector
from data_prep.decontamination.detector import Benchmarks, Scan, load_detector
from data_prep.dedup.candidates import SignatureTask
from data_prep.dedup.search import find_duplicates
from data_prep.heldout import copies
from data_prep.parts.part import Part, summary_of
from data_prep.parts.pipeline import needs_whole_source
from data_prep.parts.source_parts import SCRATCH, SourceParts, are_made, remove_scratch
from data_prep.read.inputs import InputFile
from data_prep.read.tasks import Map, Task, large_files, map_here
from data_prep.shards.checksums import Damaged
from data_prep.shards.dataset import load_arrays
from data_prep.shards.manifest import MATCHES, BenchmarkCoverage
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.files import digest, new_folder
from recipes.schema.sources import DataConfig, Source
from recipes.schema.steps.source_steps import step_name


class ReadPass(NamedTuple):
    """One pass of a build's first phase. Its tasks can be listed once the passes before it are done."""

    label: str
    list_tasks: Callable[["SourceBuild"], Sequence[Task]]
    makes_parts: bool = True
    """Whether it is left out once all parts exist."""


def read_passes(source: Source, inputs: Sequence[InputFile]) -> list[ReadPass]:
    """Returns the passes that read, tokenize and scan a source, in order. `SourceBuild` runs exactly these."""

    def spill_pass(step_index: int) -> ReadPass:
        label = f"before {step_name(source.steps[step_index])}"
        return ReadPass(label, lambda build: build.parts.spill_tasks(build.cache, step_index))

    passes = []
    if source.files and large_files(inputs):
        passes.append(ReadPass("cutting", lambda build: build.parts.split_file_tasks(build.cache)))
    passes += [spill_pass(index) for index, step in enumerate(source.steps) if needs_whole_source(step)]
    passes.append(ReadPass("reading", lambda build: build.parts.tokenize_tasks(build.cache)))
    passes.append(ReadPass("scanning", SourceBuild.scan_tasks, makes_parts=False))
    return passes


@dataclass(frozen=True)
class SourceBuild:
    """Makes a source's build under one recipe. A build's shards are never rewritten, so a started stage keeps its own.

    The first phase, which `protected` ends, reads, scans and deduplicates the source, and chooses its held-out
    documents. The second, which `run` ends, begins when every source has done that. It searches for their held-out
    documents and SFT data, and writes the shards. Both methods run whatever is missing; `read_share` and
    `search_share` let several machines do the heavy passes beforehand.
    """

    folder: Path
    source: Source
    tokenizer: Tokenizer
    data: DataConfig
    benchmarks: Benchmarks | None = None
    earlier_sources: tuple["SourceBuild", ...] = ()
    """The sources before this one in `dedup_across`."""
    peers: Callable[[], Sequence["SourceBuild"]] | None = None
    """Returns all of the recipe's sources, this one included."""
    is_sft_data: bool = False
    in_use: tuple[Path, ...] = ()
    """The builds of this source that started stages read."""
    may_write: bool = True

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def dedup(self) -> str:
        return self.source.dedup or self.data.dedup

    @property
    def _signature_method(self) -> str:
        """The dedup method against earlier sources, which applies even if `dedup` is `none`."""
        return "exact" if self.dedup == "exact" else "near"

    @property
    def indexes(self) -> Path:
        """The folder of the saved detectors and indexes that all sources are searched with."""
        return self.benchmarks.folder if self.benchmarks else self.folder.parent.with_name("benchmarks")

    @cached_property
    def parts(self) -> SourceParts:
        return SourceParts(self.folder, self.source, self.tokenizer)

    @cached_property
    def history(self) -> SourceHistory:
        earlier_parts = tuple(earlier.parts for earlier in self.earlier_sources)
        return SourceHistory(
            self.parts, self.data.holdout_tokens, self.dedup, earlier_parts, self.indexes, self.in_use, self.may_write
        )

    @property
    def cache(self) -> Path:
        """The folder of the parts that this build is made from."""
        return self.folder / self.history.caches.parts

    @property
    def builds(self) -> Builds:
        return Builds(self.folder)

    @cached_property
    def first_phase_key(self) -> str:
        """A digest of all that the first phase depends on."""
        method = dedup_name(self._signature_method)
        earlier_parts = [(earlier.name, earlier.cache.name, method) for earlier in self.earlier_sources]
        benchmarks_key = self.benchmarks.key if self.benchmarks else None
        sft_version = detector.VERSION if self.is_sft_data else None
        return digest(
            [self.history.definition, self.history.caches.to_json(), earlier_parts, benchmarks_key, sft_version]
        )

    @cached_property
    def _protected_peers(self) -> list["SourceBuild"]:
        """The sources whose held-out documents or SFT data this one is searched for."""
        peers = sorted(self.peers() if self.peers else [self], key=lambda peer: peer.name)
        return [peer for peer in peers if self.data.holdout_tokens != 0 or self._avoids_all_of(peer)]

    def _avoids_all_of(self, peer: "SourceBuild") -> bool:
        """Returns whether every document of `peer` is kept out of this source, as SFT data is."""
        return peer.is_sft_data and self.source.decontaminate and not self.is_sft_data

    @cached_property
    def key(self) -> str:
        """A digest of all that the build depends on."""
        peers = [(peer.name, peer.first_phase_key, self._avoids_all_of(peer)) for peer in self._protected_peers]
        return digest([self.first_phase_key, peers, copies.VERSION])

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
        return (self.shards / MATCHES).is_file() and not self.damage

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
            except Damaged:
                (self.shards / MATCHES).unlink()

    # The first phase.

    def read_share(self, map_tasks: Map, share: int, num_shares: int) -> bool:
        """Runs one machine's share of the `read_passes`, and stops at the first that other machines have not finished.

        Returns whether all of them are done. After every share has been run n times, the first n passes are.
        """
        return self.done or self._run_passes(self._read_passes, PassRunner(self.folder, map_tasks, share, num_shares))

    @property
    def _read_passes(self) -> list[ReadPass]:
        return read_passes(self.source, self.parts.inputs)

    def _run_passes(self, passes: Sequence[ReadPass], runner: PassRunner) -> bool:
        for read_pass in passes:
            if read_pass.makes_parts and are_made(self.cache):
                continue
            if not runner.run_share(read_pass.list_tasks(self), read_pass.label):
                return False
        return True

    def _make_parts(self, map_tasks: Map) -> list[Part]:
        passes = [read_pass for read_pass in self._read_passes if read_pass.makes_parts]
        self._run_passes(passes, PassRunner(self.folder, map_tasks))
        return self.parts.parts_in(self.cache)

    def _signature_tasks(self, parts: Sequence[Part], method: str) -> list[SignatureTask]:
        return [SignatureTask(part, method, self.name) for part in parts]

    def _benchmark_scans(self, parts: Sequence[Part]) -> list[Scan]:
        if not self.benchmarks:
            return []
        saved_detector = self.benchmarks.saved()
        return [Scan(part, saved_detector) for part in parts]

    def scan_tasks(self) -> list[Task]:
        """Returns the tasks that scan the parts for benchmark items, and that compute their signatures for dedup."""
        parts = self.parts.parts_in(self.cache)
        tasks: list[Task] = list(self._benchmark_scans(parts))
        needs_own_dedup = self.dedup != "none" and not self.history.kept_duplicate_lists(len(parts))
        if needs_own_dedup or self.name in self.data.dedup_across:
            tasks += self._signature_tasks(parts, self._signature_method)
        return tasks

    def _duplicates_within(self, parts: Sequence[Part], runner: PassRunner) -> list[Path]:
        """Returns each part's drop list of duplicates within the source, or no lists without dedup."""
        if kept_lists := self.history.kept_duplicate_lists(len(parts)):
            return kept_lists
        if self.dedup == "none":
            return []
        signatures = self._signature_tasks(parts, self._signature_method)
        return find_duplicates([], signatures, self.cache / self.history.newest_caches.copies, runner.run_all)

    def _duplicates_across(self, parts: Sequence[Part], runner: PassRunner) -> list[Path]:
        """Returns each part's drop list of duplicates in earlier sources, or no lists if there are no such sources."""
        if not self.earlier_sources:
            return []
        method = self._signature_method
        earlier_signatures = []
        for earlier in self.earlier_sources:
            earlier_signatures += earlier._signature_tasks(earlier._make_parts(runner.map_tasks), method)
        runner.run_all(earlier_signatures, "scanning")
        key = digest([(earlier.name, earlier.cache.name) for earlier in self.earlier_sources])
        folder = self.cache / f"across-{dedup_name(method)}-{key}"
        return find_duplicates(earlier_signatures, self._signature_tasks(parts, method), folder, runner.run_all)

    def _first_phase(self, map_tasks: Map) -> list[PartSelection]:
        """Runs what is missing of the first phase, and returns each part's selection so far."""
        runner = PassRunner(self.folder, map_tasks)
        self._run_passes(self._read_passes, runner)
        remove_scratch(self.cache)
        self.history.record_contents(runner.run_all)
        parts = self.parts.parts_in(self.cache)
        within = self._duplicates_within(parts, runner)
        contaminated = [scan.output for scan in self._benchmark_scans(parts)]
        across = self._duplicates_across(parts, runner)
        selections = [
            PartSelection(
                part,
                duplicates_within=(within[index],) if within else (),
                later_drop_lists=tuple(lists[index] for lists in (contaminated, across) if lists),
            )
            for index, part in enumerate(parts)
        ]
        return self.history.as_stages_began(with_held_out_chosen(selections, self.data.holdout_tokens))

    def protected(self, map_tasks: Map) -> ProtectedText:
        """Ends the first phase, and returns the text of this source that the others are searched for."""
        path = self.folder / "protected" / f"{self.first_phase_key}.json"
        if path.is_file():
            saved = ProtectedText.load(path)
            if not saved.sft_detector or detector.is_loadable(self.indexes / saved.sft_detector):
                return saved
        selections = self._first_phase(map_tasks)
        sft_detector = None
        if self.is_sft_data:
            items = sft_items(self.name, [selection.part for selection in selections])
            sft_detector = Benchmarks(items, None, self.indexes).saved().name
        protected = ProtectedText(held_out_documents(self.name, selections), sft_detector)
        protected.save(path)
        return protected

    # The second phase.

    def _scanners(self, map_tasks: Map) -> Scanners:
        held_out = []
        detectors = []
        for peer in self._protected_peers:
            protected = peer.protected(map_tasks)
            held_out += protected.held_out
            if protected.sft_detector and self._avoids_all_of(peer):
                detectors.append(self.indexes / protected.sft_detector)
        return Scanners(tuple(detectors), copies.saved_index(held_out, self.indexes) if held_out else None)

    def search_share(self, map_tasks: Map, share: int, num_shares: int) -> bool:
        """Runs one machine's share of the search for held-out and SFT text. Returns whether that pass is done."""
        if self._is_built:
            return True
        runner = PassRunner(self.folder, map_tasks, share, num_shares)
        if not self._run_passes(self._read_passes, runner):
            return False
        search_tasks = self._scanners(map_tasks).search_tasks(self.parts.parts_in(self.cache))
        return runner.run_share(search_tasks, SEARCH_LABEL)

    def run(self, map_tasks: Map = map_here) -> Path:
        """Runs all that is missing, and returns the folder of the build."""
        if not self._is_built:
            self.builds.refer(self.key, self._second_phase(map_tasks))
        for build in self._restorable_builds():
            self._restore(build, map_tasks)
        self.builds.point_at(self.shards, self.source)
        return self.shards

    def _second_phase(self, map_tasks: Map) -> Path:
        """Returns the folder of the recipe's build: an earlier one with just the same documents, or else a new one."""
        runner = PassRunner(self.folder, map_tasks)
        selections = self._first_phase(map_tasks)
        scanners = self._scanners(map_tasks)
        parts = [selection.part for selection in selections]
        drop_lists = scanners.search(parts, sum(summary_of(part)["documents"] for part in parts), runner.run_all)
        selections = [
            replace(selection, later_drop_lists=selection.later_drop_lists + items, heldout_copies=heldout_copies)
            for selection, (items, heldout_copies) in zip(selections, drop_lists, strict=True)
        ]
        if self.benchmarks:
            scanners = replace(scanners, detectors=(self.benchmarks.saved(), *scanners.detectors))
        benchmarks: dict[str, BenchmarkCoverage] = {}
        for path in scanners.detectors:
            benchmarks |= load_detector(path).benchmark_coverage()
        outcome = Outcome.of(selections)
        self.history.upgrade_released_builds(selections, outcome, benchmarks)
        build = self._reusable_build(outcome, benchmarks) or self.builds.unused_folder(self.key)
        for earlier in self.history.incomparable_builds(outcome.own_hash):
            matches = scanners.matches_in(earlier, self.tokenizer.file, runner.run_all)
            matches.save(scanned_matches_path(earlier.folder, build))
        if build.is_dir():
            matches_in_source(selections).save(build / MATCHES)
        else:
            self._write_build(build, selections, benchmarks, map_tasks)
        return build

    def _reusable_build(self, outcome: Outcome, benchmarks: dict[str, BenchmarkCoverage]) -> Path | None:
        """Returns a sound build whose manifest would be the new one's. One that is in use is preferred."""
        reusable = [
            build
            for build, manifest in self.builds.sound()
            if outcome.describes(manifest)
            and item_counts(manifest.benchmarks) == item_counts(benchmarks)
            and self.history.made_from(build) == self.history.caches
        ]
        return min(reusable, key=lambda build: build not in self.in_use, default=None)

    def _write_build(
        self, build: Path, selections: list[PartSelection], benchmarks: dict[str, BenchmarkCoverage], map_tasks: Map
    ) -> None:
        origin = {"benchmarks": benchmarks, "definition": self.history.definition, "made_from": self.history.caches}
        with new_folder(build) as tmp_dir:
            manifest = assemble(selections, tmp_dir, self.tokenizer.fingerprint, map_tasks).model_copy(update=origin)
            integrity.seal(tmp_dir, manifest)
            backups.back_up(build, manifest, backups.later_drops_of(selections))

    def _restore(self, damaged: Path, map_tasks: Map) -> None:
        """Writes a sound copy of an earlier build, with that build's drops and not the recipe's."""
        manifest = integrity.readable_manifest(damaged)
        assert manifest
        selections = backups.selections_of(damaged, manifest, self._first_phase(map_tasks), self.cache / SCRATCH)
        if selections:
            self._write_build(self.builds.unused_folder(damaged.name), selections, manifest.benchmarks, map_tasks)
        remove_scratch(self.cache)


def item_counts(benchmarks: dict[str, BenchmarkCoverage]) -> dict[str, int]:
    return {name: coverage.items for name, coverage in benchmarks.items()}
