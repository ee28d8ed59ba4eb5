"""A part's texts and names on disk, in compressed blocks with an index, so that a document costs one block to read."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow
import xxhash

TEXTS = "texts.blocks"
"""Two zstd frames for each block: each text's size as int32 and then the texts as UTF-8; and the lines of names."""
TEXT_INDEX = "texts.index"
"""An `INDEX_ROW` for each frame."""
RELEASED_TEXTS = "texts.zst"
"""The first release's texts: one stream of each text after its size in 8 bytes. Its names lie beside its tokens."""
INDEX_ROW = np.dtype([(name, "<u8") for name in ("documents", "size", "stored_size", "checksum")])
"""A frame's number of documents, its bytes before and after compression, and a checksum of the latter."""
TEXT_FRAME, NAME_FRAME = range(2)
SIZE = np.dtype("<i4")


class TextBatch(NamedTuple):
    """The texts of consecutive documents of a part, as UTF-8."""

    first: int
    """The number of its first document."""
    data: np.ndarray
    """uint8 [bytes], read-only: the texts end to end."""
    offsets: np.ndarray
    """int64 [documents + 1]: where each text starts in `data`, and where the last one ends."""

    @staticmethod
    def of(texts: Sequence[str], first: int = 0) -> "TextBatch":
        encoded = list(map(str.encode, texts))
        sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return TextBatch(first, np.frombuffer(b"".join(encoded), np.uint8), offsets_of(sizes))

    @property
    def size(self) -> int:
        """The number of documents."""
        return len(self.offsets) - 1

    def text(self, index: int) -> str:
        """Returns the text of document `first + index`."""
        return str(self.data[self.offsets[index] : self.offsets[index + 1]].data, "utf-8")

    def texts(self) -> list[str]:
        content = self.data.tobytes()
        return [content[start:end].decode() for start, end in pairwise(self.offsets.tolist())]


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Returns where each of some pieces [n] starts when they are laid end to end, and the total last [n + 1]."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


class TextWriter:
    """Writes a part's texts, a block at a time."""

    def __init__(self, blocks: BinaryIO, index: BinaryIO) -> None:
        self._blocks = blocks
        self._index = index
        self._codec = pyarrow.Codec("zstd", 1)
        self.text_bytes = 0

    def add(self, texts: Sequence[str], name_lines: bytes) -> None:
        """Appends a block of one or more documents."""
        encoded = list(map(str.encode, texts))
        sizes = np.fromiter(map(len, encoded), SIZE, len(encoded))
        for content in (b"".join([sizes.data, *encoded]), name_lines):
            frame = self._codec.compress(content)
            self._blocks.write(frame)
            row = (len(texts), len(content), len(frame), xxhash.xxh3_64_intdigest(frame))
            self._index.write(np.array(row, INDEX_ROW).tobytes())
        self.text_bytes += int(sizes.sum())


@contextmanager
def text_writer(folder: Path) -> Iterator[TextWriter]:
    with (folder / TEXTS).open("wb") as blocks, (folder / TEXT_INDEX).open("wb") as index:
        yield TextWriter(blocks, index)


class TextIndex:
    """The index of a part's blocks. Its methods raise ValueError if the part's files are damaged."""

    def __init__(self, folder: Path, documents: int) -> None:
        self._path = folder / TEXTS
        self._rows = np.frombuffer((folder / TEXT_INDEX).read_bytes(), INDEX_ROW)
        self._firsts = offsets_of(self._rows["documents"][TEXT_FRAME::2])
        self._offsets = offsets_of(self._rows["stored_size"])
        if self._firsts[-1] != documents or self._offsets[-1] != self._path.stat().st_size:
            raise ValueError("the index does not describe the part")

    def _frames(self, kind: int, numbers: Sequence[int] | None) -> Iterator[tuple[int, int, bytes]]:
        """Yields the first document, number of documents and content of each block that holds one of `numbers`."""
        blocks: Iterable[int] = range(len(self._firsts) - 1)
        if numbers is not None:
            blocks = np.unique(np.searchsorted(self._firsts, numbers, side="right") - 1).tolist()
        codec = pyarrow.Codec("zstd")
        with self._path.open("rb", buffering=0) as file:
            for block in blocks:
                documents, size, stored_size, checksum = self._rows[2 * block + kind].tolist()
                frame = os.pread(file.fileno(), stored_size, self._offsets[2 * block + kind])
                if xxhash.xxh3_64_intdigest(frame) != checksum or size >= 2**31:
                    raise ValueError("a block does not match its checksum")
                try:
                    content = codec.decompress(frame, size, asbytes=True)
                except OSError as error:
                    raise ValueError(str(error)) from None
                yield int(self._firsts[block]), documents, content

    def batches(self, numbers: Sequence[int] | None = None) -> Iterator[TextBatch]:
        """Yields the texts of the blocks that hold the documents with these numbers, or else of all blocks."""
        for first, documents, content in self._frames(TEXT_FRAME, numbers):
            sizes = np.frombuffer(content, SIZE, documents)
            yield TextBatch(first, np.frombuffer(content, np.uint8)[sizes.nbytes :], offsets_of(sizes))

    def name_blocks(self, numbers: Sequence[int] | None = None) -> Iterator[tuple[int, bytes]]:
        """Yields the first document and the lines of names of the same blocks."""
        return ((first, lines) for first, _, lines in self._frames(NAME_FRAME, numbers))


def released_texts(folder: Path) -> Iterator[str]:
    """Yields the texts of a part that the first release wrote."""
    with io.BufferedReader(pyarrow.input_stream(folder / RELEASED_TEXTS), 1 << 20) as file:
        while size := file.read(8):
            yield file.read(int.from_bytes(size)).decode()
