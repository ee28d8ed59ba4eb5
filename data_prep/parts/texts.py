"""A part's texts on disk: compressed blocks of documents with an index, so that a document costs one block to read."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow
import xxhash

TEXTS = "texts.blocks"
"""A zstd frame for each block. It holds each document's size as int32, and then the texts as UTF-8."""
TEXT_INDEX = "texts.index"
"""An `INDEX_ROW` for each block."""
RELEASED_TEXTS = "texts.zst"
"""The first release's file in place of both: one stream of each document's text, after its size in 8 bytes."""
INDEX_ROW = np.dtype([(name, "<u8") for name in ("documents", "size", "stored_size", "checksum", "names_size")])
"""A block's number of documents, its bytes before and after compression, and the bytes of its lines of names."""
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

    def add(self, batch: TextBatch, names_size: int) -> None:
        """Appends a block, whose documents' lines in the file of names have `names_size` bytes."""
        content = b"".join([np.diff(batch.offsets).astype(SIZE).data, batch.data.data])
        frame = self._codec.compress(content)
        self._blocks.write(frame)
        row = (batch.size, len(content), len(frame), xxhash.xxh3_64_intdigest(frame), names_size)
        self._index.write(np.array(row, INDEX_ROW).tobytes())
        self.text_bytes += len(batch.data)


@contextmanager
def text_writer(folder: Path) -> Iterator[TextWriter]:
    with (folder / TEXTS).open("wb") as blocks, (folder / TEXT_INDEX).open("wb") as index:
        yield TextWriter(blocks, index)


class TextIndex:
    """The index of a part's blocks. Its methods raise ValueError if the part's files are damaged."""

    def __init__(self, folder: Path, documents: int) -> None:
        self._folder = folder
        self._rows = np.frombuffer((folder / TEXT_INDEX).read_bytes(), INDEX_ROW)
        self._firsts = offsets_of(self._rows["documents"])
        if self._firsts[-1] != documents:
            raise ValueError("the index has another number of documents than the part")

    def _blocks_of(self, numbers: Sequence[int] | None) -> Iterable[int]:
        if numbers is None:
            return range(len(self._rows))
        return np.unique(np.searchsorted(self._firsts, numbers, side="right") - 1).tolist()

    def _stored(self, path: Path, size_column: str, numbers: Sequence[int] | None) -> Iterator[tuple[int, bytes]]:
        """Yields each block that holds one of the documents, or else every block, with its bytes in that file."""
        offsets = offsets_of(self._rows[size_column]).tolist()
        if offsets[-1] != path.stat().st_size:
            raise ValueError("the file has another size than its index says")
        with path.open("rb") as file:
            for block in self._blocks_of(numbers):
                file.seek(offsets[block])
                yield block, file.read(offsets[block + 1] - offsets[block])

    def batches(self, numbers: Sequence[int] | None = None) -> Iterator[TextBatch]:
        """Yields the blocks that hold the documents with these numbers, or else all blocks."""
        codec = pyarrow.Codec("zstd")
        for block, frame in self._stored(self._folder / TEXTS, "stored_size", numbers):
            documents, size, _, checksum, _ = self._rows[block].tolist()
            if xxhash.xxh3_64_intdigest(frame) != checksum or size >= 2**31:
                raise ValueError("a block does not match its checksum")
            content = codec.decompress(frame, size, asbytes=True)
            sizes = np.frombuffer(content, SIZE, documents)
            yield TextBatch(
                int(self._firsts[block]), np.frombuffer(content, np.uint8)[sizes.nbytes :], offsets_of(sizes)
            )

    def name_lines(self, path: Path, numbers: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Yields the number and line of each document in the blocks that hold these, from the file of names."""
        for block, lines in self._stored(path, "names_size", numbers):
            yield from enumerate(lines.splitlines(), int(self._firsts[block]))


def released_texts(folder: Path) -> Iterator[str]:
    """Yields the texts of a part that the first release wrote."""
    with io.BufferedReader(pyarrow.input_stream(folder / RELEASED_TEXTS), 1 << 20) as file:
        while size := file.read(8):
            yield file.read(int.from_bytes(size)).decode()
