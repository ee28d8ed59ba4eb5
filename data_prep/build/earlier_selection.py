"""Selecting a source's documents as they were selected for started stages, where today's code would choose others."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import xxhash

from data_prep.assembly.selection import PartSelection, holding_out
from data_prep.dedup.groups import drop_list_path
from data_prep.parts.drop_list import Drop, read_drop_lists, write_drop_list
from data_prep.parts.part import COLUMNS, columns_of
from data_prep.parts.part_list import PartList
from data_prep.parts.store import StoredPart
from data_prep.read.tasks import RunPass, missing_paths
from data_prep.shards.dataset import TokenizedDataset, load_arrays
from midtrain_common.files import new_folder, write_arrays


def duplicate_lists(folder: Path, num_parts: int) -> list[Path] | None:
    """Returns the drop list that a finished dedup left in `folder` for each part, or None if any is missing."""
    paths = [drop_list_path(folder, index) for index in range(num_parts)]
    return None if missing_paths(paths) else paths


def hash_of_documents(part_folders: Sequence[Path]) -> str:
    state = xxhash.xxh3_64()
    for folder in part_folders:
        state.update(load_arrays(folder / COLUMNS)["hashes"].tobytes())
    return state.hexdigest()


@dataclass(frozen=True)
class CarryDuplicatesTask:
    """Divides the first release's lists of duplicates among today's parts, which may group the files otherwise.

    Its folder stays empty unless the parts of both hold the same documents.
    """

    output: Path
    released_lists: Path
    parts: PartList

    def do(self) -> None:
        released_parts = sorted(self.released_lists.parent.glob("[0-9]*/"))
        todays_parts = [part.output for part in self.parts.parts]
        lists = duplicate_lists(self.released_lists, len(released_parts))
        with new_folder(self.output) as folder:
            if lists and hash_of_documents(released_parts) == hash_of_documents(todays_parts):
                firsts = accumulate((StoredPart.of(part).documents for part in released_parts), initial=0)
                drops = (
                    (first + number, drop)
                    for first, path in zip(firsts, lists, strict=False)
                    for number, drop in sorted(read_drop_lists([path]).items())
                )
                self._divide(drops, folder)

    def _divide(self, drops: Iterator[tuple[int, Drop]], folder: Path) -> None:
        """`drops` are in order, by their number through the source."""
        firsts = list(accumulate(self.parts.documents, initial=0))
        for index in range(len(self.parts.parts)):
            write_drop_list(drop_list_path(folder, index), ())
        for index, in_part in groupby(drops, lambda pair: bisect_right(firsts, pair[0]) - 1):
            rows = ({"number": number - firsts[index], **drop} for number, drop in in_part)
            write_drop_list(drop_list_path(folder, index), rows)


def with_released_dedup(
    selections: Sequence[PartSelection], parts: PartList, source_folder: Path, run_pass: RunPass
) -> Iterator[list[PartSelection]]:
    """Yields the selections under each near-dedup that the first release made of the same documents."""
    for folder in sorted(source_folder.glob("parts-*/within-near")):
        task = CarryDuplicatesTask(parts.folder / f"duplicates-of-{folder.parent.name}", folder, parts)
        run_pass([task], "comparing with earlier parts")
        if drop_lists := duplicate_lists(task.output, len(selections)):
            yield [replace(each, duplicates_within=(path,)) for each, path in zip(selections, drop_lists, strict=True)]


@dataclass(frozen=True)
class FindHeldOutTask:
    """Saves the hashes of what a build holds out, found by id and place since the text may have changed."""

    output: Path
    parts: PartList
    build: Path

    def do(self) -> None:
        build = TokenizedDataset(self.build)
        lines = (line for prefix in build.manifest.heldout for line in build.open_shard(prefix).name_lines())
        names = set(map(id_and_place, lines))
        hashes_by_part = []
        for part in self.parts.parts:
            is_held_out = np.fromiter((id_and_place(line) in names for line in part.names()), bool)
            hashes_by_part.append(columns_of(part).hashes[is_held_out])
        write_arrays(self.output, hashes=np.unique(np.concatenate(hashes_by_part)))


def with_held_out_of(
    selections: Sequence[PartSelection], parts: PartList, build: Path, run_pass: RunPass
) -> list[PartSelection]:
    """Returns the selections holding out what `build` does. A new choice would take documents that were trained on."""
    task = FindHeldOutTask(parts.folder / f"held-out-of-{build.name}.npz", parts, build)
    run_pass([task], "finding earlier held-out documents")
    hashes = load_arrays(task.output)["hashes"]
    return holding_out(selections, hashes) if len(hashes) else list(selections)


def id_and_place(line: str | bytes) -> tuple[str, str]:
    name = json.loads(line)
    return name["id"], name["place"]
