"""Telling whether a build's files are still what was written, without reading those that look untouched.

A build is sound until it is known to be damaged. Training verifies what it reads, whatever is known here.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, islice
from pathlib import Path

from data_prep.assembly.store import Stamp, entry_of, stamp
from data_prep.read.tasks import names_in
from data_prep.shards import checksums
from data_prep.shards.dataset import load_arrays, shard_prefix
from data_prep.shards.indexed_dataset import ORIGIN, SUMMED, Shard
from data_prep.shards.manifest import DAMAGE, DROPPED, MANIFEST, STAMPS, Manifest
from data_prep.shards.skip_table import SKIPPED, SkipTable
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import Json, file_digest, json_bytes, read_json, write_bytes, write_json

BACKUPS = "backups"
"""The folder, beside a source's builds, of what it takes to make each of them again."""
MAX_SIZES_TO_CHECK = 1000
"""Of how many files `known_damage` checks the size, since it is asked often. `verify` checks them all."""
THREADS = 32
"""How many files `verify` looks at at once. On a shared file system each look is mostly waiting."""


def manifest_backup(build: Path) -> Path:
    return build.parent / BACKUPS / f"{build.name}.json"


def seal(
    build: Path, manifest: Manifest, stamps: Mapping[str, Stamp] | None = None, linked: Sequence[str] = ()
) -> None:
    """Finishes a build: writes a stamp for each file, and last the manifest.

    `stamps` are those that tasks have taken, by path from the build's folder. `linked` is as in `Written`.
    """
    stamps = stamps or {}
    own_stamps = {}
    for name in sorted([*names_in(build), *(f"{DROPPED}/{name}" for name in names_in(build / DROPPED))]):
        # Lists of matches are written anew when the benchmarks change.
        is_stamped = name not in stamps and name not in (MANIFEST, STAMPS) and not name.startswith(("matches", "."))
        if is_stamped and (path := build / name).is_file():
            own_stamps[name] = stamp(path) + ([file_digest(path)] if name.startswith(DROPPED) else [])
    write_stamps(build, {"files": own_stamps | dict(stamps), "linked": linked, "manifest": manifest.to_json()})
    manifest.write(build)


def write_stamps(build: Path, record: Json) -> None:
    # Indents would cost seconds in a build of many files.
    write_bytes(build / STAMPS, json_bytes(record, indent=None))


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


def stamps_now(build: Path, names: Sequence[str]) -> list[Stamp | None]:
    """Returns the size and time of each of a build's files, or None for one that is missing."""
    stamps: list[Stamp | None] = []
    for name in names:
        try:
            stamps.append(stamp(f"{build}/{name}"))
        except (FileNotFoundError, NotADirectoryError):
            stamps.append(None)
    return stamps


def wrong_size(build: Path, name: str) -> str:
    return f"{os.path.normpath(build / name)} is missing or has the wrong size."


def known_damage(build: Path) -> str | None:
    """Returns a sentence on a file that is missing, has the wrong size or has failed `verify`. It reads no shard."""
    if (build / DAMAGE).is_file():
        return read_json(build / DAMAGE)["damage"]
    if not (build / MANIFEST).is_file():
        return f"{build / MANIFEST} is missing."
    saved: dict[str, Json] = {STAMPS: {}}
    for name in (MANIFEST, STAMPS):
        try:
            if (build / name).is_file():
                saved[name] = read_json(build / name)
        except Damaged:
            return f"{build / name} has changed since it was written."
    content, record = saved[MANIFEST], saved[STAMPS]
    # A released build whose upgrade was cut short has its stamps already, and still its old manifest.
    if "has_checksums" in content and record.get("manifest", content) != content:
        return f"{build / MANIFEST} has changed since it was written."
    files = record.get("files", {})
    names = list(islice(files, MAX_SIZES_TO_CHECK))
    for name, now in zip(names, stamps_now(build, names), strict=True):
        if not now or now[0] != files[name][0]:
            return wrong_size(build, name)
    listings: dict[str, set[str]] = {}
    for name in islice(files, MAX_SIZES_TO_CHECK, None):
        folder, _, file_name = name.rpartition("/")
        if folder not in listings:
            listings[folder] = names_in(build / folder)
        if file_name not in listings[folder]:
            return wrong_size(build, name)
    return None


def mark_damaged(build: Path, damage: str) -> None:
    write_json(build / DAMAGE, {"damage": damage})


def is_whole(build: Path, name: str, recorded: Stamp) -> bool:
    """Reads one of a build's files, or for a file of checksums all that it covers, and returns whether it is right."""
    folder, _, file_name = name.rpartition("/")
    suffix = file_name.removeprefix(entry_of(name))
    with suppress_unless_passing(MidtrainError):
        if recorded[2:]:
            return file_digest(build / name) == recorded[2]
        if suffix == ".npz":
            load_arrays(build / name)
        elif file_name.startswith(SKIPPED):
            SkipTable(build).mapped()
        elif suffix == ORIGIN:
            read_json(build / name)
        elif suffix in (*SUMMED, checksums.SUFFIX) and not file_name.startswith("indexed-"):
            prefix = shard_prefix(build, os.path.join(folder, entry_of(name)))  # noqa: PTH118
            Shard.open(prefix, prefix).verify(*([suffix] if suffix in SUMMED else SUMMED))
        return True
    return False


def verify(build: Path) -> None:
    """Reads each file that was modified since it was last found whole, and marks the build if one is damaged."""
    if known_damage(build) or not (build / STAMPS).is_file():
        return
    record = read_json(build / STAMPS)
    files = record["files"]
    with ThreadPoolExecutor(THREADS) as pool:
        stamps = chain.from_iterable(pool.map(lambda names: stamps_now(build, names), batched(files, 256)))
        changed = {name: now for name, now in zip(files, stamps, strict=True) if now != files[name][:2]}
    for name, now in changed.items():
        if not now or now[0] != files[name][0]:
            mark_damaged(build, wrong_size(build, name))
            return
        if not is_whole(build, name, files[name]):
            mark_damaged(build, f"{os.path.normpath(build / name)} has changed since it was written.")
            return
        files[name][:2] = now
    if changed:
        write_stamps(build, record)
