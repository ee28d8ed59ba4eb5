"""The first half of a source's build: reading it, scanning it for benchmarks, dedup, and choosing what is held out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from data_prep.assembly.held_out import with_held_out_chosen
from data_prep.assembly.selection import PartSelection, holding_out
from data_prep.build.bad_lines import refuse_bad_lines
from data_prep.build.passes import PassRunner, PassUnfinished
from data_prep.build.phases import signature_method
from data_prep.build.protection import COLLECTED, ProtectedText, probe_benchmarks, save_protected
from data_prep.build.source_history import SourceHistory, dedup_name
from data_prep.decontamination.benchmarks import VERSION as DETECTOR_VERSION
from data_prep.decontamination.benchmarks import Benchmarks, Scan, verify_indexes_of
from data_prep.dedup.passes import DuplicateSearch, find_duplicates
from data_prep.dedup.signatures import SignatureTask
from data_prep.parts import prepared_part
from data_prep.parts.part import has_released_parts
from data_prep.parts.part_list import PartList, refuse_unnamed_markers
from data_prep.parts.source_parts import SourceParts, inputs_of
from data_prep.read.inputs import InputFile
from data_prep.read.tasks import Map, RunPass, Task, missing_paths
from data_prep.tokenization.identity import TokenizerIdentity
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.files import digest, remove_folder
from recipes.schema.sources import DataConfig, Source

BAD_LINES = "bad-lines.jsonl"
"""In a source's folder: all of its bad lines, while they are more than it allows."""


class Duplicates(NamedTuple):
    """A source's drop lists of duplicates. Of each kind it has one for each part, or none."""

    within: list[Path]
    across: list[Path]
    searches: list[DuplicateSearch]


@dataclass(frozen=True)
class OwnDocuments:
    """The result of a build's first half: the source's parts, and which of their documents are kept so far."""

    parts: PartList
    selections: list[PartSelection]
    searches: list[DuplicateSearch]
    made_from: str
    """A digest of its parts, and of those of the earlier sources that it was deduplicated against."""


