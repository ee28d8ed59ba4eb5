"""Finding the build of another workdir that a `prepared` source reads, and telling that workdir so.

Two small files tie the workdirs together. The reader keeps an *origin record* for each build that it has read, and the
other source's folder gets a *user record* that names it. `midtrain clean` spares a build for as long as both exist.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from data_prep.build.builds import Builds, sound_copy_of
from data_prep.build.integrity import known_damage, readable_manifest
from data_prep.shards.dataset import shard_prefix
from data_prep.shards.indexed_dataset import ArrayRange, beside
from data_prep.shards.manifest import BLOCKS, MANIFEST, Manifest
from midtrain.console import echo
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, read_json, update_json
from recipes.schema.sources import INHERITED_KEYS, Source

ORIGINS = "origins"
"""The folder of origin records, in the folder of a `prepared` source."""
USERS = ".users"
"""The folder of user records, in the folder of a source that other workdirs read."""
STATED_KEYS = (*INHERITED_KEYS, "generators", "has_prompts")


def origin_record(folder: Path, other_build: Path) -> Path:
    """Returns the path at which the `prepared` source in `folder` keeps what the other recipe said of a build."""
    return folder / ORIGINS / f"{digest(str(other_build))}.json"


def builds_begun_with(other_folder: Path, in_use: Iterable[Path]) -> Iterator[Path]:
    """Yields the builds in the other source's folder that started stages read, also if that folder was moved."""
    for manifest in filter(None, map(readable_manifest, in_use)):
        if manifest.prepared_from:
            build = sound_copy_of(other_folder / Path(manifest.prepared_from).name)
            if build.is_dir():
                yield build


def lost_origin(source: Source | None, shards: Path) -> str | None:
    """Returns a message if the build `shards` was made of another workdir's build that no longer exists."""
    manifest = readable_manifest(shards)
    if not (source and source.prepared_build and manifest and manifest.prepared_from):
        return None
    origin = Path(manifest.prepared_from)
    if origin.is_dir() or (source.prepared_build.parent / origin.name).is_dir():
        return None
    return (
        f"the build that it was reading, {origin}, was deleted, as by `midtrain clean` in that workdir. "
        "Preparing the same files there brings its documents back"
    )


def has_all_shards(build: Path) -> bool:
    """Returns whether the training shards that a build reads in place are still there."""
    return all(beside(Path(prefix), ".idx").is_file() for prefix in Manifest.read(build).train)


def with_other_build(source: Source, folder: Path, in_use: Iterable[Path]) -> Source:
    """Returns a `prepared` source with the build that it reads, or unchanged if the other workdir is not here.

    `folder` is the source's own, and `in_use` are its builds that started stages read. While there are any, it keeps
    what they began with. Otherwise it takes the build that the other workdir prepared last.
    """
    assert source.prepared
    given = Path(source.prepared).resolve()
    names_a_build = (given / BLOCKS).is_file()
    other_folder = given.parent if names_a_build else given
    if other_folder == folder.resolve():
        raise MidtrainError(f"{source.prepared} is this source's own folder. Name another workdir's.")
    if not (other_folder / MANIFEST).is_file():
        return source
    newest = Builds(other_folder).pointed_at()
    if not (build := given if names_a_build else next(builds_begun_with(other_folder, in_use), newest)):
        return source
    record = origin_record(folder, build)
    stated = read_json(record if build != newest and record.is_file() else other_folder / MANIFEST)
    stated = {key: stated[key] for key in STATED_KEYS if key in stated}
    refuse_other_license(source, stated)
    return source.as_prepared(build, stated | {"has_prompts": Manifest.read(build).has_prompts})


def refuse_other_license(source: Source, stated: Json) -> None:
    if source.license and stated.get("license") and source.license.casefold() != stated["license"].casefold():
        raise MidtrainError(
            f"its license is given as {source.license}, and {source.prepared} has {stated['license']}. "
            "Leave the key out, or correct it in the other recipe."
        )


def refuse_unusable(other_build: Path, tokenizer_fingerprint: str | None) -> None:
    """Refuses another workdir's build that is damaged, or of another tokenizer if that is known."""
    if damage := known_damage(other_build):
        raise MidtrainError(f"{damage} Run `midtrain prepare` with the recipe of that workdir.")
    manifest = Manifest.read(other_build)
    if manifest.shape != "text":
        raise MidtrainError(
            f"{other_build.parent} holds {manifest.shape}, made for that recipe's probes. Give 'files' instead."
        )
    fingerprint = manifest.tokenizer
    if tokenizer_fingerprint not in (None, fingerprint):
        raise MidtrainError(
            f"{other_build.parent} was made with another tokenizer or end-of-document token (fingerprint "
            f"{fingerprint}, not {tokenizer_fingerprint}). Give its text under 'files' instead."
        )


def record_use(source: Source, folder: Path) -> None:
    """Writes the origin record and the user record of the `prepared` source in `folder`."""
    if not (other_build := source.prepared_build):
        return
    record = origin_record(folder.resolve(), other_build)
    update_json(record, {"build": str(other_build), **source.prepared_manifest})
    user = {"build": other_build.name, "record": str(record)}
    try:
        update_json(other_build.parent / USERS / f"{digest(user)}.json", user)
    except OSError as error:
        echo(
            f"Note: {other_build.parent} cannot be written ({error.strerror}), so `midtrain clean` there will not "
            f"know that '{folder.name}' reads {other_build.name}. Ask its owner to let you write to {USERS} in it."
        )


class User(NamedTuple):
    """A `prepared` source of some workdir that has read one of a source's builds."""

    path: Path
    """The user record."""
    build: Path
    origin_record: Path

    @property
    def folder(self) -> Path:
        """The folder of the `prepared` source."""
        return self.origin_record.parents[1]

    @property
    def is_out_of_sight(self) -> bool:
        """Whether its workdir was deleted, or only moved, unmounted or closed to us. Those cannot be told apart."""
        try:
            next(self.origin_record.parent.iterdir(), None)
        except OSError:
            return True
        return False

    @property
    def may_read(self) -> bool:
        return self.is_out_of_sight or self.origin_record.is_file()


def users_of(folder: Path) -> list[User]:
    """Returns the `prepared` sources that have read builds of the source in `folder`."""
    try:
        # `glob` would take a folder that is closed to us for an empty one.
        paths = sorted((folder / USERS).iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise MidtrainError(
            f"{folder / USERS} cannot be read ({error.strerror}), so it is not known which builds other workdirs use."
        ) from None
    records = {path: read_json(path) for path in paths if path.match("[!.]*.json")}
    return [User(path, folder / record["build"], Path(record["record"])) for path, record in records.items()]


def folders_read(other_build: Path) -> set[Path]:
    """Returns the folders that hold the shards of another workdir's build, which a container must mount."""
    manifest = Manifest.read(other_build)
    in_place = {Path(prefix).parent for prefix in manifest.train if Path(prefix).is_absolute()}
    shards = (shard_prefix(other_build, prefix) for prefix in manifest.train if "/array-" in prefix)
    arrays = {Path(in_array.path).parent for in_array in map(ArrayRange.of, shards) if in_array}
    return {other_build.parent, *in_place, *arrays}
