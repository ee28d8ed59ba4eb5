"""`.npz` files whose arrays are written and read in chunks, so that a table of any length needs little memory.

An array's first chunk has its name, and the later ones are `NAME.1`, `NAME.2` and so on. `load_arrays` joins them.
"""

import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from midtrain_common.errors import Damaged

CHUNK_BYTES = 1 << 22
Columns = dict[str, np.ndarray]


class ColumnWriter:
    """Appends rows to the arrays of a new file. An array that was given no row at all is absent."""

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path, "w")
        self._pending: dict[str, list[np.ndarray]] = defaultdict(list)
        self._pending_bytes = 0
        self._chunks = Counter[str]()

    def append(self, **columns: np.ndarray) -> None:
        for name, column in columns.items():
            self._pending[name].append(column)
            self._pending_bytes += column.nbytes
        if self._pending_bytes >= CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        for name, pieces in self._pending.items():
            member = f"{name}.{self._chunks[name]}" if self._chunks[name] else name
            with self._archive.open(f"{member}.npy", "w", force_zip64=True) as file:
                np.save(file, np.concatenate(pieces), allow_pickle=False)
            self._chunks[name] += 1
        self._pending.clear()
        self._pending_bytes = 0

    def close(self) -> None:
        self._flush()
        self._archive.close()


@contextmanager
def opened(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Opens an .npz file. Its zip checksums are verified as it is read."""
    try:
        with np.load(path) as saved:
            yield saved
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise Damaged.rebuildable(path) from None


def members_by_array(saved: np.lib.npyio.NpzFile) -> dict[str, list[str]]:
    members = defaultdict(list)
    for member in saved.files:
        members[member.partition(".")[0]].append(member)
    return members


def each_chunk(path: Path) -> Iterator[Columns]:
    """Yields the chunks of a file to whose arrays rows were always appended together."""
    with opened(path) as saved:
        members = members_by_array(saved)
        for chunk in zip(*members.values(), strict=True):
            yield {name: saved[member] for name, member in zip(members, chunk, strict=True)}


def joined_chunks(path: Path) -> Columns:
    with opened(path) as saved:
        return {
            name: np.concatenate([saved[member] for member in members]) if members[1:] else saved[name]
            for name, members in members_by_array(saved).items()
        }
