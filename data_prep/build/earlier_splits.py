"""Dividing a source as it was divided for started stages, where today's code would do it otherwise."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_prep.build.splits import Split, held_out_hashes
from data_prep.parts.part import columns_of
from data_prep.shards.dataset import TokenizedDataset, load_arrays
from data_prep.shards.indexed_dataset import NAMES, beside


def holding_out(splits: Sequence[Split], hashes: np.ndarray) -> list[Split]:
    return [replace(split, held_out=hashes) for split in splits]


def with_released_dedup(splits: Sequence[Split], folder: Path, holdout: int | None) -> Iterator[list[Split]]:
    """With each list of near-copies that the first release left in a source's folder. It may be of other documents."""
    for copies in sorted(folder.glob("parts-*/within-near")):
        columns = [copies.parent / split.part.output.name / "documents.npz" for split in splits]
        findings = [copies / f"pass-{n:05d}" for n in range(len(splits))]
        if all(path.is_file() for path in (*columns, *findings)) and all(map(has_same_documents, splits, columns)):
            earlier = [replace(split, copies_within=(path,)) for split, path in zip(splits, findings, strict=True)]
            yield holding_out(earlier, held_out_hashes(earlier, holdout))


def has_same_documents(split: Split, columns: Path) -> bool:
    return np.array_equal(load_arrays(columns)["hashes"], columns_of(split.part)[0])


def with_held_out_of(splits: Sequence[Split], build: TokenizedDataset) -> list[Split]:
    """Holding out the documents that the build does, known by id and place, since their text may have been mended.

    A choice by content would take documents that stages have trained on.
    """
    files = [beside(build.folder / prefix, NAMES) for prefix in build.manifest["heldout"]]
    wanted = {name_of(line) for path in files for line in path.read_text().splitlines()}
    hashes = [
        columns_of(split.part)[0][np.fromiter((name_of(line) in wanted for line in split.part.names()), bool)]
        for split in splits
    ]
    found = np.unique(np.concatenate(hashes))
    return holding_out(splits, found) if len(found) else list(splits)


def name_of(line: str) -> tuple[str, str]:
    name = json.loads(line)
    return name["id"], name["place"]
