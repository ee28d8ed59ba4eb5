"""Selecting a source's documents as they were selected for started stages, where today's code would choose others."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_prep.assembly.held_out import with_held_out_chosen
from data_prep.assembly.selection import PartSelection, holding_out
from data_prep.parts.part import COLUMNS, columns_of
from data_prep.parts.source_parts import numbered_folders
from data_prep.read.tasks import RunPass
from data_prep.shards.dataset import TokenizedDataset, load_arrays


def duplicate_lists(folder: Path, num_parts: int) -> list[Path] | None:
    """Returns the drop list that a finished dedup left in `folder` for each part, or None if any is missing."""
    paths = [folder / f"pass-{index:05d}" for index in range(num_parts)]
    return paths if all(path.is_file() for path in paths) else None


def with_released_dedup(
    selections: Sequence[PartSelection],
    source_folder: Path,
    holdout_tokens: int | None,
    parts_folder: Path,
    run_pass: RunPass,
) -> Iterator[list[PartSelection]]:
    """Yields the selections under each near-dedup that the first release made of parts with the same documents."""
    for folder in sorted(source_folder.glob("parts-*/within-near")):
        drop_lists = duplicate_lists(folder, len(selections))
        if drop_lists and all(map(has_same_documents, selections, numbered_folders(folder.parent, len(selections)))):
            earlier = [
                replace(selection, duplicates_within=(path,))
                for selection, path in zip(selections, drop_lists, strict=True)
            ]
            yield with_held_out_chosen(earlier, holdout_tokens, parts_folder, run_pass, as_released=True)


def has_same_documents(selection: PartSelection, other_part: Path) -> bool:
    """Returns whether another part's folder has the same documents."""
    path = other_part / COLUMNS
    return path.is_file() and np.array_equal(load_arrays(path)["hashes"], columns_of(selection.part).hashes)


def with_held_out_of(selections: Sequence[PartSelection], build: TokenizedDataset) -> list[PartSelection]:
    """Returns the selections holding out what `build` does, found by id and place since the text may have changed.

    A new choice by content would take documents that stages have trained on.
    """
    names = {id_and_place(line) for prefix in build.manifest.heldout for line in build.open_shard(prefix).name_lines()}
    hashes_by_part = []
    for selection in selections:
        is_held_out = np.fromiter((id_and_place(line) in names for line in selection.part.names()), bool)
        hashes_by_part.append(columns_of(selection.part).hashes[is_held_out])
    hashes = np.unique(np.concatenate(hashes_by_part))
    return holding_out(selections, hashes) if len(hashes) else list(selections)


def id_and_place(line: str | bytes) -> tuple[str, str]:
    name = json.loads(line)
    return name["id"], name["place"]
