"""Reading and writing a torch distributed checkpoint (DCP) in one process, a rectangular block at a time."""

import math
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ext.checkpoint.formats.dcp_index import DcpChunk, read_index
from megatron_ext.checkpoint.formats.inert_pickle import Inert
from midtrain_common.errors import MidtrainError

DATA_FILE_BYTES = 4 << 30
"""Once a `.distcp` file has grown past this, the writer starts the next."""


class ChunkLayout(NamedTuple):
    """Where a chunk's elements are in its file."""

    byte_offset: int
    strides: tuple[int, ...]


class DcpReader:
    """Reads any block of any tensor, however the ranks had sharded it. It runs no pickle."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = read_index(folder)
        self.layouts: dict[DcpChunk, ChunkLayout] = {}

    def read(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """Returns the block of shape `sizes` that starts at `offsets` in the tensor `key`."""
        stored = self.index.tensors[key]
        block = torch.empty(tuple(sizes), dtype=getattr(torch, stored.dtype))
        filled_elements = 0
        for chunk in stored.chunks:
            dimensions = zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True)
            overlap = [
                range(max(offset, chunk_offset), min(offset + size, chunk_offset + chunk_size))
                for offset, size, chunk_offset, chunk_size in dimensions
            ]
            if all(overlap):
                part = self._read_overlap(chunk, overlap, block.dtype)
                spans = zip(overlap, offsets, strict=True)
                block[tuple(slice(span.start - offset, span.stop - offset) for span, offset in spans)] = part
                filled_elements += part.numel()
        if filled_elements != block.numel():
            raise MidtrainError(f"{self.folder} does not hold each element of '{key}' exactly once.")
        return block

    def _read_overlap(self, chunk: DcpChunk, overlap: list[range], dtype: torch.dtype) -> Tensor:
        """Returns part of a chunk, given its global indices in each dimension. Only the bytes it spans are read."""
        byte_offset, strides = self._layout(chunk, dtype)
        sizes = [len(span) for span in overlap]
        dimensions = zip(overlap, chunk.offsets, strides, strict=True)
        first_element = sum((span.start - chunk_offset) * stride for span, chunk_offset, stride in dimensions)
        num_elements = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        flat = torch.empty(num_elements, dtype=dtype)
        with chunk.archive.path.open("rb") as file:
            file.seek(byte_offset + first_element * dtype.itemsize)
            if file.readinto(flat.view(torch.uint8).numpy().data) != num_elements * dtype.itemsize:
                raise MidtrainError(f"{chunk.archive.path} is cut short.")
        return flat.as_strided(sizes, strides)

    def _layout(self, chunk: DcpChunk, dtype: torch.dtype) -> ChunkLayout:
        if chunk not in self.layouts:
            tensor, storage_offsets = chunk.archive.unpack()
            if not isinstance(tensor, Inert) or not tensor.name.startswith("torch._utils._rebuild_tensor"):
                raise MidtrainError(f"{chunk.archive.path} holds something other than a tensor where one is listed.")
            storage, element_offset, shape, strides = tensor.arguments[:4]
            if math.prod(shape) != math.prod(chunk.sizes):
                raise MidtrainError(f"{chunk.archive.path} does not match its index.")
            # A storage is pickled as ("storage", type, key, device, size).
            byte_offset = storage_offsets[storage[2]] + element_offset * dtype.itemsize
            # Megatron saves one layer's tensor without the layer dimension that the index lists.
            missing_strides = (0,) * (len(chunk.sizes) - len(strides))
            self.layouts[chunk] = ChunkLayout(byte_offset, missing_strides + tuple(strides))
        return self.layouts[chunk]


class DcpWriter:
    """Writes a checkpoint one block at a time, since torch's own writer needs every tensor in memory at once."""

    def __init__(self, folder: Path) -> None:
        from torch.distributed.checkpoint import metadata

        self.folder = folder
        self.file_number = 0
        self.metadata = metadata.Metadata({}, storage_data={})

    def write(self, key: str, global_shape: Sequence[int], offsets: Sequence[int], block: Tensor) -> None:
        """Appends the block that starts at `offsets` in the tensor `key`."""
        from torch.distributed.checkpoint import filesystem, metadata

        file_name = f"__0_{self.file_number}.distcp"
        with (self.folder / file_name).open("ab") as file:
            start = file.tell()
            torch.save(block.clone(memory_format=torch.contiguous_format), file)
            end = file.tell()
        if end > DATA_FILE_BYTES:
            self.file_number += 1
        entry = metadata.TensorStorageMetadata(metadata.TensorProperties(block.dtype), torch.Size(global_shape), [])
        chunks = self.metadata.state_dict_metadata.setdefault(key, entry).chunks  # type: ignore[union-attr]
        chunk_id = metadata.MetadataIndex(key, torch.Size(offsets), len(chunks))
        chunks.append(metadata.ChunkStorageMetadata(torch.Size(offsets), block.shape))
        self.metadata.storage_data[chunk_id] = filesystem._StorageInfo(file_name, start, end - start)

    def close(self) -> None:
        """Writes the index."""
        (self.folder / ".metadata").write_bytes(pickle.dumps(self.metadata))
