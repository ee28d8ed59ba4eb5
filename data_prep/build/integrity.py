"""Telling whether a build's files are still what was written, without reading those that look untouched."""

import contextlib
from pathlib import Path

from data_prep.shards import checksums
from data_prep.shards.dataset import load_arrays
from data_prep.shards.manifest import MANIFEST
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, read_foreign_json, read_json, update_json, write_json

STAMPS, DAMAGE = "files.json", "damage.json"


def stamp(path: Path) -> list[int]:
    return [(found := path.stat()).st_size, found.st_mtime_ns]


def is_fixed(name: str) -> bool:
    """Lists of matches are written anew when benchmarks change."""
    return name not in (MANIFEST, STAMPS) and not name.startswith("matches")


def write_stamps(folder: Path, manifest: Json) -> None:
    """With a copy of the manifest, by which damage to that is found."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and is_fixed(path.name))
    write_json(folder / STAMPS, {"files": {path.name: stamp(path) for path in files}, "manifest": manifest})


def recorded_manifest(folder: Path) -> Json:
    """Of a build that may be damaged: whichever of the two copies can be read, or else an empty one."""
    with contextlib.suppress(MidtrainError, KeyError):
        return read_json(folder / STAMPS)["manifest"]
    with contextlib.suppress(MidtrainError):
        return read_json(folder / MANIFEST)
    return {}


def known_damage(folder: Path) -> str | None:
    """A file that is missing, has the wrong size, or has failed `verify`."""
    if (folder / DAMAGE).is_file():
        return read_json(folder / DAMAGE)["damage"]
    if not (folder / MANIFEST).is_file():
        return f"{folder / MANIFEST} is missing."
    try:
        manifest = read_foreign_json(folder / MANIFEST)
        stamps = read_foreign_json(folder / STAMPS) if (folder / STAMPS).is_file() else {}
    except MidtrainError as error:
        return f"{error}."
    manifest.pop("format", None)
    # A released build whose upgrade was cut short has its stamps already, and the old manifest.
    if "has_checksums" in manifest and stamps.get("manifest", manifest) != manifest:
        return f"{folder / MANIFEST} has changed since it was written."
    for name, (size, _) in stamps.get("files", {}).items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{folder / name} is missing or has the wrong size."
    return None


def mark_damaged(folder: Path, damage: str) -> None:
    write_json(folder / DAMAGE, {"damage": damage})


def verify(folder: Path) -> None:
    """Reads the files whose time has changed since they were last found whole, and marks the build if one is not."""
    if known_damage(folder) or not (folder / STAMPS).is_file():
        return
    record = read_json(folder / STAMPS)
    stamps = record["files"]
    touched = {name: now for name, then in stamps.items() if (now := stamp(folder / name)) != then}
    for name in touched:
        path, sums = folder / name.removesuffix(checksums.SUFFIX), folder / name
        sums = sums if name.endswith(checksums.SUFFIX) else folder / (name + checksums.SUFFIX)
        try:
            if path.suffix == ".npz":
                load_arrays(path)
            elif path.is_file() and sums.is_file():
                checksums.verify_file(path, sums)
        except MidtrainError:
            mark_damaged(folder, f"{path} has changed since it was written.")
            return
    update_json(folder / STAMPS, record | {"files": stamps | touched})
