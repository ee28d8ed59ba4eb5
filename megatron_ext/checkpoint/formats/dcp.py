"""Reading and writing the tensors of a torch distributed checkpoint, a box at a time, in one process."""

import math
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.checkpoint.formats.dcp_index import Chunk, read_index
from midtrain_common.errors import MidtrainError

DATA_FILE_BYTES = 4 << 30


class DcpReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = read_index(folder)
        self.layouts: dict[Chunk, tuple[int, tuple[int, ...]]] = {}

    def read(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        entry = self.index.tensors[key]
        box = torch.empty(tuple(sizes), dtype=getattr(torch, entry.dtype))
        filled = 0
        for chunk in entry.chunks:
            spans = [
                (max(at, chunk_at), min(at + size, chunk_at + chunk_size))
                for at, size, chunk_at, chunk_size in zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True)
            ]
            if all(start < end for start, end in spans):
                part = self._read_chunk(chunk, spans, box.dtype)
                box[tuple(slice(start - at, end - at) for (start, end), at in zip(spans, offsets, strict=True))] = part
                filled += part.numel()
        if filled != box.numel():
            raise MidtrainError(f"{self.folder} does not hold each element of '{key}' exactly once.")
        return box

    def _read_chunk(self, chunk: Chunk, spans: list[tuple[int, int]], dtype: torch.dtype) -> Tensor:
        """Only the bytes from the first wanted element to the last."""
        start, strides = self._layout(chunk, dtype)
        sizes = [end - begin for begin, end in spans]
        skipped = sum((span[0] - at) * stride for span, at, stride in zip(spans, chunk.offsets, strides, strict=True))
        count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        flat = torch.empty(count, dtype=dtype)
        with chunk.saved.path.open("rb") as file:
            file.seek(start + skipped * dtype.itemsize)
            if file.readinto(flat.view(torch.uint8).numpy().data) != count * dtype.itemsize:
                raise MidtrainError(f"{chunk.saved.path} is cut short.")
        return flat.as_strided(sizes, strides)

    def _layout(self, chunk: Chunk, dtype: torch.dtype) -> tuple[int, tuple[int, ...]]:
        if chunk not in self.layouts:
            tensor, starts = chunk.saved.unpack()
            if not getattr(tensor, "name", "").startswith("torch._utils._rebuild_tensor"):
                raise MidtrainError(f"{chunk.saved.path} holds something other than a tensor where one is listed.")
            storage, offset, shape, strides = tensor.arguments[:4]
            if math.prod(shape) != math.prod(chunk.sizes):
                raise MidtrainError(f"{chunk.saved.path} does not match its index.")
            padding = (0,) * (len(chunk.sizes) - len(strides))
            self.layouts[chunk] = starts[storage[2]] + offset * dtype.itemsize, padding + tuple(strides)
        return self.layouts[chunk]


class DcpWriter:
    """torch's own writer wants every tensor at once."""

    def __init__(self, folder: Path) -> None:
        from torch.distributed.checkpoint import metadata

        self.folder, self.files = folder, 0
        self.metadata = metadata.Metadata({}, storage_data={})

    def write(self, key: str, shape: Sequence[int], offsets: Sequence[int], box: Tensor) -> None:
        from torch.distributed.checkpoint import filesystem, metadata

        name = f"__0_{self.files}.distcp"
        with (self.folder / name).open("ab") as file:
            start = file.tell()
            torch.save(box.clone(memory_format=torch.contiguous_format), file)
            end = file.tell()
        self.files += end > DATA_FILE_BYTES
        described = metadata.TensorStorageMetadata(metadata.TensorProperties(box.dtype), torch.Size(shape), [])
        chunks = self.metadata.state_dict_metadata.setdefault(key, described).chunks  # type: ignore[union-attr]
        where = metadata.MetadataIndex(key, torch.Size(offsets), len(chunks))
        chunks.append(metadata.ChunkStorageMetadata(torch.Size(offsets), box.shape))
        self.metadata.storage_data[where] = filesystem._StorageInfo(name, start, end - start)

    def close(self) -> None:
        (self.folder / ".metadata").write_bytes(pickle.dumps(self.metadata))
