"""Telling that two checkpoints hold the same model, whatever their formats and precisions."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.reader import CheckpointReader, open_reader
from megatron_ext.checkpoint.record import CheckpointRecord
from midtrain_common.errors import MidtrainError

FP16_SMALLEST = 2.0**-24


def equal_in(dtype: torch.dtype, first: Tensor, second: Tensor) -> bool:
    """Returns whether two fp32 tensors differ only in that one of them, or each, was rounded to `dtype`."""
    if dtype == torch.float32:
        return torch.equal(first, second)
    is_rounded = any(torch.equal(tensor.to(dtype).float(), tensor) for tensor in (first, second))
    # A whole last bit and not half of it, since both may be rounded, and by way of another type.
    return is_rounded and torch.allclose(first, second, rtol=torch.finfo(dtype).eps, atol=FP16_SMALLEST)


def same_weights(first: CheckpointReader, second: CheckpointReader) -> bool:
    """Returns whether all weights are equal, up to rounding to one dtype.

    It starts with the smallest tensors and stops at the first difference, so only copies are read whole.
    """
    possible_dtypes = [torch.float32, torch.bfloat16, torch.float16]
    for name in sorted(first.shapes, key=lambda name: math.prod(first.shapes[name])):
        for slab in first.slabs(first.all_rows(name)):
            first_rows = first.read(slab).float()
            second_rows = second.read(slab).float()
            possible_dtypes = [dtype for dtype in possible_dtypes if equal_in(dtype, first_rows, second_rows)]
            if not possible_dtypes:
                return False
    return True


def is_from_training(record: CheckpointRecord) -> bool:
    """Returns whether a training run of midtrain made the weights. A soup or a pick takes them from other models."""
    history = record.get("history")
    return bool(record.get("stage")) and "ingredients" not in record and (not history or "sources" in history[-1])


def are_trained_apart(first: Checkpoint, second: Checkpoint) -> bool:
    """Returns whether the records show two different training runs of midtrain, or two different steps of one.

    Such checkpoints count as different even if their weights are equal, as they are around a last step at lr 0.
    """
    if not (is_from_training(first.record) and is_from_training(second.record)):
        return False
    return first.ancestors != second.ancestors or first.record.get("stopped_at") != second.record.get("stopped_at")


def refuse_repeats(checkpoints: Sequence[Checkpoint]) -> None:
    """Refuses a soup's ingredients if two hold the same model. They must all have one architecture."""
    opened = [(checkpoint, open_reader(checkpoint)) for checkpoint in checkpoints]
    for (first, first_reader), (second, second_reader) in combinations(opened, 2):
        if not are_trained_apart(first, second) and same_weights(first_reader, second_reader):
            raise MidtrainError(
                f"A soup takes two or more checkpoints, each once, and {first.path} and {second.path} hold the same "
                "model. Leave one out. To count a model twice, give it a weight."
            )
