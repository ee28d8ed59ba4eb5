"""Model soups: the weighted mean of several checkpoints, which are its ingredients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.checkpoint.formats.megatron_names import RowRange, StateKind
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.model_card import merge_provenance
from megatron_ext.checkpoint.reader import CheckpointReader, open_reader, round_once
from megatron_ext.checkpoint.record import CheckpointRecord, Ingredient, inherited_reading
from megatron_ext.config.architecture import Architecture, soup_architecture
from midtrain_common.errors import MidtrainError

BLOCK_ELEMENTS = 1 << 15
"""Elements summed at a time: few enough to stay in the processor's cache, and for torch to use one thread."""


def plain_mean(parts: list[Tensor], shares: list[float], out: Tensor) -> None:
    """Writes the weighted mean of flat tensors to `out`. It is summed in fp64 and rounded once."""
    for out_block, *blocks in zip(*(tensor.split(BLOCK_ELEMENTS) for tensor in (out, *parts)), strict=True):
        total = torch.zeros(len(out_block), dtype=torch.float64)
        for block, share in zip(blocks, shares, strict=True):
            total.add_(block.to(torch.float64, copy=True).mul_(share))
        out_block.copy_(round_once(total.div_(sum(shares)), out.dtype))


def compiled_mean(parts: list[Tensor], shares: list[float], out: Tensor) -> None:
    """Writes the same bits as `plain_mean`, faster. All tensors must be bf16."""
    from megatron_ext.checkpoint.bf16_mean import bf16_mean

    out_bits, *part_bits = (tensor.contiguous().view(torch.uint16).numpy() for tensor in (out, *parts))
    bf16_mean(tuple(part_bits), np.array(shares, float), float(sum(shares)), out_bits)


class Soup(CheckpointReader):
    """A reader that averages its ingredients as it is read, weighted by their `shares`.

    Adam's moments are not averaged: they are those of the first ingredient whose share is not zero.
    """

    def __init__(self, checkpoints: Sequence[Checkpoint], shares: Sequence[float] | None = None) -> None:
        architecture = check_compatible(checkpoints)
        self.checkpoints = checkpoints
        self.shares = shares or [1.0] * len(checkpoints)
        self.ingredients = [open_reader(checkpoint) for checkpoint in checkpoints]
        self.used = [reader for reader, share in zip(self.ingredients, self.shares, strict=True) if share]
        generation = next(filter(None, (reader.architecture.generation for reader in self.used)), {})
        super().__init__(replace(architecture, generation=generation))
        self.adam_step = self.used[0].adam_step
        self.note = self.used[0].note

    def read(self, rows: RowRange, kind: StateKind = "param") -> Tensor:
        return self.read_as(rows, torch.float64) if kind == "param" else self.used[0].read(rows, kind)

    def read_as(self, rows: RowRange, dtype: torch.dtype, kind: StateKind = "param") -> Tensor:
        if kind != "param":
            return super().read_as(rows, dtype, kind)
        shares = [share for share in self.shares if share]
        parts = [reader.read(rows).reshape(-1) for reader in self.used]
        mean = torch.empty(rows.count, *self.shapes[rows.name][1:], dtype=dtype)
        if {dtype, *(part.dtype for part in parts)} == {torch.bfloat16}:
            compiled_mean(parts, shares, mean.view(-1))
        else:
            plain_mean(parts, shares, mean.view(-1))
        return mean

    def record(self, notes: Sequence[Ingredient]) -> CheckpointRecord:
        """Returns the soup's record. `notes` holds what else is known of each ingredient: its name, and any losses."""
        ingredients: list[Ingredient] = [
            note | {"identity": checkpoint.identity(), "weight": share / sum(self.shares)}
            for checkpoint, share, note in zip(self.checkpoints, self.shares, notes, strict=True)
        ]
        ancestors = sorted({ancestor for checkpoint in self.checkpoints for ancestor in checkpoint.ancestors})
        records = [checkpoint.record for checkpoint in self.checkpoints]
        reading = inherited_reading(records)
        return {"ingredients": ingredients, "ancestors": ancestors, "reading": reading, **merge_provenance(records)}


def greedy_shares(
    shares: Sequence[float], losses: Sequence[float], loss_of: Callable[[list[float]], float]
) -> list[float]:
    """Returns the shares of a greedy soup, with zero for each ingredient that is left out.

    It starts from the ingredient with the lowest of `losses`, and adds each next best one that does not raise the
    soup's loss. `loss_of` scores the soup with the given shares.
    """
    best, *others = sorted(range(len(shares)), key=lambda index: losses[index])
    chosen = [share if index == best else 0.0 for index, share in enumerate(shares)]
    lowest_loss = losses[best]
    for index in others:
        trial = [*chosen[:index], shares[index], *chosen[index + 1 :]]
        if (loss := loss_of(trial)) <= lowest_loss:
            chosen = trial
            lowest_loss = loss
    return chosen


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    """Returns the tokenizer that is stored with a checkpoint, if one is."""
    path = find_tokenizer(checkpoint.tokenizer_folder)
    return Tokenizer(TokenizerFile(path, model_eod=checkpoint.architecture.eod)) if path else None


def refuse_other_tokenizers(checkpoints: Sequence[Checkpoint]) -> None:
    # One of each kind, since a large tokenizer takes much memory.
    distinct = {
        tokenizer.export_digest: (checkpoint.path, tokenizer)
        for checkpoint in checkpoints
        if (tokenizer := tokenizer_of(checkpoint))
    }
    for (first_path, first), (second_path, second) in combinations(distinct.values(), 2):
        if first.fingerprint != second.fingerprint or not first.appends_same_tokens(second):
            raise MidtrainError(f"{first_path} and {second_path} have different tokenizers.")


def check_compatible(checkpoints: Sequence[Checkpoint]) -> Architecture:
    """Returns the soup's architecture. Ingredients of different architectures, tokenizers or ancestry are refused."""
    architecture = soup_architecture([(str(checkpoint.path), checkpoint.architecture) for checkpoint in checkpoints])
    refuse_other_tokenizers(checkpoints)
    with_ancestors = [checkpoint for checkpoint in checkpoints if checkpoint.ancestors]
    if with_ancestors and not set.intersection(*(set(checkpoint.ancestors) for checkpoint in with_ancestors)):
        paths = ", ".join(str(checkpoint.path) for checkpoint in with_ancestors)
        raise MidtrainError(f"{paths} share no ancestor, so their mean would be no working model.")
    return architecture
