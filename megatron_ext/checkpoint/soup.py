"""Averaging checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.checkpoint.formats.megatron_names import Kind, Rows
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.model_card import provenance
from megatron_ext.checkpoint.reader import CheckpointReader, open_weights, round_once
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

CACHED = 1 << 15
"""Elements summed at a time: few enough to stay in the processor's cache, and for torch to use one thread."""


def plain_mean(parts: list[Tensor], shares: list[float], mean: Tensor) -> None:
    for place, *pieces in zip(*(one.split(CACHED) for one in (mean, *parts)), strict=True):
        total = torch.zeros(len(place), dtype=torch.float64)
        for piece, share in zip(pieces, shares, strict=True):
            total.add_(piece.to(torch.float64, copy=True).mul_(share))
        place.copy_(round_once(total.div_(sum(shares)), mean.dtype))


def compiled_mean(parts: list[Tensor], shares: list[float], mean: Tensor) -> None:
    from megatron_ext.checkpoint.bf16_mean import bf16_mean

    out, *bits = (one.contiguous().view(torch.uint16).numpy() for one in (mean, *parts))
    bf16_mean(tuple(bits), np.array(shares, float), float(sum(shares)), out)


class Soup(CheckpointReader):
    """The weighted mean in fp64, made as it is read. Adam's moments are those of the first ingredient with a share."""

    def __init__(self, checkpoints: Sequence[Checkpoint], shares: Sequence[float] | None = None) -> None:
        check_compatible(checkpoints)
        self.shares = shares or [1.0] * len(checkpoints)
        used = [number for number, share in enumerate(self.shares) if share]
        longest = max((one.architecture for one in checkpoints), key=lambda one: one.max_length)
        generation = next(filter(None, (checkpoints[number].architecture.generation for number in used)), {})
        super().__init__(replace(longest, generation=generation))
        self.checkpoints = checkpoints
        self.ingredients = [open_weights(checkpoint) for checkpoint in checkpoints]
        self.first_used = self.ingredients[used[0]]
        self.adam_step, self.remark = self.first_used.adam_step, self.first_used.remark

    def read(self, rows: Rows, kind: Kind = "param") -> Tensor:
        return self.read_as(rows, torch.float64) if kind == "param" else self.first_used.read(rows, kind)

    def read_as(self, rows: Rows, dtype: torch.dtype, kind: Kind = "param") -> Tensor:
        if kind != "param":
            return super().read_as(rows, dtype, kind)
        shares = [share for share in self.shares if share]
        parts = [one.read(rows).reshape(-1) for one, share in zip(self.ingredients, self.shares, strict=True) if share]
        mean = torch.empty(rows.count, *self.shapes[rows.name][1:], dtype=dtype)
        all_bf16 = {dtype, *(part.dtype for part in parts)} == {torch.bfloat16}
        (compiled_mean if all_bf16 else plain_mean)(parts, shares, mean.view(-1))
        return mean

    def record(self, notes: Sequence[Json]) -> Json:
        """`notes` is what else is known of each ingredient."""
        ingredients = [
            {**note, "identity": one.identity(), "weight": share / sum(self.shares)}
            for one, share, note in zip(self.checkpoints, self.shares, notes, strict=True)
        ]
        ancestors = sorted({name for one in self.checkpoints for name in one.ancestors})
        return {
            "ingredients": ingredients,
            "ancestors": ancestors,
            **provenance([one.record for one in self.checkpoints]),
        }


def greedy_shares(
    shares: Sequence[float], losses: Sequence[float], loss_of: Callable[[list[float]], float]
) -> list[float]:
    """Take the best ingredient, then each next best if it does not raise the loss. The others get no share."""
    best, *others = sorted(range(len(shares)), key=losses.__getitem__)
    chosen, lowest = [share * (number == best) for number, share in enumerate(shares)], losses[best]
    for number in others:
        trial = [*chosen[:number], shares[number], *chosen[number + 1 :]]
        if (loss := loss_of(trial)) <= lowest:
            chosen, lowest = trial, loss
    return chosen


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    path = find_tokenizer(checkpoint.tokenizer_folder)
    return Tokenizer(TokenizerFile(path, model_eod=checkpoint.architecture.eod)) if path else None


def check_compatible(checkpoints: Sequence[Checkpoint]) -> None:
    first = checkpoints[0]
    for other in checkpoints[1:]:
        if differences := first.architecture.differences(other.architecture):
            raise MidtrainError(
                f"{first.path} and {other.path} cannot be averaged. They differ in {'; '.join(differences)}."
            )
    by_tokenizer = {found.fingerprint: one.path for one in checkpoints if (found := tokenizer_of(one))}
    if len(by_tokenizer) > 1:
        raise MidtrainError(f"{' and '.join(map(str, by_tokenizer.values()))} have different tokenizers.")
    traced = [one for one in checkpoints if one.ancestors]
    if traced and not set.intersection(*(set(one.ancestors) for one in traced)):
        raise MidtrainError(
            f"{', '.join(str(one.path) for one in traced)} share no ancestor, so their mean would be no working model."
        )
