"""Building one source's folder under `data/`, doing only what is missing."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from data_prep.build import integrity
from data_prep.build.assemble import assemble, outcome
from data_prep.build.builds import Builds
from data_prep.build.earlier_splits import holding_out
from data_prep.build.matches import MATCHES, matches_in_source, scanned_matches_path
from data_prep.build.passes import PassRunner
from data_prep.build.protection import SEARCH_LABEL, Scanners, held_out_documents, sft_items
from data_prep.build.source_history import SourceHistory, dedup_name
from data_prep.build.splits import Split, held_out_hashes
from data_prep.decontamination import detector
from data_prep.decontamination.detector import Benchmarks, Scan, load_detector
from data_prep.dedup.search import SignatureTask, find_duplicates
from data_prep.heldout import copies
from data_prep.heldout.index import HeldOutDocument
from data_prep.parts.part import Part, summary_of
from data_prep.parts.pipeline import needs_whole_source
from data_prep.parts.source_parts import SourceParts, are_made, remove_scratch
from data_prep.read import tasks
from data_prep.read.inputs import InputFile
from data_prep.shards.checksums import Damaged
from data_prep.shards.dataset import load_arrays
from data_prep.shards.manifest import MANIFEST
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.files import Json, digest, new_folder, read_json, write_json
from recipes.schema.source_steps import step_name
from recipes.schema.sources import Data, Source


class ReadPass(NamedTuple):
    """One pass of a build's first phase. Its tasks can be listed once the passes before it are done."""

    label: str
    list_tasks: Callable[["SourceBuild"], Sequence[tasks.Task]]
    makes_parts: bool = True
    """Whether it is left out once all parts exist."""


def read_passes(source: Source, inputs: Sequence[InputFile]) -> list[ReadPass]:
    """Returns the passes that read, tokenize and scan a source, in order. `SourceBuild` runs exactly these."""

    def spill_pass(step_index: int) -> ReadPass:
        label = f"before {step_name(source.steps[step_index])}"
        return ReadPass(label, lambda build: build.parts.spill_tasks(build.cache, step_index))

    passes = []
    if source.files and tasks.large_files(inputs):
        passes.append(ReadPass("cutting", lambda build: build.parts.split_file_tasks(build.cache)))
    passes += [spill_pass(index) for index, step in enumerate(source.steps) if needs_whole_source(step)]
    passes.append(ReadPass("reading", lambda build: build.parts.tokenize_tasks(build.cache)))
    passes.append(ReadPass("scanning", SourceBuild.scan_tasks, makes_parts=False))
    return passes


