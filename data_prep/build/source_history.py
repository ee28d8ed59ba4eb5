"""What a source's earlier builds mean for its next one: which are of the same input, and what must stay as it was.

A newer midtrain may make other documents of the same files, because a reader, a step or dedup was mended. While a
started stage reads the older documents, the source keeps them. So the arms of an experiment stay comparable, and the
held-out documents stay unseen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from data_prep.assembly.held_out import with_held_out_chosen
from data_prep.assembly.outcome import Outcome, own_hash
from data_prep.assembly.selection import PartSelection
from data_prep.build.builds import Builds
from data_prep.build.earlier_selection import duplicate_lists, with_held_out_of, with_released_dedup
from data_prep.build.integrity import known_damage, readable_manifest
from data_prep.build.matches import are_comparable
from data_prep.build.moved_inputs import inputs_before_a_move
from data_prep.build.released_builds import released_names, upgrade
from data_prep.dedup.passes import NEAR_REVISION
from data_prep.parts.part_list import PartList
from data_prep.parts.source_parts import SourceParts
from data_prep.read.input_contents import CONTENTS, InputContents
from data_prep.read.tasks import RunPass
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.manifest import BenchmarkCoverage, CacheNames, Manifest
from midtrain_common.files import digest, read_json, write_json


def dedup_name(method: str) -> str:
    """Returns a dedup method's name in folders and keys, which has the revision of its code."""
    return f"near{NEAR_REVISION}" if method == "near" else method


