"""The builds in a source's folder: which one a key stands for, and which one `manifest.json` points at."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from data_prep.build.integrity import known_damage, recorded_manifest
from data_prep.shards.manifest import MANIFEST
from midtrain_common.files import Json, digest, read_json, write_json
from recipes.schema.sources import Description, Source


@dataclass(frozen=True)
class Builds:
    """A build is named by the key that it was first made for. Other keys that give the same shards refer to it."""

    folder: Path

    def _reference(self, key: str) -> Path:
        return self.folder / "keys" / f"{key}.json"

    def of(self, key: str) -> Path:
        return self.folder / (read_json(path)["build"] if (path := self._reference(key)).is_file() else key)

    def refer(self, key: str, build: Path) -> None:
        if build != self.of(key):
            write_json(self._reference(key), {"build": build.name})

    def new(self, key: str) -> Path:
        """A damaged build stays where it is, since a running job may be reading its sound files."""
        names = (digest([key, number]) if number else key for number in count())
        return next(self.folder / name for name in names if not (self.folder / name).exists())

    def sound(self) -> Iterator[tuple[Path, Json]]:
        """Each with its manifest."""
        for path in sorted(self.folder.glob(f"[!.]*/{MANIFEST}")):
            if not known_damage(path.parent):
                yield path.parent, read_json(path)

    def pointed_at(self) -> Path | None:
        """The build that was last prepared."""
        drops = self.folder / "dropped"
        return self.folder / drops.readlink().parent if drops.is_symlink() and drops.is_dir() else None

    def point_at(self, build: Path, source: Source) -> None:
        """Make `manifest.json` and `dropped/` in the source's own folder those of this build."""
        manifest = source.model_dump(include=set(Description.model_fields)) | read_json(build / MANIFEST)
        manifest |= {"synthetic": source.is_synthetic, "generators": [one.record() for one in source.generators]}
        for side in ("train", "heldout"):
            manifest[side] = [str(build.name / Path(prefix)) for prefix in manifest[side]]
        current, drops = self.folder / MANIFEST, self.folder / "dropped"
        if self.pointed_at() != build or recorded_manifest(self.folder) != manifest:
            shutil.rmtree(drops, ignore_errors=True)
            drops.unlink(missing_ok=True)
            drops.symlink_to(Path(build.name, "dropped"))
            write_json(current, manifest)


def sound_copy_of(build: Path) -> Path:
    """For a damaged build, one with the same documents, if there is any. Otherwise the build itself."""
    if not known_damage(build):
        return build
    recorded = recorded_manifest(build)
    copies = (
        other
        for other, manifest in Builds(build.parent).sound()
        if all(manifest[key] == recorded.get(key) for key in ("content_hash", "own_hash"))
    )
    return next(copies, build)
