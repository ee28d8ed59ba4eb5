"""Compressed blocks of bytes in a file, each with a checksum."""

import os
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow
import xxhash

from midtrain_common.errors import Damaged


class Block(NamedTuple):
    """Where a block lies in its file."""

    offset: int
    stored_size: int
    size: int
    checksum: int


def append_block(file: IO[bytes], content: bytes | bytearray) -> Block:
    frame = pyarrow.Codec("zstd", 1).compress(content, asbytes=True) if content else b""
    offset = file.seek(0, os.SEEK_END)
    file.write(frame)
    return Block(offset, len(frame), len(content), xxhash.xxh3_64_intdigest(frame, len(content)))


def read_block(file: IO[bytes], block: Block, path: Path) -> bytes:
    """Returns a block's content. `path` names the file, should it be damaged."""
    if block.offset + block.stored_size > os.fstat(file.fileno()).st_size:
        raise Damaged.rebuildable(path)
    frame = os.pread(file.fileno(), block.stored_size, block.offset)
    if xxhash.xxh3_64_intdigest(frame, block.size) != block.checksum:
        raise Damaged.rebuildable(path)
    return pyarrow.Codec("zstd").decompress(frame, block.size, asbytes=True) if frame else b""
