"""Spare copies of the files that cannot be made again, such as a run's metrics, and mending those files from them.

A file's spare is the folder `.NAME.spare` beside it. Each piece there holds a range of the file, and is named
`START-END-CHECKSUM`. So a growing log costs only its new bytes, and the file is checked without reading the pieces.

A file that has a spare may be appended to. Any other change must go through this module, or `mend` would undo it.
Callers see to it that a file has one writer at a time.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from midtrain_common.errors import Damaged
from midtrain_common.files import Json, json_bytes, parse_json, read_json, write_bytes

SUFFIX = ".spare"
PIECE_BYTES = 1 << 26


class Piece(NamedTuple):
    """A copy of the bytes from `start` up to `end`."""

    start: int
    end: int
    checksum: str
    path: Path

    def is_copy_of(self, content: bytes) -> bool:
        return xxhash.xxh3_64_hexdigest(content) == self.checksum


def spare_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}{SUFFIX}")


def files_with_spares(folder: Path) -> list[Path]:
    """Returns the paths in a folder that have a spare. The files themselves may have been deleted."""
    return [folder / spare.name[1:].removesuffix(SUFFIX) for spare in sorted(folder.glob(f".*{SUFFIX}"))]


def pieces_of(path: Path) -> list[Piece]:
    names = ((piece.name.split("-"), piece) for piece in spare_folder(path).glob("[0-9]*-*-*"))
    return sorted(Piece(int(start), int(end), checksum, piece) for (start, end, checksum), piece in names)


def spared_bytes(path: Path) -> int:
    """Returns how much of the file its spare holds."""
    return max((piece.end for piece in pieces_of(path)), default=0)


def write_piece(path: Path, start: int, content: bytes) -> None:
    write_bytes(spare_folder(path) / f"{start}-{start + len(content)}-{xxhash.xxh3_64_hexdigest(content)}", content)


def keep_spare(path: Path) -> None:
    """Copies the bytes that were appended since the last call. They must have been flushed."""
    start = spared_bytes(path)
    with path.open("rb") as file:
        file.seek(start)
        while content := file.read(PIECE_BYTES):
            write_piece(path, start, content)
            start += len(content)


def drop_spare(path: Path, kept_bytes: int = 0) -> None:
    """Deletes the pieces that reach past `kept_bytes`, from the last on, so that a kill leaves no gap."""
    for piece in reversed(pieces_of(path)):
        if piece.end > kept_bytes:
            piece.path.unlink()


def cut(path: Path, kept_bytes: int) -> None:
    """Truncates a file and its spare. It creates the file if that is missing."""
    drop_spare(path, kept_bytes)
    with path.open("ab") as file:
        file.truncate(kept_bytes)
    keep_spare(path)


def write_with_spare(path: Path, content: bytes) -> None:
    """Writes a file atomically, and then its spare."""
    drop_spare(path)
    write_bytes(path, content)
    keep_spare(path)


def damaged_pieces(path: Path) -> Iterator[Piece]:
    """Yields the pieces whose range of the file has changed. A deleted file has none: it may be meant to go."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for piece in pieces_of(path):
            file.seek(piece.start)
            if not piece.is_copy_of(file.read(piece.end - piece.start)):
                yield piece


def mend(path: Path) -> bool:
    """Writes a file's damaged ranges back from its spare, and returns whether there were any."""
    pieces = list(damaged_pieces(path))
    for piece in pieces:
        if not piece.is_copy_of(content := piece.path.read_bytes()):
            raise Damaged(
                f"{path} is damaged, and so is its spare copy. Restore it, or delete {spare_folder(path)} to go on "
                "with the file as it is."
            )
        with path.open("r+b") as file:
            file.seek(piece.start)
            file.write(content)
    return bool(pieces)


def write_json_with_spare(path: Path, content: Json) -> None:
    """Writes the spare first, so that it is there as soon as the file is. The file's own checksum says which counts."""
    text = json_bytes(content)
    drop_spare(path)
    write_piece(path, 0, text)
    write_bytes(path, text)


def read_json_or_spare(path: Path) -> Json:
    """`read_json` for a file that `write_json_with_spare` wrote. It writes nothing, so any command may call it."""
    with suppress(Damaged):
        return read_json(path)
    with suppress(Damaged):
        return parse_json(b"".join(piece.path.read_bytes() for piece in pieces_of(path)), path)
    raise Damaged(f"{path} is damaged, and has no spare copy that is whole. Restore it.")
