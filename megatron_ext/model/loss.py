"""Cross-entropy and z-loss from hidden states, a piece of the row at a time, so that no whole logits ever exist."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep.loader.batch import IGNORE_INDEX
from megatron_ext.model.fused import scaled_softmax, top_and_total
from megatron_ext.ops.accumulate import add_weight_gradient

# Logits in one piece. A GPU wants large matrix products, and a CPU wants the piece near its cache.
PIECE_LOGITS = {"cuda": 1 << 29, "cpu": 1 << 25}


class Scores(NamedTuple):
    """For each token; zero where it has no label."""

    cross_entropy: Tensor
    z_loss: Tensor
    greedy: Tensor
    """One where the label is the most likely token."""


@dataclass(frozen=True)
class Vocabulary:
    """This rank's rows of the output weight."""

    first: int
    real_rows: int
    """Rows after these are our padding, and take no probability."""
    group: Any
    is_embedding: bool
    """Whether this rank looks its input up in the same weight."""

    def reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(tensor, operation, self.group)
        return tensor


def score_piece(
    logits: Tensor, labels: Tensor, vocabulary: Vocabulary, z_loss_coeff: float, wants_gradient: bool
) -> tuple[Scores, Tensor | None]:
    """The scores, and the gradient of their summed losses by the logits."""
    counted, local = labels != IGNORE_INDEX, labels - vocabulary.first
    held = counted & (local >= 0) & (local < logits.shape[1])
    column = local.clamp(0, logits.shape[1] - 1)[:, None]
    # Finite, since a rank may hold nothing but padding.
    logits[:, vocabulary.real_rows :].fill_(-1e30)
    own_top, own_total = top_and_total(logits)
    top, picked = vocabulary.reduce(own_top.clone(), dist.ReduceOp.MAX), logits.gather(1, column)[:, 0].float()
    total, target = vocabulary.reduce(torch.stack([own_total * (own_top - top).exp(), picked * held]))
    log_sum = top + total.log()
    greedy = ((target >= top) & counted).float()
    scores = Scores((log_sum - target) * counted, z_loss_coeff * log_sum.square() * counted, greedy)
    if not wants_gradient:
        return scores, None
    scale = counted * (1 + 2 * z_loss_coeff * log_sum)
    # In fp32, since a probability near one would lose its distance from one in bf16.
    at_label = (picked - log_sum).exp() * scale - held.float()
    return scores, scaled_softmax(logits, log_sum, scale).scatter_(1, column, at_label.to(logits.dtype)[:, None])


class FusedLinearCrossEntropy(torch.autograd.Function):
    """The summed loss and its scores. Gradients are made in the same pass, which saves computing logits twice.

    The weight's goes straight to Megatron's fp32 sum, so nothing may scale the loss before the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Any, labels: Tensor, settings: tuple) -> tuple[Tensor, Tensor]:
        vocabulary, z_loss_coeff, wants_gradient = settings
        size = 1 << (max(PIECE_LOGITS[hidden.device.type] // len(weight), 1).bit_length() - 1)
        scores = torch.empty(len(Scores._fields), len(hidden), device=hidden.device)
        ctx.for_hidden, ctx.weight = torch.empty_like(hidden), None if vocabulary.is_embedding else weight
        for start in range(0, len(hidden), size):
            piece = slice(start, start + size)
            scored, slope = score_piece(
                hidden[piece] @ weight.T, labels[piece], vocabulary, z_loss_coeff, wants_gradient
            )
            scores[:, piece] = torch.stack(scored)
            if slope is not None:
                torch.mm(slope, weight, out=ctx.for_hidden[piece])
                add_weight_gradient(hidden[piece], slope, weight.main_grad)
        ctx.mark_non_differentiable(scores)
        return scores[:2].sum(), scores

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        for_hidden, ctx.for_hidden = ctx.for_hidden, None
        if ctx.weight is None:
            return for_hidden, None, None, None
        # Megatron reduces a parameter once some gradient has come for it, and passes over one that is so marked.
        ctx.weight.grad_added_to_main_grad = True
        return for_hidden, torch.empty_like(ctx.weight), None, None
