"""Where each of this rank's parameters lies in the whole model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_ext.checkpoint.formats.megatron_names import LAYERS, Kind, ParamMapping, fused_tensors
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.model.gpt import Model

# Checkpoints file these two norms under the linear layer that Transformer Engine can fuse them with.
CHECKPOINT_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


@dataclass(frozen=True)
class Box:
    """A rectangle of a whole tensor, and the elements of the flattened local parameter that hold it."""

    local: slice
    row: int
    rows: int
    column: int
    columns: int


@dataclass(frozen=True)
class ParamShard:
    parameter: nn.Parameter
    fused: ParamMapping
    row_starts: tuple[int, ...]
    """The local rows are this many equal runs, each starting at one of these rows of the whole."""
    column_start: int
    whole_rows: int
    """With vocabulary padding."""
    is_copy: bool
    """Whether another tensor or pipeline rank holds the same values, and saves them."""

    def boxes(self, start: int, end: int) -> Iterator[Box]:
        """Elements start..end, which may begin and end inside a row, as rectangles."""
        width = self.parameter[0].numel()
        run = len(self.parameter) // len(self.row_starts)
        while start < end:
            row, column = divmod(start, width)
            rows = 0 if column else min((end - start) // width, run - row % run)
            columns = width if rows else min(width - column, end - start)
            size = max(rows, 1) * columns
            whole_row = self.row_starts[row // run] + row % run
            yield Box(slice(start, start + size), whole_row, max(rows, 1), self.column_start + column, columns)
            start += size

    def read(self, weights: CheckpointReader, kind: Kind, start: int, end: int) -> Tensor:
        """Those elements, from a checkpoint of any format and layout."""
        pieces = []
        for box in self.boxes(start, end):
            rows = weights.read_fused(self.fused, box.row, box.rows, kind).view(box.rows, -1)
            pieces.append(rows[:, box.column : box.column + box.columns].flatten())
        return torch.cat(pieces)


def placements(model: Model) -> list[ParamShard]:
    table = {(fused.key, fused.layer): fused for fused in fused_tensors(model.architecture)}
    rank, found = model.world.tp_rank, []
    for name, parameter in model.named_parameters():
        key, layer = name, None
        if in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
            key = LAYERS + CHECKPOINT_NAMES.get(in_layer[2], in_layer[2])
            layer = model.decoder.layers[int(in_layer[1])].layer_number - 1
        tied_copy = key == "output_layer.weight" and model.architecture.tied
        fused = table["embedding.word_embeddings.weight" if tied_copy else key, layer]
        rows = len(parameter)
        starts = {"rows": (rank * rows,), "each_part": tuple(at + rank * rows // 2 for at, _ in fused.placed())}
        # Megatron marks this while it draws initial weights, which we skip. The gradient norm depends on it.
        parameter.tensor_model_parallel = fused.split != "none"
        found.append(
            ParamShard(
                parameter,
                fused,
                row_starts=starts.get(fused.split, (0,)),
                column_start=rank * parameter.shape[1] if fused.split == "columns" else 0,
                whole_rows=model.vocab_size if fused.is_vocabulary else fused.rows,
                is_copy=tied_copy or (fused.split == "none" and rank > 0),
            )
        )
    return found


@torch.no_grad()
def load_weights(model: Model, weights: CheckpointReader) -> Model:
    for placed in placements(model):
        placed.parameter.view(-1).copy_(placed.read(weights, "param", 0, placed.parameter.numel()))
    return model
