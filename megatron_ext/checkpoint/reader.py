"""One way to read any checkpoint: rows of a tensor, under its Hugging Face name."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_ext.checkpoint.formats import megatron_index, olmo_core
from megatron_ext.checkpoint.formats.dcp import DcpReader
from megatron_ext.checkpoint.formats.dcp_index import Saved
from megatron_ext.checkpoint.formats.megatron_names import Kind, ParamMapping, Rows
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.config.architecture import EMBEDDING, HEAD, Architecture
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_foreign_json

SLAB_ELEMENTS = 1 << 22


class CheckpointReader(ABC):
    adam_step: int | None = None
    """None where there are no Adam moments."""
    remark: str | None = None

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.shapes = architecture.shapes()

    @abstractmethod
    def read(self, rows: Rows, kind: Kind = "param") -> Tensor: ...

    def read_as(self, rows: Rows, dtype: torch.dtype, kind: Kind = "param") -> Tensor:
        return round_once(self.read(rows, kind), dtype)

    def whole(self, name: str, kind: Kind = "param") -> Tensor:
        return self.read(Rows(name, 0, self.shapes[name][0]), kind)

    def slabs(self, rows: Rows) -> Iterator[Rows]:
        """The same rows, in pieces small enough that memory does not depend on the model's size."""
        step = max(SLAB_ELEMENTS // math.prod(self.shapes[rows.name][1:]), 1)
        for start in range(0, rows.count, step):
            yield Rows(rows.name, rows.start + start, min(step, rows.count - start))

    def read_fused(self, fused: ParamMapping, start: int, count: int, kind: Kind) -> Tensor:
        """Rows of a Megatron tensor, in fp32. Those past its end are vocabulary padding, and zero."""
        rows = torch.zeros(count, *fused.columns)
        for at, part in fused.placed():
            low, high = max(start, at), min(start + count, at + part.count)
            if low < high:
                rows[low - start : high - start] = self.read(Rows(part.name, part.start + low - at, high - low), kind)
        return rows

    def stored_dtypes(self) -> set[torch.dtype]:
        return {self.read(Rows(name, 0, 1)).dtype for name in self.shapes}

    def _check_tied_head(self, path: Path, head_shape: tuple[int, ...] | None) -> None:
        """A tied model may store its head as well. That is never used, so all of it must equal the embedding."""
        if head_shape is None:
            return
        slabs = self.slabs(Rows(EMBEDDING, 0, self.architecture.vocab))
        if head_shape != self.shapes[EMBEDDING] or not all(
            torch.equal(self.read(slab), self.read(Rows(HEAD, slab.start, slab.count))) for slab in slabs
        ):
            raise MidtrainError(
                f"{path}: the config ties the embedding and the head, but they differ. "
                "To keep both, set tie_word_embeddings to false."
            )

    def _check_shapes(self, path: Path, found: Mapping[str, tuple[int, ...]], keys: Mapping[str, str]) -> None:
        for name, shape in self.shapes.items():
            if found.get(keys[name]) != shape:
                held = f"has shape {found[keys[name]]}" if keys[name] in found else "is missing"
                raise MidtrainError(f"{path}: '{keys[name]}' {held}, and the config implies {shape}.")
        if extra := found.keys() - keys.values():
            raise MidtrainError(f"{path} holds '{min(extra)}', which its config has no place for.")


class TensorReader(CheckpointReader):
    """Tensors in memory."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(architecture)
        self.tensors = tensors

    def read(self, rows: Rows, kind: Kind = "param") -> Tensor:
        return self.tensors[rows.name][rows.start : rows.start + rows.count]


class RandomInitReader(CheckpointReader):
    """The same for every seed and layout."""

    def read(self, rows: Rows, kind: Kind = "param") -> Tensor:
        shape = self.shapes[rows.name]
        if len(shape) == 1:
            return torch.ones(rows.count)
        drawn = []
        for slab in self.slabs(Rows(rows.name, 0, shape[0])):
            low, high = max(rows.start - slab.start, 0), min(rows.start + rows.count - slab.start, slab.count)
            if low < high:
                generator = torch.Generator().manual_seed(int(digest([slab.name, slab.start]), 16) >> 1)
                drawn.append(torch.randn(slab.count, *shape[1:], generator=generator)[low:high])
        return torch.cat(drawn) * self.architecture.config.get("initializer_range", 0.02)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Opened for each read: a file that stays mapped counts toward the process's memory."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise MidtrainError(f"{path} is missing or damaged: {error}") from None


class HuggingFaceReader(CheckpointReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.architecture)
        index, names = checkpoint.path / "model.safetensors.index.json", {"model.safetensors"}
        if not (checkpoint.path / "model.safetensors").is_file():
            if not index.is_file():
                raise MidtrainError(f"{checkpoint.path} has no model.safetensors. Pickled .bin weights are not read.")
            names = set(read_foreign_json(index)["weight_map"].values())
        self.files: dict[str, Path] = {}
        found: dict[str, tuple[int, ...]] = {}
        for path in (checkpoint.path / name for name in sorted(names)):
            with opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    if name in found:
                        raise MidtrainError(f"'{name}' is in both {self.files[name]} and {path.name}.")
                    if not name.endswith("rotary_emb.inv_freq"):
                        self.files[name], found[name] = path, tuple(file.get_slice(name).get_shape())
        tied_head = found.pop(HEAD, None) if self.architecture.tied else None
        self._check_shapes(checkpoint.path, found, {name: name for name in self.shapes})
        self._check_tied_head(checkpoint.path, tied_head)

    def read(self, rows: Rows, kind: Kind = "param") -> Tensor:
        with opened(self.files[rows.name]) as file:
            return file.get_slice(rows.name)[rows.start : rows.start + rows.count].clone()


class OlmoCoreReader(CheckpointReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.architecture)
        self.reader = DcpReader(checkpoint.tensor_folder)
        found = {key: entry.shape for key, entry in self.reader.index.tensors.items() if key.startswith("model.")}
        tied_head = found.pop(olmo_core.stored_key(HEAD, "param"), None) if self.architecture.tied else None
        self._check_shapes(checkpoint.path, found, {name: olmo_core.stored_key(name, "param") for name in self.shapes})
        self._check_tied_head(checkpoint.path, tied_head)
        if checkpoint.has_moments:
            key = olmo_core.stored_key(EMBEDDING, "exp_avg").removesuffix("exp_avg") + "step"
            shape = self.reader.index.tensors[key].shape
            self.adam_step = int(self.reader.read(key, [0] * len(shape), shape)) or self._trainer_step(checkpoint.path)

    def _trainer_step(self, folder: Path) -> int:
        """Early releases of SkipStepAdamW never counted. From zero, bias correction would inflate warm moments."""
        if not (state := folder / "train" / "rank0.pt").is_file():
            raise MidtrainError(f"{folder}: Adam's step count is 0, and {state}, which has the trainer's, is missing.")
        step = int(Saved.whole(state).unpack()[0]["global_step"])
        self.remark = f"{folder} never advanced Adam's step count, so the trainer's count, {step:,}, is used."
        return step

    def read(self, rows: Rows, kind: Kind = "param") -> Tensor:
        key = olmo_core.stored_key(rows.name, kind)
        columns = self.shapes[EMBEDDING if rows.name == HEAD else rows.name][1:]
        return self.reader.read(key, [rows.start, *(0 for _ in columns)], [rows.count, *columns])


class MegatronReader(CheckpointReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.architecture)
        self.reader = DcpReader(checkpoint.path)
        self.stored = megatron_index.locate_all(self.reader.index, self.architecture)
        self.homes = {part.name: fused for fused in self.stored["param"] for part in fused.parts}
        if checkpoint.record:
            self.adam_step = checkpoint.record["adam_step"]
        elif checkpoint.has_moments:
            self.adam_step = megatron_index.adam_step(checkpoint.path, self.reader.index)

    def _rows(self, fused: ParamMapping, start: int, count: int, kind: Kind) -> Tensor:
        stored = self.stored[kind][fused]
        offsets = [*stored.lead, start, *(0 for _ in fused.columns)]
        box = self.reader.read(stored.key, offsets, [*(1 for _ in stored.lead), count, *fused.columns])
        return box.view(count, *fused.columns)

    def read(self, rows: Rows, kind: Kind = "param") -> Tensor:
        fused, pieces = self.homes[rows.name], []
        for at, part in fused.placed():
            low, high = max(rows.start, part.start), min(rows.start + rows.count, part.start + part.count)
            if part.name == rows.name and low < high:
                pieces.append(self._rows(fused, at + low - part.start, high - low, kind))
        return torch.cat(pieces)


def open_weights(checkpoint: Checkpoint) -> CheckpointReader:
    if checkpoint.kind == "random":
        return RandomInitReader(checkpoint.architecture)
    readers: dict[str, Any] = {"hf": HuggingFaceReader, "olmo_core": OlmoCoreReader, "megatron": MegatronReader}
    return readers[checkpoint.kind](checkpoint)


def round_once(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """torch takes fp64 to 16 bits by way of fp32, and so rounds twice. Rounding the first step to odd undoes that."""
    if tensor.dtype != torch.float64 or dtype.itemsize >= 4:
        return tensor.to(dtype)
    near = tensor.float()
    # Above zero where fp32 rounded away from zero, and zero where it was exact.
    excess = near.double().view(torch.int64).sub_(tensor.view(torch.int64)).clamp_(-1, 1).int()
    return near.view(torch.int32).sub_(excess.clamp(min=0)).bitwise_or_(excess.abs_()).view(torch.float32).to(dtype)
