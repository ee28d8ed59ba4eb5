"""Cross-entropy and z-loss from hidden states, a piece of the row at a time, so that no whole logits ever exist."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep.batches import NO_LABEL

# Logits in one piece. A GPU wants large matrix products, and a CPU wants the piece near its cache.
PIECE_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 24}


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

    def reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(tensor, operation, self.group)
        return tensor


def score_piece(
    logits: Tensor, labels: Tensor, vocabulary: Vocabulary, z_weight: float, wants_gradient: bool
) -> Scores:
    """If a gradient is wanted, it is left in place of `logits`."""
    counted, local = labels != NO_LABEL, labels - vocabulary.first
    held = counted & (local >= 0) & (local < logits.shape[1])
    column = local.clamp(0, logits.shape[1] - 1)[:, None]
    logits[:, vocabulary.real_rows :] = -torch.inf
    top = vocabulary.reduce(logits.amax(1), dist.ReduceOp.MAX)
    target = torch.where(held, logits.gather(1, column)[:, 0], 0)
    total, target = vocabulary.reduce(torch.stack([logits.sub_(top[:, None]).exp_().sum(1), target]))
    log_sum = top + total.log()
    if wants_gradient:
        logits.mul_((counted * (1 + 2 * z_weight * log_sum) / total)[:, None])
        logits.scatter_add_(1, column, -held.float()[:, None])
    return Scores(
        (log_sum - target) * counted, z_weight * log_sum.square() * counted, ((target >= top) & counted).float()
    )


class OutputLoss(torch.autograd.Function):
    """The summed loss and its scores. Gradients are made in the same pass, which saves computing logits twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, settings: tuple) -> tuple[Tensor, Tensor]:
        vocabulary, z_weight, wants_gradient = settings
        size = max(PIECE_LOGITS[hidden.device.type] // len(weight), 1)
        scores = torch.empty(len(Scores._fields), len(hidden), device=hidden.device)
        if wants_gradient:
            ctx.gradients = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for start in range(0, len(hidden), size):
            piece = slice(start, start + size)
            logits = (hidden[piece] @ weight.T).float()
            scores[:, piece] = torch.stack(score_piece(logits, labels[piece], vocabulary, z_weight, wants_gradient))
            if wants_gradient:
                slope = logits.to(hidden.dtype)
                torch.mm(slope, weight, out=ctx.gradients[0][piece])
                if weight.dtype == torch.float32:
                    ctx.gradients[1].addmm_(slope.T, hidden[piece])
                else:
                    ctx.gradients[1].add_(slope.T @ hidden[piece])
        ctx.mark_non_differentiable(scores)
        return scores[:2].sum(), scores

    @staticmethod
    def backward(ctx: Any, outer: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        for_hidden, for_weight = ctx.gradients
        del ctx.gradients
        return for_hidden.mul_(outer), for_weight.mul_(outer).to(for_hidden.dtype), None, None
