"""What it takes to make a build again after the recipe has moved on.

A started stage keeps its build when a benchmark or a source is added, and the recipe then describes another one. So
each build's manifest and later drops are kept outside its folder. With the source's parts, they give the same shards.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from data_prep.build.builds import sound_copy_of
from data_prep.build.integrity import known_damage, manifest_backup, readable_manifest
from data_prep.build.selection import PartSelection, training_shards
from data_prep.parts.drop_list import Drop, read_drop_lists, write_drop_list
from data_prep.parts.part import summary_of
from data_prep.shards.blocks import training_hash
from data_prep.shards.manifest import DROPPED, Manifest
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, write_bytes, write_json

LaterDrops = dict[int, Drop]
"""A build's later drops, by document number through all parts of the source."""


def drops_backup(build: Path) -> Path:
    return manifest_backup(build).with_suffix(".drops")


def lost_marker(build: Path) -> Path:
    """Returns the path of the file which says that a build could not be made again, so that it is tried only once."""
    return manifest_backup(build).with_suffix(".lost")


def first_numbers(selections: Sequence[PartSelection]) -> list[int]:
    """Returns the number through the source of each part's first document, and then the number of documents."""
    return [0, *accumulate(summary_of(selection.part)["documents"] for selection in selections)]


def later_drops_of(selections: Sequence[PartSelection]) -> LaterDrops:
    later_drops: LaterDrops = {}
    for selection, first in zip(selections, first_numbers(selections), strict=False):
        duplicates = read_drop_lists(selection.duplicates_within)
        later_drops |= {first + number: drop for number, drop in selection.drops().items() if number not in duplicates}
    return later_drops


def write_drops(path: Path, drops: dict[int, Drop]) -> None:
    write_drop_list(path, ({"number": number, **drops[number]} for number in sorted(drops)))


def back_up(build: Path, manifest: Manifest, later_drops: LaterDrops) -> None:
    write_drops(drops_backup(build), later_drops)
    write_json(manifest_backup(build), manifest.to_json())
    lost_marker(build).unlink(missing_ok=True)


def listed_later_drops(build: Path) -> Iterator[Json]:
    """Yields the rows of a build's `dropped/` that are later drops, in the order of the documents."""
    for path in sorted(build.glob(f"{DROPPED}/*.jsonl")):
        with path.open() as lines:
            for row in map(json.loads, lines):
                matches_scored_text = isinstance(row["evidence"], list)
                is_duplicate = row["reason"] in ("duplicate", "near_duplicate")
                if matches_scored_text or (is_duplicate and not row["evidence"].endswith(f" of {build.parent.name}")):
                    yield row


def later_drops_by_place(build: Path, selections: Sequence[PartSelection]) -> LaterDrops:
    """Returns the later drops that a build lists, for one of the first release that was damaged before its backup."""
    rows = {(row["id"], row["place"]): row for row in listed_later_drops(build)}
    names = (json.loads(line) for selection in selections for line in selection.part.names())
    return {
        number: Drop(reason=row["reason"], evidence=row["evidence"])
        for number, name in enumerate(names)
        if (row := rows.get((name["id"], name["place"])))
    }


def can_be_restored(build: Path, own_hash: str) -> bool:
    """Returns whether a build is damaged, has no sound copy, and is of the own documents that have this hash."""
    if not known_damage(build) or lost_marker(build).is_file():
        return False
    manifest = readable_manifest(build)
    return manifest is not None and manifest.own_hash == own_hash and sound_copy_of(build) == build


def selections_of(
    build: Path, manifest: Manifest, selections: Sequence[PartSelection], scratch: Path
) -> list[PartSelection] | None:
    """Returns the source's selections with a damaged build's later drops, which are written to `scratch`.

    If no record gives that build's very documents, it marks the build as lost and returns None.
    """
    for read_drops in (lambda: read_drop_lists([drops_backup(build)]), lambda: later_drops_by_place(build, selections)):
        with contextlib.suppress(MidtrainError, OSError, ValueError, KeyError):
            restored = with_later_drops(selections, read_drops(), scratch)
            if give_documents_of(restored, manifest):
                return restored
    write_bytes(lost_marker(build), b"")
    return None


def give_documents_of(selections: Sequence[PartSelection], manifest: Manifest) -> bool:
    """Returns whether the selections give a manifest's training documents, and as many held-out tokens."""
    all_columns = (selection.columns() for selection in selections)
    heldout_tokens = sum(int(columns.lengths[columns.is_held_out].sum()) for columns in all_columns)
    content_hash = training_hash(training_shards(selections))
    return content_hash == manifest.content_hash and heldout_tokens == manifest.heldout_tokens


def with_later_drops(selections: Sequence[PartSelection], drops: LaterDrops, scratch: Path) -> list[PartSelection]:
    starts = first_numbers(selections)
    numbers = np.array(sorted(drops), np.int64)
    numbers_by_part = np.split(numbers, numbers.searchsorted(starts[1:]))
    restored = []
    for selection, first, part_numbers in zip(selections, starts, numbers_by_part, strict=False):
        path = scratch / f"restored-{selection.part.output.name}"
        write_drops(path, {number - first: drops[number] for number in part_numbers.tolist()})
        restored.append(replace(selection, later_drop_lists=(path,), heldout_copies=()))
    return restored
