"""`CheckpointReader`: one way to read any checkpoint, as rows of a tensor under its Hugging Face name."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_ext.checkpoint.formats import hf_files, hf_names, megatron_index, olmo_core, olmo_trainer
from megatron_ext.checkpoint.formats.dcp import DcpReader
from megatron_ext.checkpoint.formats.hf_convolutions import joined_shapes, rows_in_files
from megatron_ext.checkpoint.formats.megatron_names import MOMENT_KINDS, ParamMapping, RowRange, StateKind
from megatron_ext.checkpoint.formats.torch_files import StoredTensor, TorchArchive
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.config.architecture import EMBEDDING, HEAD, Architecture
from megatron_ext.config.sizes import Shape
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest

SLAB_ELEMENTS = 1 << 22
"""The size of a slab: the range of rows that conversion, export and soups hold in memory at a time."""
MOST_PADDING_ROWS = 2048
"""More rows than any vocabulary is padded with. Padding may be zero."""


class CheckpointReader(ABC):
    """A model's state dict and Adam moments, read lazily. A format needs only to implement `read`."""

    adam_step: int | None = None
    """Adam's step count, or None if there are no moments."""
    note: str | None = None
    """Something that the user should be told if the moments are used."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.shapes = architecture.shapes()

    @abstractmethod
    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        """Returns rows of a parameter or of its moment, [rows.count, ...], in the stored dtype."""

    def read_as(self, rows: RowRange, dtype: torch.dtype, kind: StateKind = "param") -> Tensor:
        """Returns the same rows as `read`, correctly rounded to `dtype`."""
        return round_once(self.read(rows, kind), dtype)

    def all_rows(self, name: str) -> RowRange:
        return RowRange(name, 0, self.shapes[name][0])

    def slabs(self, rows: RowRange) -> Iterator[RowRange]:
        """Yields the same rows in slabs, so that memory does not depend on the model's size."""
        rows_per_slab = max(SLAB_ELEMENTS // math.prod(self.shapes[rows.name][1:]), 1)
        for start in range(0, rows.count, rows_per_slab):
            yield RowRange(rows.name, rows.start + start, min(rows_per_slab, rows.count - start))

    def read_megatron_rows(self, mapping: ParamMapping, start: int, count: int, kind: StateKind) -> Tensor:
        """Returns rows of an unsharded Megatron parameter, [count, ...], in fp32. Vocabulary padding reads as zero."""
        rows = torch.zeros(count, *mapping.row_shape)
        for offset, part in mapping.parts_with_offsets():
            low = max(start, offset)
            high = min(start + count, offset + part.count)
            if low < high:
                overlap = RowRange(part.name, part.start + low - offset, high - low)
                rows[low - start : high - start] = self.read(overlap, kind)
        return rows

    def stored_dtypes(self) -> set[torch.dtype]:
        return {self.read(RowRange(name, 0, 1)).dtype for name in self.shapes}

    def _trainer_step(self, folder: Path, state_name: str) -> int:
        """Returns the step count of an OLMo trainer, for an optimizer that never advanced its own.

        Early releases of SkipStepAdamW did not. From a count of zero, bias correction would inflate warm moments.
        """
        if not (state := folder / state_name).is_file():
            raise MidtrainError(f"{folder}: Adam's step count is 0, and {state}, which has the trainer's, is missing.")
        step = int(TorchArchive.of_file(state).unpack().content["global_step"])
        self.note = f"{folder} never advanced Adam's step count, so the trainer's count, {step:,}, is used."
        return step

    def _check_tied_head(self, path: Path, stored_head_shape: Shape | None) -> None:
        """Refuses a tied model that also stores a head, which would never be used, unless it equals the embedding."""
        if stored_head_shape is None:
            return
        slabs = self.slabs(self.all_rows(EMBEDDING))
        if stored_head_shape != self.shapes[EMBEDDING] or not all(
            torch.equal(self.read(slab), self.read(RowRange(HEAD, slab.start, slab.count))) for slab in slabs
        ):
            raise MidtrainError(
                f"{path}: the config ties the embedding and the head, but they differ. "
                "To keep both, set tie_word_embeddings to false."
            )


def runs_within(mapping: ParamMapping, rows: RowRange) -> list[tuple[int, int]]:
    """Returns where rows of one of its parts lie in a fused tensor: the first row and the row count of each run."""
    runs = []
    for offset, part in mapping.parts_with_offsets():
        low = max(rows.start, part.start)
        high = min(rows.start + rows.count, part.start + part.count)
        if part.name == rows.name and low < high:
            runs.append((offset + low - part.start, high - low))
    return runs


def check_stored_shapes(path: Path, stored_shapes: Mapping[str, Shape], implied_shapes: Mapping[str, Shape]) -> None:
    """Refuses a checkpoint that does not store exactly the tensors that its config implies. Both go by stored key."""
    for key, shape in implied_shapes.items():
        if stored_shapes.get(key) != shape:
            problem = f"has shape {stored_shapes[key]}" if key in stored_shapes else "is missing"
            raise MidtrainError(f"{path}: '{key}' {problem}, and the config implies {shape}.")
    if extra_keys := stored_shapes.keys() - implied_shapes.keys():
        raise MidtrainError(f"{path} holds '{min(extra_keys)}', which its config has no place for.")


class StateDictReader(CheckpointReader):
    """Reads a state dict in memory, which has Hugging Face names."""

    def __init__(self, architecture: Architecture, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__(architecture)
        self.state_dict = state_dict

    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        return self.state_dict[rows.name][rows.start : rows.start + rows.count]


class RandomInitReader(CheckpointReader):
    """Draws initial weights as transformers would: normal matrices, norms of one and biases of zero.

    Each slab is seeded by its name and first row, so the weights do not depend on the recipe's seed or the layout.
    """

    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        shape = self.shapes[rows.name]
        if len(shape) == 1:
            if initial := self.architecture.spec.initial_vector(self.architecture.config, rows.name, shape[0]):
                return torch.tensor(initial[rows.start : rows.start + rows.count])
            return torch.zeros(rows.count) if rows.name.endswith(".bias") else torch.ones(rows.count)
        pieces = []
        for slab in self.slabs(self.all_rows(rows.name)):
            low = max(rows.start - slab.start, 0)
            high = min(rows.start + rows.count - slab.start, slab.count)
            if low < high:
                rng = torch.Generator().manual_seed(int(digest([slab.name, slab.start]), 16) >> 1)
                pieces.append(torch.randn(slab.count, *shape[1:], generator=rng)[low:high])
        return torch.cat(pieces) * self.architecture.config.get("initializer_range", 0.02)


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise MidtrainError(f"{path} is missing or damaged: {error}") from None


class HuggingFaceReader(CheckpointReader):
    """Reads a Hugging Face folder, whose weights are safetensors or pickles."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.architecture)
        spec = self.architecture.spec
        self.places: dict[str, tuple[Path, str]] = {}
        """Each tensor's file and its key there, by the name that an export would give it."""
        stored_shapes: dict[str, Shape] = {}
        self.pickled = {path: hf_files.pickled_tensors(path) for path in hf_files.pickled_files(checkpoint.path)}
        for path in hf_files.weight_files(checkpoint.path):
            for key, shape in self._shapes_in(path).items():
                name = ".".join(spec.older_names.get(module, module) for module in key.split("."))
                if name in stored_shapes:
                    raise MidtrainError(f"'{name}' is in both {self.places[name][0]} and {path.name}.")
                if not name.endswith(spec.stored_buffers):
                    self.places[name] = (path, key)
                    stored_shapes[name] = shape
        fused_experts = hf_names.has_fused_experts(stored_shapes)
        mappings = hf_names.stored_mappings(self.architecture, fused_experts)
        self.mapping_by_name = {part.name: mapping for mapping in mappings for part in mapping.parts}
        tied_head_shape = stored_shapes.pop(spec.stored_name(HEAD), None) if self.architecture.tied_embeddings else None
        self.stored_shapes = stored_shapes
        self.implied_shapes = hf_names.stored_shapes(self.architecture, fused_experts)
        check_stored_shapes(checkpoint.path, joined_shapes(stored_shapes), joined_shapes(self.implied_shapes))
        self._check_tied_head(checkpoint.path, tied_head_shape)

    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        if (mapping := self.mapping_by_name.get(rows.name)) and mapping.num_experts:
            return self._read_fused_expert(mapping, rows)
        stored_name = self.architecture.spec.stored_name(rows.name)
        # A tied model has no mapping for its head, but `_check_tied_head` reads one.
        runs = [(rows.start, rows.count)] if rows.name == HEAD else runs_within(self.mapping_by_name[rows.name], rows)
        pieces = []
        for run in runs:
            for piece in rows_in_files(RowRange(stored_name, *run), self.implied_shapes, self.stored_shapes):
                pieces.append(self._read_block(piece.name, slice(piece.start, piece.start + piece.count)))
        return torch.cat(pieces)

    def _read_fused_expert(self, mapping: ParamMapping, rows: RowRange) -> Tensor:
        (run,) = runs_within(mapping, rows)
        (expert, start), _ = mapping.stored_span(*run)
        return self._read_block(mapping.key, slice(expert, expert + 1), slice(start, start + rows.count))[0].clone()

    def _shapes_in(self, path: Path) -> dict[str, Shape]:
        if path in self.pickled:
            return {key: tensor.shape for key, tensor in self.pickled[path].items()}
        with open_safetensors(path) as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118 (not a mapping)

    def _read_block(self, name: str, *ranges: slice) -> Tensor:
        """Returns these ranges of a stored tensor's first dimensions, and all of the others."""
        path, key = self.places[name]
        if path in self.pickled:
            tensor = self.pickled[path][key]
            ranges += tuple(slice(0, size) for size in tensor.shape[len(ranges) :])
            return tensor.read([span.start for span in ranges], [span.stop - span.start for span in ranges])
        # The file is opened for each read, since one that stays mapped counts toward the process's memory.
        with open_safetensors(path) as file:
            return file.get_slice(key)[ranges]


class OlmoCoreReader(CheckpointReader):
    """Reads an OLMo-core `stepN` folder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.architecture)
        self.dcp = DcpReader(checkpoint.tensor_folder)
        stored_shapes = {key: entry.shape for key, entry in self.dcp.index.tensors.items() if key.startswith("model.")}
        head_key = self._key(HEAD, "param")
        tied_head_shape = stored_shapes.pop(head_key, None) if self.architecture.tied_embeddings else None
        implied_shapes = {self._key(name, "param"): shape for name, shape in self.shapes.items()}
        check_stored_shapes(checkpoint.path, stored_shapes, implied_shapes)
        self._check_tied_head(checkpoint.path, tied_head_shape)
        if checkpoint.has_optimizer_state:
            self.adam_step = self._optimizer_step() or self._trainer_step(checkpoint.path, "train/rank0.pt")

    def _key(self, name: str, kind: StateKind) -> str:
        return olmo_core.stored_key(self.architecture, name, kind)

    def _optimizer_step(self) -> int:
        """Returns the step count that the optimizer stored with the embedding's moments."""
        key = self._key(EMBEDDING, "exp_avg").removesuffix("exp_avg") + "step"
        shape = self.dcp.index.tensors[key].shape
        return int(self.dcp.read(key, [0] * len(shape), shape))

    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        # A tied model's `shapes` has no head, but `_check_tied_head` reads one.
        row_shape = self.shapes[EMBEDDING if rows.name == HEAD else rows.name][1:]
        offsets = [rows.start, *(0 for _ in row_shape)]
        return self.dcp.read(self._key(rows.name, kind), offsets, [rows.count, *row_shape])


class OlmoTrainerReader(CheckpointReader):
    """Reads a `stepN-unsharded` folder of the original OLMo trainer. Only the rows that are asked for are loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.architecture)
        self.places = olmo_trainer.fused_places(self.architecture)
        self.stored: dict[StateKind, dict[str, StoredTensor]] = {"param": olmo_trainer.read_weights(checkpoint.path)}
        if checkpoint.has_optimizer_state:
            states = olmo_trainer.read_adam_states(checkpoint.path)
            for kind in MOMENT_KINDS:
                self.stored[kind] = {key: state[kind] for key, state in states.items()}
            step = states[self.places[EMBEDDING].key].get("step", 0)
            step = step.read([0] * len(step.shape), step.shape) if isinstance(step, StoredTensor) else step
            self.adam_step = int(step) or self._trainer_step(checkpoint.path, olmo_trainer.TRAINER_STATE)
        shape_by_key = {place.key: place.shape for place in self.places.values()}
        for tensors in self.stored.values():
            check_stored_shapes(checkpoint.path, {key: tensor.shape for key, tensor in tensors.items()}, shape_by_key)

    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        key, shape, first_row = self.places[rows.name]
        offsets = [first_row + rows.start, *(0 for _ in shape[1:])]
        return self.stored[kind][key].read(offsets, [rows.count, *shape[1:]]).contiguous()


class MegatronReader(CheckpointReader):
    """Reads a Megatron `torch_dist` checkpoint, whether midtrain or Megatron-LM wrote it, and in whatever layout."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.architecture)
        self.dcp = DcpReader(checkpoint.path)
        self.stored = megatron_index.locate_all(self.dcp.index, self.architecture)
        self.mapping_by_name = {part.name: mapping for mapping in self.stored["param"] for part in mapping.parts}
        if checkpoint.record:
            self.adam_step = checkpoint.record["adam_step"]
        elif checkpoint.has_optimizer_state:
            self.adam_step = megatron_index.adam_step(checkpoint.path, self.dcp.index)

    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        mapping = self.mapping_by_name[rows.name]
        return torch.cat(
            [self._read_stored(mapping, start, count, kind) for start, count in runs_within(mapping, rows)]
        )

    def _read_stored(self, mapping: ParamMapping, start: int, count: int, kind: StateKind) -> Tensor:
        """Returns rows of a Megatron parameter as they are stored, [count, ...]."""
        stored = self.stored[kind][mapping]
        row_offsets, row_sizes = mapping.stored_span(start, count)
        offsets = [*stored.layer_index, *row_offsets, *(0 for _ in mapping.row_shape)]
        sizes = [*(1 for _ in stored.layer_index), *row_sizes, *mapping.row_shape]
        return self.dcp.read(stored.key, offsets, sizes).view(count, *mapping.row_shape)


def refuse_holes(path: Path, reader: CheckpointReader) -> None:
    """Refuses zeros where no model has them, as a broken download leaves in a file of the right size.

    Norms lie all over the files, and the embedding and the head are large enough to end one. Other matrices, and the
    norms on a branch's output, may be zero on purpose, as in a layer that was added to a model.
    """
    for name, shape in reader.shapes.items():
        if name.endswith("norm.weight") and ".post_" not in name:
            probes = [reader.all_rows(name)]
        elif name in (EMBEDDING, HEAD) and shape[0] > MOST_PADDING_ROWS:
            first = shape[0] - MOST_PADDING_ROWS
            probes = [RowRange(name, first, 1), RowRange(name, first, MOST_PADDING_ROWS)]
        else:
            continue
        if not any(reader.read(rows).any() for rows in probes):
            raise MidtrainError(
                f"{path} is damaged: '{name}' ends in nothing but zeros, as after a download or a copy that broke off. "
                "Get its files again."
            )


def open_reader(checkpoint: Checkpoint) -> CheckpointReader:
    """Returns the reader for a checkpoint. It checks the tensors' names and shapes, but no checksums."""
    reader = reader_of_format(checkpoint)
    if checkpoint.kind != "random" and not checkpoint.record:
        refuse_holes(checkpoint.path, reader)
    return reader


def reader_of_format(checkpoint: Checkpoint) -> CheckpointReader:
    match checkpoint.kind:
        case "hf":
            return HuggingFaceReader(checkpoint)
        case "olmo_core":
            return OlmoCoreReader(checkpoint)
        case "olmo_trainer":
            return OlmoTrainerReader(checkpoint)
        case "megatron":
            return MegatronReader(checkpoint)
        case "random":
            return RandomInitReader(checkpoint.architecture)


def round_once(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor correctly rounded to `dtype`.

    torch takes fp64 to 16 bits by way of fp32, and so rounds twice. Rounding to odd in the first step undoes that.
    """
    if tensor.dtype != torch.float64 or dtype.itemsize >= 4:
        return tensor.to(dtype)
    nearest = tensor.float()
    # 1 where fp32 rounded away from zero, -1 where it rounded toward zero, and 0 where it was exact.
    direction = nearest.double().view(torch.int64).sub_(tensor.view(torch.int64)).clamp_(-1, 1).int()
    truncated_bits = nearest.view(torch.int32).sub_(direction.clamp(min=0))
    return truncated_bits.bitwise_or_(direction.abs_()).view(torch.float32).to(dtype)
