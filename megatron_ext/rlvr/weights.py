"""Gathering the whole model from a trainer in any parallel layout, one parameter at a time."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_ext.checkpoint.formats.megatron_names import ParamMapping, RowRange, param_mappings
from megatron_ext.model.parallel import current_device
from megatron_ext.training.trainer import OptimizerShard, Trainer


def current_weights(trainer: Trainer, dtype: torch.dtype, vocab_size: int) -> Iterator[tuple[RowRange, Tensor]]:
    """Yields the rows of every Hugging Face tensor, rounded as for an export. All ranks must read it to its end.

    The embedding and the head are cut to `vocab_size` rows.
    """
    own_shards: dict[ParamMapping, list[OptimizerShard]] = defaultdict(list)
    for shard in trainer.optimizer_shards:
        if not shard.param_shard.is_replica:
            own_shards[shard.param_shard.mapping].append(shard)
    for mapping in param_mappings(trainer.model.architecture):
        num_rows = vocab_size if mapping.has_vocab_rows else mapping.num_rows
        whole = torch.zeros(num_rows, *mapping.row_shape, dtype=dtype, device=current_device())
        for shard in own_shards[mapping]:
            fill_in(whole.view(num_rows, -1), shard)
        # Each element is updated by one rank, and the others add zeros.
        trainer.parallel.all_reduce(whole)
        for offset, part in mapping.parts_with_offsets():
            rows = whole[offset : offset + part.count]
            yield RowRange(part.name, part.start, len(rows)), rows


def fill_in(whole: Tensor, shard: OptimizerShard) -> None:
    """Copies a shard's main parameters to their place in the unsharded matrix, as far as that has rows for them."""
    for block in shard.param_shard.blocks(shard.start, shard.end):
        place = whole[block.first_row : block.first_row + block.num_rows]
        values = shard.state["param"][block.local.start - shard.start : block.local.stop - shard.start]
        columns = slice(block.first_column, block.first_column + block.num_columns)
        place[:, columns] = values.view(block.num_rows, -1)[: len(place)]