@dataclass(frozen=True)
class SourceBuild:
    """A source's shards under one recipe. A build's folder is never rewritten, so a started stage's shards stay.

    The first phase reads, scans and deduplicates the source, and chooses its held-out documents. The second begins when
    every source has done that: it looks for their held-out documents and SFT data, and writes the shards.
    """

    folder: Path
    source: Source
    tokenizer: Tokenizer
    data: Data
    benchmarks: Benchmarks | None = None
    rivals: tuple["SourceBuild", ...] = ()
    """The sources before this one in `dedup_across`."""
    peers: Callable[[], Sequence["SourceBuild"]] | None = None
    """All of the recipe's sources, this one included."""
    is_sft_data: bool = False
    in_use: tuple[Path, ...] = ()
    """Its builds that started stages read."""
    may_write: bool = True

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def dedup(self) -> str:
        return self.source.dedup or self.data.dedup

    @property
    def indexes(self) -> Path:
        """The folder of the indexes that all sources are searched with."""
        return self.benchmarks.folder if self.benchmarks else self.folder.parent.with_name("benchmarks")

    @cached_property
    def parts(self) -> SourceParts:
        return SourceParts(self.folder, self.source, self.tokenizer)

    @cached_property
    def history(self) -> SourceHistory:
        rivals = tuple(rival.parts for rival in self.rivals)
        holdout = self.data.holdout_tokens
        return SourceHistory(self.parts, holdout, self.dedup, rivals, self.indexes, self.in_use, self.may_write)

    @property
    def cache(self) -> Path:
        return self.folder / self.history.caches["parts"]

    @cached_property
    def own_key(self) -> str:
        """A digest of all that the first phase depends on."""
        rivals = [(rival.name, rival.history.caches["parts"], dedup_name(self._method)) for rival in self.rivals]
        sft = self.is_sft_data and detector.VERSION
        return digest(
            [self.history.definition, self.history.caches, rivals, self.benchmarks and self.benchmarks.key, sft]
        )

    @cached_property
    def guarded(self) -> list["SourceBuild"]:
        """The sources whose held-out documents or SFT data this one is searched for."""
        peers = sorted(self.peers() if self.peers else [self], key=lambda peer: peer.name)
        return [peer for peer in peers if self.data.holdout_tokens != 0 or self._avoids_all_of(peer)]

    def _avoids_all_of(self, peer: "SourceBuild") -> bool:
        return peer.is_sft_data and self.source.decontaminate and not self.is_sft_data

    @cached_property
    def key(self) -> str:
        peers = [(peer.name, peer.own_key, self._avoids_all_of(peer)) for peer in self.guarded]
        return digest([self.own_key, peers, copies.VERSION])

    @property
    def builds(self) -> Builds:
        return Builds(self.folder)

    @property
    def shards(self) -> Path:
        return self.builds.of(self.key)

    @property
    def done(self) -> bool:
        return (self.shards / MATCHES).is_file() and not self.damage

    @property
    def damage(self) -> str | None:
        return integrity.known_damage(self.shards) if self.shards.is_dir() else None

    def verify(self) -> None:
        """Looks for damage in the builds that stages read or will read."""
        for build in {self.shards, *self.in_use}:
            integrity.verify(build)
        if self.done:
            try:
                load_arrays(self.shards / MATCHES)
            except Damaged:
                (self.shards / MATCHES).unlink()

    def run(self, map_tasks: tasks.Map = tasks.map_here) -> Path:
        """Returns the folder of the shards."""
        if not self.done:
            run_pass = PassRunner(self.folder, map_tasks).run_all
            splits, scanners = self._own_splits(map_tasks), self._scanners(map_tasks)
            parts = [split.part for split in splits]
            found = scanners.scan(parts, sum(summary_of(part)["documents"] for part in parts), run_pass)
            splits = [
                replace(split, other_findings=(*split.other_findings, *items), heldout_copies=tuple(held_out))
                for split, (items, held_out) in zip(splits, found, strict=True)
            ]
            if self.benchmarks:
                scanners = replace(scanners, detectors=(self.benchmarks.saved(), *scanners.detectors))
            self.builds.refer(self.key, self._finish(splits, scanners, map_tasks))
        self.builds.point_at(self.shards, self.source)
        return self.shards

    def read_share(self, map_tasks: tasks.Map, share: int, num_shares: int) -> bool:
        """Runs one machine's share of the `read_passes`, and stops at the first that other machines have not finished.

        Returns whether all of them are done. After every share has been run n times, the first n passes are.
        """
        return self.done or self._run_passes(self._read_passes, PassRunner(self.folder, map_tasks, share, num_shares))

    do_share = read_share  # TRANSITION

    def search_share(self, map_tasks: tasks.Map, share: int, num_shares: int) -> bool:
        """Runs one machine's share of the search for held-out and SFT text. Returns whether that pass is done."""
        if self.done:
            return True
        runner = PassRunner(self.folder, map_tasks, share, num_shares)
        if not self._run_passes(self._read_passes, runner):
            return False
        search_tasks = self._scanners(map_tasks).search_tasks(self.parts.parts_in(self.cache))
        return runner.run_share(search_tasks, SEARCH_LABEL)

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

    def _made_parts(self, map_tasks: tasks.Map) -> list[Part]:
        passes = [read_pass for read_pass in self._read_passes if read_pass.makes_parts]
        self._run_passes(passes, PassRunner(self.folder, map_tasks))
        return self.parts.parts_in(self.cache)

    def protected(self, map_tasks: tasks.Map) -> Json:
        """Ends the first phase. Returns the held-out documents, and for SFT data the file name of its detector."""
        path = self.folder / "protected" / f"{self.own_key}.json"
        saved = read_json(path) if path.is_file() else None
        if not saved or (self.is_sft_data and not (self.indexes / saved["sft_detector"]).is_file()):
            splits = self._own_splits(map_tasks)
            saved = {"held_out": list(map(asdict, held_out_documents(self.name, splits)))}
            if self.is_sft_data:
                items = sft_items(self.name, [split.part for split in splits])
                saved["sft_detector"] = Benchmarks(items, None, self.indexes).saved().name
            write_json(path, saved)
        return saved

    def _scanners(self, map_tasks: tasks.Map) -> Scanners:
        protected = [(peer, peer.protected(map_tasks)) for peer in self.guarded]
        held_out = [HeldOutDocument(**document) for _, one in protected for document in one["held_out"]]
        detectors = tuple(self.indexes / one["sft_detector"] for peer, one in protected if self._avoids_all_of(peer))
        return Scanners(detectors, copies.saved_index(held_out, self.indexes) if held_out else None)

    @property
    def _method(self) -> str:
        return "exact" if self.dedup == "exact" else "near"

    def _signs(self, parts: list[Part], method: str) -> list[SignatureTask]:
        return [SignatureTask(part, method, self.name) for part in parts]

    def _scans(self, parts: list[Part]) -> list[Scan]:
        return [Scan(part, self.benchmarks.saved()) for part in parts] if self.benchmarks else []

    def scan_tasks(self) -> list[tasks.Task]:
        parts = self.parts.parts_in(self.cache)
        signed = (
            self.dedup != "none" and not self.history.earlier_copies(parts)
        ) or self.name in self.data.dedup_across
        return [*self._scans(parts), *(self._signs(parts, self._method) if signed else ())]

    def _own_splits(self, map_tasks: tasks.Map) -> list[Split]:
        runner = PassRunner(self.folder, map_tasks)
        self._run_passes(self._read_passes, runner)
        parts = self.parts.parts_in(self.cache)
        scans, run_pass = self._scans(parts), runner.run_all
        remove_scratch(self.cache)
        self.history.record_contents(run_pass)
        signs, within, across = self._signs(parts, self._method), self.history.earlier_copies(parts), []
        if self.dedup != "none" and not within:
            within = find_duplicates([], signs, self.cache / self.history.newest_caches["copies"], run_pass)
        if self.rivals:
            rivals = [
                sign for rival in self.rivals for sign in rival._signs(rival._made_parts(map_tasks), self._method)
            ]
            run_pass(rivals, "scanning")
            key = digest([(rival.name, rival.history.caches["parts"]) for rival in self.rivals])
            across = find_duplicates(rivals, signs, self.cache / f"across-{dedup_name(self._method)}-{key}", run_pass)
        hits = [scan.output for scan in scans]
        splits = [
            Split(part, tuple(within[n : n + 1]), (*hits[n : n + 1], *across[n : n + 1]))
            for n, part in enumerate(parts)
        ]
        return self.history.as_stages_began(holding_out(splits, held_out_hashes(splits, self.data.holdout_tokens)))

    def _finish(self, splits: list[Split], scanners: Scanners, map_tasks: tasks.Map) -> Path:
        """The build with these documents: an earlier one if it has just the same, or else a new one."""
        wanted = outcome(splits)
        coverage = {name: one for path in scanners.detectors for name, one in load_detector(path).coverage().items()}
        self.history.upgrade_released_builds(splits, wanted, coverage)
        same = (
            build
            for build, manifest in self.builds.sound()
            if manifest | wanted == manifest
            and item_counts(manifest["benchmarks"]) == item_counts(coverage)
            and self.history.made_from(build) == self.history.caches
        )
        build = min(same, key=lambda one: one not in self.in_use, default=None) or self.builds.new(self.key)
        for earlier in self.history.incomparable_builds(wanted["own_hash"]):
            found = scanners.matches_in(earlier, self.tokenizer.file, PassRunner(self.folder, map_tasks).run_all)
            found.save(scanned_matches_path(earlier.folder, build))
        if build.is_dir():
            matches_in_source(splits).save(build / MATCHES)
            return build
        with new_folder(build) as draft:
            manifest = assemble(splits, draft, self.tokenizer.fingerprint, map_tasks)
            manifest |= {
                "benchmarks": coverage,
                "definition": self.history.definition,
                "made_from": self.history.caches,
            }
            integrity.write_stamps(draft, manifest)
            write_json(draft / MANIFEST, manifest)
        return build


def item_counts(coverage: Json) -> dict[str, int]:
    return {benchmark: counts["items"] for benchmark, counts in coverage.items()}