@dataclass(frozen=True)
class SourceHistory:
    """The builds in a source's folder, seen from the source's present definition."""

    parts: SourceParts
    holdout_tokens: int | None
    dedup: str
    earlier_sources: tuple[SourceParts, ...]
    """The sources before this one in `dedup_across`."""
    indexes: Path
    """The folder of saved detectors."""
    in_use: tuple[Path, ...]
    """The builds that started stages read."""
    may_write: bool

    @property
    def folder(self) -> Path:
        return self.parts.folder

    @property
    def builds(self) -> Builds:
        return Builds(self.folder)

    @cached_property
    def definition(self) -> str:
        """A digest of the input files and settings that decide the source's own documents."""
        return digest([self.parts.definition, *self._settings])

    @property
    def _settings(self) -> list[object]:
        # A token that the user adds changes the tokenizer's revision, and must not pass for a mend of midtrain's.
        appended = self.parts.tokenizer.appended_digest
        return [self.holdout_tokens, self.dedup, *([appended] if appended else [])]

    @property
    def has_mended_parts(self) -> bool:
        """Whether the first release may have made other documents of these files than today's code does."""
        return any(self.parts.revisions)

    @cached_property
    def newest_caches(self) -> CacheNames:
        """The parts and duplicates that today's code makes."""
        return CacheNames(parts=self.parts.name, copies=f"within-{dedup_name(self.dedup)}")

    @cached_property
    def caches(self) -> CacheNames:
        """The parts and duplicates that the next build is made from: those that started stages read, or the newest."""
        if not self.in_use:
            return self.newest_caches
        for build in self.in_use:
            if caches := self.made_from(build):
                return caches
        # No build in use is of these very files, but they may only have been moved or touched.
        recorded = self._contents.recorded_caches(self.may_write)
        if recorded and any(manifest.made_from == recorded for manifest in self._manifests_in_use):
            return recorded
        for build, _ in self.builds.sound(lambda _, manifest: manifest.own_hash in self._own_hashes_in_use):
            if caches := self.made_from(build):
                return caches
        return self.newest_caches

    @cached_property
    def _manifests_in_use(self) -> list[Manifest]:
        return [manifest for manifest in map(readable_manifest, self.in_use) if manifest]

    @cached_property
    def _own_hashes_in_use(self) -> set[str]:
        return {manifest.own_hash for manifest in self._manifests_in_use}

    @cached_property
    def _contents(self) -> InputContents:
        settings = digest([self.parts.settings, *self._settings])
        return InputContents(self.folder / CONTENTS, self.parts.inputs, settings)

    def made_from(self, build: Path) -> CacheNames | None:
        """Returns the parts and duplicates that a build came from, if it was made under the present definition."""
        manifest = readable_manifest(build)
        if not manifest:
            return None
        if manifest.has_checksums:
            return manifest.made_from if manifest.definition == self.definition else None
        released_definition: str | None = self.parts.released_definition
        if not self._has_released_name(build, self.parts.released_definition):
            released_definition = self._definition_before_a_move(build)
        if not released_definition:
            return None
        if self.parts.released_definition != self.parts.definition:
            # The first release kept no record of what a step imports or reads, so such a step runs once more.
            return self.newest_caches
        return CacheNames(parts=f"parts-{released_definition}", copies=f"within-{self.dedup}")

    def _has_released_name(self, build: Path, released_definition: str) -> bool:
        names = released_names(released_definition, self.holdout_tokens, self.dedup, self.earlier_sources, self.indexes)
        return build.name in names

    def _definition_before_a_move(self, build: Path) -> str | None:
        """Returns the released definition of a build in use, if its input files have only been moved since.

        Finding out reads the name of every document, so only a writer does, and it records the answer. Other sources
        need no such proof: they are read again, and give the same documents.
        """
        if not self.has_mended_parts or build not in self.in_use:
            return None
        record = self.folder / CONTENTS / f"moved-{digest([build.name, self.definition])}.json"
        if not record.is_file() and self.may_write:
            guesses = map(self.parts.released_definition_for, inputs_before_a_move(build, self.parts.inputs))
            definition = next((guess for guess in guesses if self._has_released_name(build, guess)), None)
            write_json(record, {"definition": definition})
        return read_json(record)["definition"] if record.is_file() else None

    def is_made_of_inputs(self, build: Path) -> bool:
        """Returns whether a build is of the present files and settings, also if the files were moved or touched."""
        if self.made_from(build):
            return True
        manifest = readable_manifest(build)
        return manifest is not None and any(
            self.made_from(other) for other, _ in self.builds.sound(lambda _, each: each.own_hash == manifest.own_hash)
        )

    def has_lost_documents(self, current: Path) -> bool:
        """Returns whether stages read documents of deleted parts, which today's code did not make again."""
        current_hash = Manifest.read(current).own_hash
        manifests = (readable_manifest(build) for build in self.in_use if self.made_from(build))
        return any(manifest and manifest.own_hash != current_hash for manifest in manifests)

    def released_shards(self) -> Path | None:
        """Returns the first release's build of this definition, until `prepare` has upgraded it."""
        build = self.builds.pointed_at()
        if build and (manifest := readable_manifest(build)) and not manifest.has_checksums and self.made_from(build):
            return build
        return None

    def record_contents(self, run_pass: RunPass) -> None:
        """Hashes the input files of a source that keeps older documents, so that it still does after they are moved."""
        if self.caches.parts != self.newest_caches.parts:
            self._contents.record(self.caches, run_pass)

    def kept_duplicate_lists(self, parts: PartList) -> list[Path] | None:
        """Returns the drop lists of an older dedup, if the source keeps them and they are all there."""
        if self.caches.copies == self.newest_caches.copies:
            return None
        return duplicate_lists(parts.folder / self.caches.copies, len(parts.parts))

    def as_stages_began(
        self, selections: list[PartSelection], parts: PartList, run_pass: RunPass
    ) -> list[PartSelection]:
        """Returns the selections that started stages read, as far as they can be had after a move or a deletion.

        Failing that, at least the same documents are held out.
        """

        def is_in_use(candidate: list[PartSelection]) -> bool:
            return own_hash(candidate, parts.folder, run_pass) in self._own_hashes_in_use

        if not self.in_use or is_in_use(selections):
            return selections
        with_same_dedup = with_released_dedup(selections, parts, self.folder, run_pass) if self.dedup == "near" else ()
        for each in chain(with_same_dedup, [selections]):
            candidate = with_held_out_chosen(each, self.holdout_tokens, parts.folder, run_pass, as_released=True)
            if is_in_use(candidate):
                return candidate
        with_same_held_out = [
            with_held_out_of(selections, parts, build, run_pass)
            for build in self.in_use
            if self.made_from(build) and not known_damage(build)
        ]
        return next(chain(filter(is_in_use, with_same_held_out), with_same_held_out), selections)

    def upgrade_released_builds(
        self, selections: Sequence[PartSelection], outcome: Outcome, benchmarks: dict[str, BenchmarkCoverage]
    ) -> None:
        """Upgrades the first release's builds that are in use, or of the same own documents as `selections`."""
        for build, manifest in list(self.builds.sound(lambda _, manifest: not manifest.has_checksums)):
            has_same_own_documents = manifest.own_hash == outcome.own_hash
            if not (build in self.in_use or has_same_own_documents):
                continue
            if made_from := self.made_from(build):
                manifest = manifest.model_copy(update={"definition": self.definition, "made_from": made_from})
            if outcome.describes(manifest):
                # It has just been searched for more than that release knew of, and nothing more was found.
                manifest = manifest.model_copy(update={"benchmarks": benchmarks})
            upgrade(build, manifest, self.parts.tokenizer.size, selections if has_same_own_documents else None)

    def incomparable_builds(self, current_own_hash: str) -> list[TokenizedDataset]:
        """Returns the builds of this source that stages go on reading, but that share no positions with the current."""
        return [
            TokenizedDataset(build)
            for build, manifest in self.builds.sound(lambda build, _: build in self.in_use)
            if (self.made_from(build) or manifest.own_hash == current_own_hash)
            and not are_comparable(TokenizedDataset(build), current_own_hash)
        ]