@dataclass(frozen=True)
class FirstHalf:
    """The part of a source's build that needs no other source's held-out documents. All its work is in passes."""

    folder: Path
    source: Source
    tokenizer: Tokenizer | TokenizerIdentity
    data: DataConfig
    benchmarks: Benchmarks | None = None
    earlier_sources: tuple["FirstHalf", ...] = ()
    """The sources before this one in `dedup_across`."""
    is_sft_data: bool = False
    in_use: tuple[Path, ...] = ()
    """The builds of this source that started stages read."""
    may_write: bool = True
    list_inputs: Callable[[Source], list[InputFile]] = inputs_of

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def dedup(self) -> str:
        return self.source.dedup or self.data.dedup

    @property
    def _signature_method(self) -> str:
        return signature_method(self.dedup)

    @property
    def indexes(self) -> Path:
        """The folder of the saved detectors and indexes that all sources are searched with."""
        return self.benchmarks.folder if self.benchmarks else self.folder.parent.with_name("benchmarks")

    @cached_property
    def parts(self) -> SourceParts:
        return SourceParts(self.folder, self.source, self.tokenizer, self.data.task_bytes, self.list_inputs)

    @cached_property
    def history(self) -> SourceHistory:
        earlier_parts = tuple(earlier.parts for earlier in self.earlier_sources)
        return SourceHistory(
            self.parts, self.data.holdout_tokens, self.dedup, earlier_parts, self.indexes, self.in_use, self.may_write
        )

    @property
    def cache(self) -> Path:
        """The folder that lists the parts that this build is made from."""
        return self.folder / self.history.caches.parts

    @cached_property
    def first_half_key(self) -> str:
        """A digest of all that the first half depends on."""
        method = dedup_name(self._signature_method)
        earlier_parts = [(earlier.name, earlier.cache.name, method) for earlier in self.earlier_sources]
        benchmarks_key = self.benchmarks.key if self.benchmarks else None
        sft_version = DETECTOR_VERSION if self.is_sft_data else None
        return digest(
            [self.history.definition, self.history.caches.to_json(), earlier_parts, benchmarks_key, sft_version]
        )

    @property
    def _holds_out(self) -> bool:
        return self.data.holdout_tokens != 0 or bool(self.source.prepared)

    def _runner(self, map_tasks: Map, share: int = 0, num_shares: int = 1) -> PassRunner:
        return PassRunner(self.folder, self.indexes.with_name(".locks"), map_tasks, share, num_shares)

    def _read(self, runner: PassRunner) -> PartList:
        """Makes the parts, scans them for benchmark items, and computes their signatures for dedup."""
        if self.benchmarks and runner.share == 0:
            # Early, so that the other elements need not wait for it.
            self.benchmarks.indexing.begin(runner)
        parts = self.parts.make(self.cache, runner)
        self._refuse_bad_lines(parts, runner)
        if self.source.special_tokens != [] and not self.source.infill_markers_as_text:
            refuse_unnamed_markers(parts, self.source.special_tokens or ())
        if self.benchmarks:
            self.benchmarks.indexing.run(runner.whole)
        if self.is_sft_data:
            self._as_benchmarks(parts).indexing.run(runner.whole)
        scans = self._benchmark_scans(parts)
        verify_indexes_of(scans)
        tasks: list[Task] = [*scans]
        needs_own_dedup = self.dedup != "none" and not self.history.kept_duplicate_lists(parts)
        if needs_own_dedup or self.name in self.data.dedup_across:
            tasks += self._signature_tasks(parts, self._signature_method)
        runner(tasks, "scanning")
        return parts

    def _as_benchmarks(self, parts: PartList) -> Benchmarks:
        return probe_benchmarks(self.name, self.source.shape, parts, self.indexes)

    def _refuse_bad_lines(self, parts: PartList, runner: PassRunner) -> None:
        allowed = self.source.max_bad_lines
        is_refused = any(part.unreadable_files for part in parts.stored)
        is_refused |= sum(part.bad_lines for part in parts.stored) > allowed
        if runner.share == 0:
            pairs = zip(parts.parts, parts.stored, strict=True)
            faulty = [part for part, stored in pairs if is_refused and (stored.bad_lines or stored.unreadable_files)]
            refuse_bad_lines(faulty, allowed, self.folder / BAD_LINES)
        elif is_refused:
            # One element reads the lines and reports them for all.
            raise PassUnfinished

    def _signature_tasks(self, parts: PartList, method: str) -> list[SignatureTask]:
        return [SignatureTask(part, method, self.name) for part in parts.parts]

    def _benchmark_scans(self, parts: PartList) -> list[Scan]:
        return [Scan(part, self.benchmarks.index) for part in parts.parts] if self.benchmarks else []

    def _search_within(self, parts: PartList) -> DuplicateSearch | None:
        if self.dedup == "none" or self.history.kept_duplicate_lists(parts):
            return None
        signatures = self._signature_tasks(parts, self._signature_method)
        return DuplicateSearch(parts.folder / self.history.newest_caches.copies, signatures)

    def _search_across(self, parts: PartList, run_pass: RunPass) -> DuplicateSearch | None:
        """Returns the search for copies in earlier sources, after any passes that those still lack for it."""
        if not self.earlier_sources:
            return None
        method = self._signature_method
        earlier_signatures = []
        earlier_digests = []
        for earlier in self.earlier_sources:
            earlier_parts = earlier.parts.make(earlier.cache, run_pass)
            earlier_signatures += earlier._signature_tasks(earlier_parts, method)
            earlier_digests.append((earlier.name, earlier_parts.digest))
        run_pass(earlier_signatures, "scanning earlier sources")
        folder = parts.folder / f"across-{dedup_name(method)}-{digest(earlier_digests)}"
        return DuplicateSearch(folder, self._signature_tasks(parts, method), earlier_signatures)

    def _duplicates(self, parts: PartList, run_pass: RunPass) -> Duplicates:
        """Runs what is missing of the searches within the source and across sources."""
        within = self._search_within(parts)
        across = self._search_across(parts, run_pass)
        searches = [search for search in (within, across) if search]
        if any(missing_paths(search.drop_lists) for search in searches):
            run_pass(self._signature_tasks(parts, self._signature_method), "scanning")
            find_duplicates(searches, run_pass)
        within_lists = within.drop_lists if within else self.history.kept_duplicate_lists(parts)
        return Duplicates(within_lists or [], across.drop_lists if across else [], searches)

    def _first_half(self, runner: PassRunner) -> OwnDocuments:
        parts = self._read(runner)
        self.history.record_contents(runner)
        within_lists, across_lists, searches = self._duplicates(parts, runner)
        later_lists = [[scan.output for scan in self._benchmark_scans(parts)], across_lists]
        selections = [
            PartSelection(
                part,
                duplicates_within=(within_lists[index],) if within_lists else (),
                later_drop_lists=tuple(lists[index] for lists in later_lists if lists),
            )
            for index, part in enumerate(parts.parts)
        ]
        if self.source.prepared:
            selections = holding_out(selections, prepared_part.held_out_hashes(parts.parts))
        else:
            as_released = has_released_parts(parts.folder)
            selections = with_held_out_chosen(selections, self.data.holdout_tokens, parts.folder, runner, as_released)
            selections = self.history.as_stages_began(selections, parts, runner)
        made_from = digest([parts.digest, searches[-1].folder.name if self.earlier_sources else None])
        if self._holds_out or self.is_sft_data:
            sft_index = self._as_benchmarks(parts).index.name if self.is_sft_data else None
            save_protected(self._protected_path, self.name, selections, parts, sft_index, made_from, runner)
        return OwnDocuments(parts, selections, searches, made_from)

    def end_first_half(self, map_tasks: Map) -> OwnDocuments:
        """Runs what is missing of the first half, and deletes its scratch files."""
        own = self._first_half(self._runner(map_tasks))
        if (saved := self._saved_protected()) and saved.made_from != own.made_from:
            self._protected_path.unlink()
            own = self._first_half(self._runner(map_tasks))
        self.parts.remove_scratch(self.cache)
        remove_folder(own.parts.folder / COLLECTED)
        for search in own.searches:
            search.remove_scratch()
        return own

    @property
    def _protected_path(self) -> Path:
        return self.folder / "protected" / f"{self.first_half_key}.json"

    def _saved_protected(self) -> ProtectedText | None:
        return ProtectedText.load(self._protected_path) if self._protected_path.is_file() else None
