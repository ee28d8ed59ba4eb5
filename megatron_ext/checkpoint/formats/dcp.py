"""Reading and writing a torch distributed checkpoint (DCP) in one process, a rectangular block at a time."""

import math
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron_ext.checkpoint.formats.dcp_index import DcpChunk, read_index
from megatron_ext.checkpoint.formats.torch_files import StoredTensor
from midtrain_common.errors import MidtrainError

DATA_FILE_BYTES = 4 << 30
"""Once a `.distcp` file has grown past this, the writer starts the next."""


class DcpReader:
    """Reads any block of any tensor, however the ranks had sharded it. It runs no pickle."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = read_index(folder)
        self.located: dict[DcpChunk, StoredTensor] = {}
        self.bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        """For each tensor that was read, where its chunks start and end, each [chunks, dimensions]."""

    def read(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """Returns the block of shape `sizes` that starts at `offsets` in the tensor `key`."""
        stored = self.index.tensors[key]
        block = torch.empty(tuple(sizes), dtype=getattr(torch, stored.dtype))
        filled_elements = 0
        for chunk in self._chunks_near(key, offsets, sizes):
            dimensions = zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True)
            overlap = [
                range(max(offset, chunk_offset), min(offset + size, chunk_offset + chunk_size))
                for offset, size, chunk_offset, chunk_size in dimensions
            ]
            if all(overlap):
                starts = [span.start - offset for span, offset in zip(overlap, chunk.offsets, strict=True)]
                part = self._locate(chunk, stored.dtype).read(starts, [len(span) for span in overlap])
                spans = zip(overlap, offsets, strict=True)
                block[tuple(slice(span.start - offset, span.stop - offset) for span, offset in spans)] = part
                filled_elements += part.numel()
        if filled_elements != block.numel():
            raise MidtrainError(f"{self.folder} does not hold each element of '{key}' exactly once.")
        return block

    def _chunks_near(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> list[DcpChunk]:
        """Returns the chunks that may hold part of a block. A tensor of all layers' experts has over ten thousand."""
        chunks = self.index.tensors[key].chunks
        if len(chunks) <= 1:
            return list(chunks)
        if key not in self.bounds:
            starts = np.array([chunk.offsets for chunk in chunks])
            self.bounds[key] = starts, starts + np.array([chunk.sizes for chunk in chunks])
        starts, ends = self.bounds[key]
        overlaps = ((starts < np.add(offsets, sizes)) & (ends > offsets)).all(axis=1)
        return [chunks[index] for index in np.flatnonzero(overlaps)]

    def _locate(self, chunk: DcpChunk, dtype: str) -> StoredTensor:
        if chunk not in self.located:
            tensor = chunk.archive.locate(*chunk.archive.unpack())
            if not tensor:
                raise MidtrainError(f"{chunk.archive.path} holds something other than a tensor where one is listed.")
            if math.prod(tensor.shape) != math.prod(chunk.sizes):
                raise MidtrainError(f"{chunk.archive.path} does not match its index.")
            # Megatron saves one layer's tensor without the layer dimension that the index lists.
            missing_strides = (0,) * (len(chunk.sizes) - len(tensor.strides))
            strides = missing_strides + tensor.strides
            self.located[chunk] = replace(tensor, dtype=dtype, shape=chunk.sizes, strides=strides)
        return self.located[chunk]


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
