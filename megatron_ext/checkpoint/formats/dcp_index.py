"""The index of a torch distributed checkpoint, which both OLMo-core and Megatron write. Needs no torch."""

import io
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ext.checkpoint.formats.inert_pickle import load_inert
from midtrain_common.errors import MidtrainError


class ByteRange(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: BinaryIO, offset: int, length: int) -> None:
        self.file, self.offset, self.length, self.position = file, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        self.position = max(position + (0, self.position, self.length)[whence], 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        self.file.seek(self.offset + self.position)
        content = self.file.read(max(min(len(buffer), self.length - self.position), 0))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


@dataclass(frozen=True)
class Saved:
    """The bytes of one `torch.save`: a zip archive with a pickle and raw storages."""

    path: Path
    offset: int
    length: int

    def unpack(self) -> tuple[Any, dict[str, int]]:
        """The inert object, and where in the file each storage starts."""
        try:
            with self.path.open("rb") as file, zipfile.ZipFile(ByteRange(file, self.offset, self.length)) as archive:
                starts = {}
                for entry in archive.infolist():
                    if Path(entry.filename).parent.name == "data":
                        file.seek(self.offset + entry.header_offset + 26)
                        starts[Path(entry.filename).name] = file.tell() + 4 + sum(struct.unpack("<HH", file.read(4)))
                pickled = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return load_inert(archive.read(pickled)), starts
        except Exception as error:  # A damaged pickle can raise anything.
            raise MidtrainError(f"{self.path} is damaged or missing: {error}") from None

    @staticmethod
    def whole(path: Path) -> "Saved":
        return Saved(path, 0, path.stat().st_size)


@dataclass(frozen=True)
class Chunk:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    saved: Saved


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    dtype: str
    chunks: list[Chunk]


@dataclass(frozen=True)
class Index:
    tensors: dict[str, Entry]
    objects: dict[str, Saved]


def read_index(folder: Path) -> Index:
    try:
        return parse_index(load_inert((folder / ".metadata").read_bytes()).state, folder)
    except Exception as error:  # A damaged pickle can raise anything.
        raise MidtrainError(f"{folder / '.metadata'} is no whole checkpoint index: {error}") from None


def size_of(pickled: Any) -> tuple[int, ...]:
    return tuple(pickled.arguments[0] if hasattr(pickled, "arguments") else pickled or ())


def parse_index(metadata: dict[str, Any], folder: Path) -> Index:
    places = {}
    for key, stored in metadata["storage_data"].items():
        name = Path(stored.state["relative_path"])
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"it points outside its folder, to {name}")
        place = Saved(folder / name, stored.state["offset"], stored.state["length"])
        places[key.state["fqn"], size_of(key.state.get("offset"))] = place
    index = Index({}, {})
    for key, described in metadata["state_dict_metadata"].items():
        if described.name.endswith("BytesStorageMetadata"):
            index.objects[key] = places[key, ()]
            continue
        boxes = {size_of(box.state["offsets"]): size_of(box.state["sizes"]) for box in described.state["chunks"]}
        chunks = [Chunk(at, sizes, places[key, at]) for at, sizes in boxes.items() if 0 not in sizes]
        dtype = described.state["properties"].state[0].name.removeprefix("torch.")
        index.tensors[key] = Entry(size_of(described.state["size"]), dtype, chunks)
    return index
