"""Where each of this rank's parameters lies in the unsharded model, for loading and saving in any layout.

Megatron's `sharded_state_dict` loads only Megatron's own format, and not Hugging Face's or OLMo-core's.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_ext.checkpoint.formats.megatron_names import (
    EMBEDDING_KEY,
    HEAD_KEY,
    LAYERS_PREFIX,
    ParamMapping,
    StateKind,
    param_mappings,
)
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.model.gpt import ModelChunk, PackedGPTModel

# Megatron's checkpoints file these two norms under the linear layer that Transformer Engine can fuse them with.
# Experts are fused with no norm.
CHECKPOINT_KEY_BY_NAME = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "input_layernorm.bias": "self_attention.linear_qkv.layer_norm_bias",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "pre_mlp_layernorm.bias": "mlp.linear_fc1.layer_norm_bias",
}
# They list a layer's experts under one more `experts`.
EXPERT_KEY_BY_NAME = {
    "pre_mlp_layernorm.weight": "pre_mlp_layernorm.weight",
    "mlp.experts.linear_fc1.weight": "mlp.experts.experts.linear_fc1.weight",
    "mlp.experts.linear_fc2.weight": "mlp.experts.experts.linear_fc2.weight",
}


@dataclass(frozen=True)
class Block:
    """A rectangle of an unsharded parameter, and the elements of the flattened local parameter that hold it."""

    local: slice
    first_row: int
    num_rows: int
    first_column: int
    num_columns: int


@dataclass(frozen=True)
class ParamShard:
    """One of this rank's parameters, and its place in the unsharded one. A vector counts as a single column."""

    parameter: nn.Parameter
    mapping: ParamMapping
    row_starts: tuple[int, ...]
    """The local rows form equal runs, each starting at one of these unsharded rows. `linear_fc1` has two runs."""
    column_start: int
    global_rows: int
    """The rows of the unsharded parameter, with vocabulary padding."""
    is_replica: bool
    """Whether another tensor- or pipeline-parallel rank holds the same values, and is the one that saves them."""

    def blocks(self, start: int, end: int) -> Iterator[Block]:
        """Yields the rectangles that hold the elements `[start, end)` of the flattened local parameter.

        The distributed optimizer's ranges may begin and end inside a row. Such a partial row is a block of its own.
        """
        width = self.parameter[0].numel()
        rows_per_run = len(self.parameter) // len(self.row_starts)
        while start < end:
            row, column = divmod(start, width)
            run, row_in_run = divmod(row, rows_per_run)
            if column == 0 and end - start >= width:
                num_rows = min((end - start) // width, rows_per_run - row_in_run)
                num_columns = width
            else:
                num_rows = 1
                num_columns = min(width - column, end - start)
            local = slice(start, start + num_rows * num_columns)
            yield Block(local, self.row_starts[run] + row_in_run, num_rows, self.column_start + column, num_columns)
            start = local.stop

    def read(self, reader: CheckpointReader, kind: StateKind, start: int, end: int) -> Tensor:
        """Returns the elements `[start, end)` of the flattened local parameter, or of its moment, in fp32."""
        pieces = []
        for block in self.blocks(start, end):
            rows = reader.read_megatron_rows(self.mapping, block.first_row, block.num_rows, kind)
            columns = slice(block.first_column, block.first_column + block.num_columns)
            pieces.append(rows.view(block.num_rows, -1)[:, columns].flatten())
        return torch.cat(pieces)


def checkpoint_key(chunk: ModelChunk, name: str) -> tuple[str, int | None]:
    """Returns the checkpoint key of a chunk's parameter, and its layer's index in the whole model, if any."""
    if match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
        local_layer, name_in_layer = match.groups()
        layer = chunk.decoder.layers[int(local_layer)]
        key_by_name = CHECKPOINT_KEY_BY_NAME | (EXPERT_KEY_BY_NAME if layer.is_moe_layer else {})
        return LAYERS_PREFIX + key_by_name.get(name_in_layer, name_in_layer), layer.layer_number - 1
    return name, None


def param_shards(model: PackedGPTModel) -> list[ParamShard]:
    """Returns the shard of each of this rank's parameters. It also sets their `tensor_model_parallel` attribute."""
    mappings = {(mapping.key, mapping.layer): mapping for mapping in param_mappings(model.architecture)}
    tp_rank = model.parallel.tp_rank
    shards = []
    named_parameters = [(chunk, *named) for chunk in model.chunks for named in chunk.named_parameters()]
    for chunk, name, parameter in named_parameters:
        key, layer = checkpoint_key(chunk, name)
        # With pipeline parallelism, the last stage of a tied model holds a copy of the embedding.
        is_embedding_copy = key == HEAD_KEY and model.architecture.tied_embeddings
        mapping = mappings[EMBEDDING_KEY if is_embedding_copy else key, layer]
        # Megatron sets this while it draws initial weights, which is skipped here.
        parameter.tensor_model_parallel = mapping.tp_split != "none"
        # Tensor-parallel ranks with the same experts divide their optimizer state, so neither is the other's replica.
        is_whole_on_tp_ranks = mapping.tp_split == "none" and not mapping.num_experts
        shards.append(
            ParamShard(
                parameter,
                mapping,
                row_starts=row_starts(mapping, len(parameter), tp_rank, model.parallel.ep_rank),
                column_start=tp_rank * parameter.shape[1] if mapping.tp_split == "columns" else 0,
                global_rows=chunk.vocab_size if mapping.has_vocab_rows else mapping.num_rows,
                is_replica=is_embedding_copy or (is_whole_on_tp_ranks and tp_rank > 0),
            )
        )
    return shards


def row_starts(mapping: ParamMapping, num_local_rows: int, tp_rank: int, ep_rank: int) -> tuple[int, ...]:
    """Returns the unsharded row at which each run of a rank's rows starts. Each expert is a run."""
    if mapping.num_experts:
        first_row = ep_rank * num_local_rows
        return tuple(range(first_row, first_row + num_local_rows, mapping.num_rows // mapping.num_experts))
    match mapping.tp_split:
        case "rows":
            return (tp_rank * num_local_rows,)
        case "each_part":
            rows_per_run = num_local_rows // len(mapping.parts)
            return tuple(offset + tp_rank * rows_per_run for offset, _ in mapping.parts_with_offsets())
        case "none" | "columns":
            return (0,)


@torch.no_grad()
def load_weights(model: PackedGPTModel, reader: CheckpointReader) -> PackedGPTModel:
    """Fills a model that has no optimizer from a checkpoint, and returns it. Each rank reads only its own rows."""
    for shard in param_shards(model):
        shard.parameter.view(-1).copy_(shard.read(reader, "param", 0, shard.parameter.numel()))
    return model
