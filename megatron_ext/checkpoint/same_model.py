"""Telling that two checkpoints hold one model, whatever their formats and precisions."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from megatron_ext.checkpoint.formats.megatron_names import Rows
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.reader import CheckpointReader, open_weights
from midtrain_common.errors import MidtrainError

FP16_SMALLEST = 2.0**-24


def equal_in(dtype: torch.dtype, first: Tensor, second: Tensor) -> bool:
    """Whether one has been rounded to this type, and is no further from the other than rounding takes it."""
    if dtype == torch.float32:
        return torch.equal(first, second)
    is_rounded = any(torch.equal(tensor.to(dtype).float(), tensor) for tensor in (first, second))
    # A whole last bit and not half of it, since both may be rounded, and by way of another type.
    return is_rounded and torch.allclose(first, second, rtol=torch.finfo(dtype).eps, atol=FP16_SMALLEST)


def same_weights(first: CheckpointReader, second: CheckpointReader) -> bool:
    """It reads up to the first difference, from the smallest tensor on. So only copies are read whole."""
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    for name, shape in sorted(first.shapes.items(), key=lambda item: math.prod(item[1])):
        for slab in first.slabs(Rows(name, 0, shape[0])):
            ours, theirs = first.read(slab).float(), second.read(slab).float()
            dtypes = [dtype for dtype in dtypes if equal_in(dtype, ours, theirs)]
            if not dtypes:
                return False
    return True


def are_trained_apart(first: Checkpoint, second: Checkpoint) -> bool:
    """Whether they are of two runs of ours, or two steps of one.

    Their weights may well be equal, since a schedule that decays to zero changes nothing in its last step.
    """
    if not all(one.record.get("stage") and "ingredients" not in one.record for one in (first, second)):
        return False
    return first.ancestors != second.ancestors or first.record.get("stopped_at") != second.record.get("stopped_at")


def refuse_repeats(checkpoints: Sequence[Checkpoint]) -> None:
    """For checkpoints of one architecture."""
    opened = [(checkpoint, open_weights(checkpoint)) for checkpoint in checkpoints]
    for (first, first_weights), (second, second_weights) in combinations(opened, 2):
        if not are_trained_apart(first, second) and same_weights(first_weights, second_weights):
            raise MidtrainError(
                f"A soup takes two or more checkpoints, each once, and {first.path} and {second.path} hold the same "
                "model. Leave one out. To count a model twice, give it a weight."
            )
