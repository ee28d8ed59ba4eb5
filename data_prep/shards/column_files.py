"""`.npz` files whose arrays are written and read in chunks, so that a table of any length needs little memory.

An array's first chunk has its name, and the later ones are `NAME.1`, `NAME.2` and so on. `load_arrays` joins them.
"""

import errno
import io
import zipfile
import zlib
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


class ArrayFile:
    """An open .npz file. `np.load` would skip the zip checksum of an array whose damaged header makes it shorter."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        # No member is written with a comment. One with a damaged length swallows the entries after it.
        if any(member.comment for member in archive.infolist()):
            raise zipfile.BadZipFile
        self._archive = archive
        self.files = [name.removesuffix(".npy") for name in archive.namelist()]

    def __getitem__(self, name: str) -> np.ndarray:
        return np.lib.format.read_array(io.BytesIO(self._archive.read(f"{name}.npy")))


@contextmanager
def opened(path: Path) -> Iterator[ArrayFile]:
    """Opens an .npz file. Its zip checksums are verified as it is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield ArrayFile(archive)
    # Damage to the directory can also ask for a password or a compression, or point before the file's start.
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError, RuntimeError, zlib.error):
        raise Damaged.rebuildable(path) from None
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise Damaged.rebuildable(path) from None
        raise


def members_by_array(saved: ArrayFile) -> dict[str, list[str]]:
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
