"""What a source's earlier builds mean for its next one: which are of the same input, and what must stay as it was."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from data_prep.build import integrity
from data_prep.build.builds import Builds
from data_prep.build.earlier_splits import with_held_out_of, with_released_dedup
from data_prep.build.matches import are_comparable
from data_prep.build.released_builds import is_released, released_names, upgrade
from data_prep.build.splits import Split, own_hash
from data_prep.dedup.search import NEAR_REVISION
from data_prep.parts.input_contents import InputContents
from data_prep.parts.part import Part
from data_prep.parts.source_parts import SourceParts
from data_prep.read.tasks import RunPass
from data_prep.shards.dataset import TokenizedDataset
from midtrain_common.files import Json, digest


def dedup_name(method: str) -> str:
    return f"near{NEAR_REVISION}" if method == "near" else method


@dataclass(frozen=True)
class SourceHistory:
    """The builds in a source's folder, seen from the source's present definition."""

    parts: SourceParts
    holdout: int | None
    dedup: str
    rivals: tuple[SourceParts, ...]
    indexes: Path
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
        """A digest of the inputs and settings that decide the source's own documents."""
        return digest([self.parts.definition, self.holdout, self.dedup])

    def made_from(self, build: Path) -> Json | None:
        """The folders of parts and of copies that a build came from, if it was made under this definition."""
        if not (manifest := integrity.recorded_manifest(build)):
            return None
        if not is_released(manifest):
            return manifest["made_from"] if manifest.get("definition") == self.definition else None
        parts = f"parts-{self.parts.released_definition}"
        rivals = [(rival.folder.name, f"parts-{rival.released_definition}") for rival in self.rivals]
        if build.name not in released_names(parts, self.holdout, self.dedup, rivals, self.indexes):
            return None
        # That release kept no record of what a step imports or reads, so such a step runs once more.
        is_fully_known = self.parts.released_definition == self.parts.definition
        return {"parts": parts, "copies": f"within-{self.dedup}"} if is_fully_known else self.newest_caches

    @cached_property
    def newest_caches(self) -> Json:
        return {"parts": self.parts.name, "copies": f"within-{dedup_name(self.dedup)}"}

    @cached_property
    def caches(self) -> Json:
        """While a stage reads documents that older code made of the source, it keeps those.

        So the arms of an experiment stay comparable, and the held-out documents stay unseen.
        """
        if kept := next(filter(None, map(self.made_from, self.in_use)), None):
            return kept
        if not self.in_use:
            return self.newest_caches
        # The files may only have been moved or touched.
        alike = [build for build, manifest in self.builds.sound() if manifest["own_hash"] in self._hashes_in_use]
        recorded = self._contents.recorded_caches(self.may_write)
        if recorded and recorded in (integrity.recorded_manifest(build).get("made_from") for build in self.in_use):
            return recorded
        return next(filter(None, map(self.made_from, alike)), self.newest_caches)

    @cached_property
    def _hashes_in_use(self) -> set[str | None]:
        return {integrity.recorded_manifest(build).get("own_hash") for build in self.in_use}

    @cached_property
    def _contents(self) -> InputContents:
        settings = digest([self.parts.settings, self.holdout, self.dedup])
        return InputContents(self.folder / "contents", self.parts.inputs, settings)

    @property
    def has_mended_parts(self) -> bool:
        """Whether the first release may have made other documents of these files."""
        return self.parts.name != f"parts-{self.parts.definition}"

    def is_made_of_inputs(self, build: Path) -> bool:
        """Whether the build is of these files and settings, also if the files have since been moved or touched."""
        if self.made_from(build):
            return True
        documents = integrity.recorded_manifest(build).get("own_hash")
        return any(manifest["own_hash"] == documents and self.made_from(one) for one, manifest in self.builds.sound())

    def has_lost_documents(self, current: Path) -> bool:
        """Whether stages read documents that deleted parts held, and that today's code did not make again."""
        documents = TokenizedDataset(current).manifest["own_hash"]
        kept = (build for build in self.in_use if self.made_from(build))
        return any(integrity.recorded_manifest(build)["own_hash"] != documents for build in kept)

    def released_shards(self) -> Path | None:
        """The first release's build of this definition, until it has been searched for what that release missed."""
        build = self.builds.pointed_at()
        return build if build and self.made_from(build) and is_released(integrity.recorded_manifest(build)) else None

    def record_contents(self, run_pass: RunPass) -> None:
        """Of a source that keeps older documents, so that it still does after its files are moved."""
        if self.caches["parts"] != self.newest_caches["parts"]:
            self._contents.record(self.caches, run_pass)

    def earlier_copies(self, parts: list[Part]) -> list[Path]:
        """The findings of an older dedup, if they are to be kept and are all there."""
        paths = [
            self.folder / self.caches["parts"] / self.caches["copies"] / f"pass-{n:05d}" for n in range(len(parts))
        ]
        is_older = self.caches["copies"] != self.newest_caches["copies"]
        return paths if is_older and all(path.is_file() for path in paths) else []

    def as_stages_began(self, splits: list[Split]) -> list[Split]:
        """The division that started stages read, as far as it can be had again after files were moved or deleted."""
        if not self.in_use or own_hash(splits) in self._hashes_in_use:
            return splits
        released = with_released_dedup(splits, self.folder, self.holdout) if self.dedup == "near" else ()
        kept = [build for build in self.in_use if self.made_from(build) and not integrity.known_damage(build)]
        same_held_out = [with_held_out_of(splits, TokenizedDataset(build)) for build in kept]
        exact = (one for one in chain(released, same_held_out) if own_hash(one) in self._hashes_in_use)
        return next(chain(exact, same_held_out), splits)

    def upgrade_released_builds(self, splits: list[Split], wanted: Json, coverage: Json) -> None:
        for build, manifest in list(self.builds.sound()):
            has_same_documents = manifest["own_hash"] == wanted["own_hash"]
            if is_released(manifest) and (build in self.in_use or has_same_documents):
                made_from = self.made_from(build)
                known = {"definition": self.definition, "made_from": made_from} if made_from else {}
                if manifest | wanted == manifest:
                    # It has just been searched for more than that release knew of, and nothing was found.
                    known["benchmarks"] = coverage
                upgrade(build, self.parts.tokenizer.size, splits if has_same_documents else None, known)

    def incomparable_builds(self, own_hash: str) -> list[TokenizedDataset]:
        """Those that stages go on reading, although newer code has made other documents of the same input."""
        return [
            TokenizedDataset(build)
            for build, manifest in self.builds.sound()
            if build in self.in_use
            and (self.made_from(build) or manifest["own_hash"] == own_hash)
            and not are_comparable(TokenizedDataset(build), own_hash)
        ]
