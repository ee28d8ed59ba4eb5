"""Bringing together, by way of the disk, documents that share a key, wherever in a source they stand."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from midtrain_common.files import digest


def spill(items: Iterable[DocumentOrDrop], key: Callable[[Document], str], groups: int, draft: Path) -> None:
    """One task's items, with an index of where each group's stand."""
    index = []
    with (draft / "items").open("wb") as file:
        for item in items:
            index.append((int(digest(key(item) if isinstance(item, Document) else item.id), 16) % groups, file.tell()))
            pickle.dump(item, file)
    np.save(draft / "index.npy", np.array(index, np.int64).reshape(-1, 2))


@dataclass(frozen=True)
class Group:
    """All items of one group, from every task's spill."""

    spills: tuple[Path, ...]
    number: int

    def items(self) -> Iterator[DocumentOrDrop]:
        for folder in self.spills:
            index = np.load(folder / "index.npy")
            with (folder / "items").open("rb") as file:
                for offset in index[index[:, 0] == self.number, 1].tolist():
                    file.seek(offset)
                    yield pickle.load(file)
