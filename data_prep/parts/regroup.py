"""A shuffle by key through the disk: documents that share a key come together, wherever in a source they stand."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from midtrain_common.files import digest

SPILL_FORMAT = 2
"""Part of a spill folder's name. A pickle names its classes by module path, so raise this when Document, Dropped or
a class of a record's values moves or changes. An interrupted build then spills again, and reads no older spill."""
ITEMS_FILE = "items"
INDEX_FILE = "index.npy"


def spill(items: Iterable[DocumentOrDrop], key: Callable[[Document], str], group_count: int, folder: Path) -> None:
    """Pickles one task's items into the folder, with an index [items, 2] of each one's group and byte offset."""
    index = []
    with (folder / ITEMS_FILE).open("wb") as file:
        for item in items:
            item_key = key(item) if isinstance(item, Document) else item.id
            index.append((int(digest(item_key), 16) % group_count, file.tell()))
            pickle.dump(item, file)
    np.save(folder / INDEX_FILE, np.array(index, np.int64).reshape(-1, 2))


@dataclass(frozen=True)
class SpilledGroup:
    """The items of one group, read from the given tasks' spill folders in order."""

    spills: tuple[Path, ...]
    group: int

    def items(self) -> Iterator[DocumentOrDrop]:
        for folder in self.spills:
            index = np.load(folder / INDEX_FILE)
            with (folder / ITEMS_FILE).open("rb") as file:
                for offset in index[index[:, 0] == self.group, 1].tolist():
                    file.seek(offset)
                    yield pickle.load(file)
