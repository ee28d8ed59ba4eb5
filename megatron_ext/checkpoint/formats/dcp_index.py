"""The index of a torch distributed checkpoint (DCP), which both OLMo-core and Megatron write. Needs no torch."""

import io
import os
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron_ext.checkpoint.formats.inert_pickle import Inert, load_inert
from midtrain_common.errors import MidtrainError

ZIP_NAME_LENGTH_OFFSET = 26
"""Where a zip entry's local header holds two 16-bit lengths, of its name and of its extra field. Its data follows."""


class ByteRange(io.RawIOBase):
    """A read-only, seekable view of `length` bytes of a file, from `offset`."""

    def __init__(self, file: BinaryIO, offset: int, length: int) -> None:
        self.file = file
        self.offset = offset
        self.length = length
        self.position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.length}[whence]
        self.position = max(origin + position, 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        self.file.seek(self.offset + self.position)
        content = self.file.read(max(min(len(buffer), self.length - self.position), 0))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


class UnpackedArchive(NamedTuple):
    """What a `TorchArchive` holds."""

    content: Any
    """The saved object, as `load_inert` reads it."""
    storage_offsets: dict[str, int]
    """Where in the file the bytes of each tensor storage start, by the storage's key."""


@dataclass(frozen=True)
class TorchArchive:
    """The bytes that one `torch.save` wrote into a file: a zip archive with a pickle and uncompressed storages."""

    path: Path
    offset: int
    length: int

    @staticmethod
    def of_file(path: Path) -> "TorchArchive":
        """Returns the archive that fills a whole file."""
        return TorchArchive(path, 0, path.stat().st_size)

    def unpack(self) -> UnpackedArchive:
        """Reads the pickle without running it, and finds the storages without reading them."""
        try:
            with self.path.open("rb") as file, zipfile.ZipFile(ByteRange(file, self.offset, self.length)) as archive:
                storage_offsets = {}
                for entry in archive.infolist():
                    if Path(entry.filename).parent.name == "data":
                        file.seek(self.offset + entry.header_offset + ZIP_NAME_LENGTH_OFFSET)
                        name_length, extra_length = struct.unpack("<HH", file.read(4))
                        storage_offsets[Path(entry.filename).name] = file.tell() + name_length + extra_length
                pickle_name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return UnpackedArchive(load_inert(archive.read(pickle_name)), storage_offsets)
        except Exception as error:  # A damaged pickle can raise anything.
            raise MidtrainError(f"{self.path} is damaged or missing: {error}") from None


@dataclass(frozen=True)
class DcpChunk:
    """A rectangular part of a tensor, which one rank saved."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    archive: TorchArchive


@dataclass(frozen=True)
class DcpTensor:
    """A tensor's global shape and dtype, and the chunks that it is stored in."""

    shape: tuple[int, ...]
    dtype: str
    chunks: list[DcpChunk]


@dataclass(frozen=True)
class DcpIndex:
    """What a checkpoint's `.metadata` lists, by state dict key."""

    tensors: dict[str, DcpTensor]
    objects: dict[str, TorchArchive]
    """The values that are not tensors."""


def read_index(folder: Path) -> DcpIndex:
    """Reads a checkpoint's `.metadata`, without running its pickle."""
    try:
        return parse_index(load_inert((folder / ".metadata").read_bytes()).state, folder)
    except Exception as error:  # A damaged pickle can raise anything.
        raise MidtrainError(f"{folder / '.metadata'} is no whole checkpoint index: {error}") from None


def parse_size(pickled: Any) -> tuple[int, ...]:
    """Returns a pickled `torch.Size`, tuple or None as a tuple."""
    return tuple(pickled.arguments[0] if isinstance(pickled, Inert) else pickled or ())


def parse_index(metadata: dict[str, Any], folder: Path) -> DcpIndex:
    """Returns the index, given the fields of torch's pickled `Metadata`."""
    archives = {}
    for chunk_id, storage_info in metadata["storage_data"].items():
        relative_path = Path(storage_info.state["relative_path"])
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise ValueError(f"it points outside its folder, to {relative_path}")
        archive = TorchArchive(folder / relative_path, storage_info.state["offset"], storage_info.state["length"])
        archives[chunk_id.state["fqn"], parse_size(chunk_id.state.get("offset"))] = archive
    index = DcpIndex({}, {})
    for key, entry in metadata["state_dict_metadata"].items():
        if entry.name.endswith("BytesStorageMetadata"):
            index.objects[key] = archives[key, ()]
            continue
        sizes_by_offsets = {
            parse_size(chunk.state["offsets"]): parse_size(chunk.state["sizes"]) for chunk in entry.state["chunks"]
        }
        chunks = [
            DcpChunk(offsets, sizes, archives[key, offsets])
            for offsets, sizes in sizes_by_offsets.items()
            if 0 not in sizes
        ]
        dtype = entry.state["properties"].state[0].name.removeprefix("torch.")
        index.tensors[key] = DcpTensor(parse_size(entry.state["size"]), dtype, chunks)
    return index
