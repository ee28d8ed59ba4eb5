"""The builds in a source's folder: which one a key stands for, and which one was prepared last."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from data_prep.build.integrity import known_damage, readable_manifest
from data_prep.shards.manifest import DROPPED, MANIFEST, Manifest
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json, write_json
from recipes.schema.sources import Source, SourceDescription


@dataclass(frozen=True)
class Builds:
    """The builds of one source.

    A key is a digest of all that a build depends on. A build's folder is named by the key that it was first made for,
    and other keys that give the same shards refer to it from `keys/`.
    """

    folder: Path

    def _reference_path(self, key: str) -> Path:
        return self.folder / "keys" / f"{key}.json"

    def of(self, key: str) -> Path:
        """Returns the folder of the build that a key stands for. It need not exist."""
        reference = self._reference_path(key)
        return self.folder / (read_json(reference)["build"] if reference.is_file() else key)

    def refer(self, key: str, build: Path) -> None:
        """Makes a key stand for a build."""
        if build != self.of(key):
            write_json(self._reference_path(key), {"build": build.name})

    def unused_folder(self, key: str) -> Path:
        """Returns a folder for a new build. A damaged one is not replaced, as a running job may be reading it."""
        names = (digest([key, attempt]) if attempt else key for attempt in count())
        return next(self.folder / name for name in names if not (self.folder / name).exists())

    def sound(self, is_wanted: Callable[[Path, Manifest], object] = lambda *_: True) -> Iterator[tuple[Path, Manifest]]:
        """Yields each wanted build that is not known to be damaged, with its manifest. Only those are looked over."""
        for build in (path.parent for path in sorted(self.folder.glob(f"[!.]*/{MANIFEST}"))):
            try:
                manifest = Manifest.read(build)
            except MidtrainError:
                continue
            if is_wanted(build, manifest) and not known_damage(build):
                yield build, manifest

    def pointed_at(self) -> Path | None:
        """Returns the build that was prepared last."""
        link = self.folder / DROPPED
        return self.folder / link.readlink().parent if link.is_symlink() and link.is_dir() else None

    def point_at(self, build: Path, source: Source) -> None:
        """Makes `manifest.json` and `dropped/` in the source's folder those of this build.

        That manifest also holds what the recipe says about the source, such as its licence.
        """
        content = source.model_dump(include=set(SourceDescription.model_fields)) | read_json(build / MANIFEST)
        content["synthetic"] = source.is_synthetic
        content["generators"] = source.generator_records
        for side in ("train", "heldout"):
            content[side] = [os.path.normpath(build.name / Path(prefix)) for prefix in content[side]]
        with contextlib.suppress(MidtrainError):
            if self.pointed_at() == build and read_json(self.folder / MANIFEST) == content:
                return
        link = self.folder / DROPPED
        shutil.rmtree(link, ignore_errors=True)
        link.unlink(missing_ok=True)
        link.symlink_to(Path(build.name, DROPPED))
        write_json(self.folder / MANIFEST, content)


def sound_copy_of(build: Path) -> Path:
    """Returns a sound build with the same documents as a damaged one. If there is none, or no damage, it is `build`."""
    if known_damage(build) and (manifest := readable_manifest(build)):
        for other, _ in Builds(build.parent).sound(lambda _, other: other.has_same_documents(manifest)):
            return other
    return build
