"""Telling whether a build's files are still what was written, without reading those that look untouched.

A build is sound until it is known to be damaged. Training verifies what it reads, whatever is known here.
"""

import contextlib
from pathlib import Path

from data_prep.shards import checksums
from data_prep.shards.dataset import load_arrays
from data_prep.shards.manifest import DAMAGE, DROPPED, DROPPED_SUMS, MANIFEST, STAMPS, Manifest
from midtrain_common.errors import MidtrainError
from midtrain_common.files import read_foreign_json, read_json, update_json, write_json

BACKUPS = "backups"
"""The folder, beside a source's builds, of what it takes to make each of them again."""


def manifest_backup(build: Path) -> Path:
    return build.parent / BACKUPS / f"{build.name}.json"


def stamp(path: Path) -> list[int]:
    """Returns a file's size and modification time."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


def seal(build: Path, manifest: Manifest) -> None:
    """Finishes a build: writes checksums for its lists of drops, a stamp for each file, and last the manifest."""
    (build / DROPPED_SUMS).mkdir(exist_ok=True)
    for path in build.glob(f"{DROPPED}/*.jsonl"):
        checksums.write_sums(path, build / DROPPED_SUMS / path.name)
    paths = [*build.iterdir(), *build.glob(f"{DROPPED}/*.jsonl"), *build.glob(f"{DROPPED_SUMS}/*")]
    stamps = {
        str(path.relative_to(build)): stamp(path)
        for path in sorted(paths)
        # Lists of matches are written anew when the benchmarks change.
        if path.is_file() and path.name not in (MANIFEST, STAMPS) and not path.name.startswith(("matches", "."))
    }
    write_json(build / STAMPS, {"files": stamps, "manifest": manifest.to_json()})
    manifest.write(build)


def readable_manifest(folder: Path) -> Manifest | None:
    """Returns the manifest of a build that may be damaged or deleted, from whichever copy can be read.

    It also takes a source's own folder.
    """
    with contextlib.suppress(MidtrainError, KeyError):
        return Manifest.parse(read_json(folder / STAMPS)["manifest"], folder / STAMPS)
    with contextlib.suppress(MidtrainError):
        return Manifest.read(folder)
    with contextlib.suppress(MidtrainError):
        return Manifest.parse(read_json(manifest_backup(folder)), manifest_backup(folder))
    return None


def known_damage(build: Path) -> str | None:
    """Returns a sentence on a file that is missing, has the wrong size or has failed `verify`. It reads no shard."""
    if (build / DAMAGE).is_file():
        return read_json(build / DAMAGE)["damage"]
    if not (build / MANIFEST).is_file():
        return f"{build / MANIFEST} is missing."
    try:
        content = read_foreign_json(build / MANIFEST)
        stamps = read_foreign_json(build / STAMPS) if (build / STAMPS).is_file() else {}
    except MidtrainError as error:
        return f"{error}."
    content.pop("format", None)
    # A released build whose upgrade was cut short has its stamps already, and still its old manifest.
    if "has_checksums" in content and stamps.get("manifest", content) != content:
        return f"{build / MANIFEST} has changed since it was written."
    for name, (size, _) in stamps.get("files", {}).items():
        if not (build / name).is_file() or (build / name).stat().st_size != size:
            return f"{build / name} is missing or has the wrong size."
    return None


def mark_damaged(build: Path, damage: str) -> None:
    write_json(build / DAMAGE, {"damage": damage})


def with_its_checksums(build: Path, name: str) -> tuple[Path, Path]:
    """Returns a file of a build and the file of its checksums, given the name of either."""
    path = Path(name)
    if path.parent.name in (DROPPED, DROPPED_SUMS):
        return build / DROPPED / path.name, build / DROPPED_SUMS / path.name
    name = name.removesuffix(checksums.SUFFIX)
    return build / name, build / (name + checksums.SUFFIX)


def verify(build: Path) -> None:
    """Reads each file that was modified since it was last found whole, and marks the build if one is damaged."""
    if known_damage(build) or not (build / STAMPS).is_file():
        return
    record = read_json(build / STAMPS)
    stamps = {name: stamp(build / name) for name in record["files"]}
    for name in stamps:
        if stamps[name] == record["files"][name]:
            continue
        path, sums_path = with_its_checksums(build, name)
        try:
            if path.suffix == ".npz":
                load_arrays(path)
            elif path.is_file() and sums_path.is_file():
                checksums.verify_file(path, sums_path)
        except MidtrainError:
            mark_damaged(build, f"{path} has changed since it was written.")
            return
    update_json(build / STAMPS, record | {"files": stamps})
