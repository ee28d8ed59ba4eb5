"""Megatron's router, with a balance loss and a z-loss that depend on neither the layout nor the micro-batch size.

With E experts, let f be each expert's share of the assignments in a token's group: its sequence, or the global batch.
The token's balance loss is E * (f . p), where p is its softmax over the experts, and its z-loss is the squared
log-sum-exp of its logits. Both are summed over the tokens that are no padding. docs/experts.md has the reasons.

Megatron's own balance losses take a packed micro-batch for one sequence, and the micro-batches so far for the global
batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_ext.config.sizes import RouterLosses
from megatron_ext.model.parallel import current_device


@dataclass
class RoutingStep:
    """What one router is told of a training step, and what it sums over this rank's tokens."""

    losses: RouterLosses
    loss_scale: Tensor
    """A scalar, by which the summed losses are multiplied before they join the language model's summed loss."""
    sequences: int
    """How many sequences a micro-batch has."""
    assignments: Tensor
    """[experts] in fp64: how many tokens went to each."""
    sums: Tensor
    """[3] in fp64: the balance loss and the z-loss without their coefficients, and the softmax's entropy."""
    batch_assignments: Tensor | None = None
    """[experts]: the assignments of the whole global batch, if a pass has counted them ahead."""
    is_counting: bool = False
    """Whether this is that pass."""


class Router(TopKRouter):
    """Chooses and weights experts as Megatron does. While it has a `step`, it also attaches the auxiliary losses."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Megatron leaves it on the host until the first forward pass.
        self.weight.data = self.weight.data.to(current_device())
        self.step: RoutingStep | None = None

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Takes [tokens, 1, experts] and [tokens, 1]. Returns the weights and the choices, both [tokens, experts]."""
        weights, is_chosen = super().routing(logits)
        assert padding_mask is not None
        is_chosen = torch.where(padding_mask, self._choices_in_turn(len(logits)), is_chosen)
        step = self.step
        # Under recomputation a layer runs twice, and only once with gradients.
        if not step or not (step.is_counting or torch.is_grad_enabled()):
            return weights, is_chosen
        is_real = ~padding_mask
        assigned = is_chosen & is_real
        step.assignments += assigned.sum(0)
        if step.is_counting:
            return weights, is_chosen
        logits = logits[:, 0]
        probs = logits.softmax(-1)
        balance_loss = self.num_experts * (probs * self._shares(assigned, step)).sum(-1)
        z_loss = logits.logsumexp(-1).square()
        entropy = torch.special.entr(probs.detach()).sum(-1)
        sums = (torch.stack([balance_loss, z_loss, entropy], dim=1) * is_real).sum(0)
        step.sums += sums.detach()
        loss = step.loss_scale * (step.losses.balance_loss * sums[0] + step.losses.z_loss * sums[1])
        return MoEAuxLossAutoScaler.apply(weights, loss), is_chosen

    def _choices_in_turn(self, num_tokens: int) -> Tensor:
        """Returns choices, [tokens, experts], that go round the experts.

        Padding gets these. Its tokens are all alike, so they would flood a few experts, and fill those ranks' memory.
        """
        first_experts = torch.arange(num_tokens, device=current_device())[:, None] * self.topk
        return (torch.arange(self.num_experts, device=current_device()) - first_experts) % self.num_experts < self.topk

    def _shares(self, assigned: Tensor, step: RoutingStep) -> Tensor:
        """Returns each expert's share of the assignments in each token's group: [tokens, experts], or [experts]."""
        if step.losses.balance_over == "sequence":
            # Context-parallel ranks hold consecutive parts of a micro-batch, and tensor-parallel ranks parts of those.
            part = self.cp_group.rank() * self.tp_group.size() + self.tp_group.rank()
            seq_len = len(assigned) * self.tp_cp_group.size() // step.sequences
            sequence_of_token = (part * len(assigned) + torch.arange(len(assigned), device=assigned.device)) // seq_len
            counts = torch.zeros(step.sequences, self.num_experts, device=assigned.device)
            counts.index_add_(0, sequence_of_token, assigned.float())
            return as_shares(summed_over(counts, self.tp_cp_group))[sequence_of_token]
        if step.batch_assignments is not None:
            return as_shares(step.batch_assignments)
        # Nothing was counted ahead, since each rank has one micro-batch. Together they are the global batch.
        return as_shares(summed_over(assigned.sum(0), self.tp_dp_cp_group))


def summed_over(counts: Tensor, group: dist.ProcessGroup) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(counts, group=group)
    return counts


def as_shares(counts: Tensor) -> Tensor:
    """Divides counts by their sum over the last dimension. A group that is all padding gets zeros."""
    return (counts / counts.sum(-1, keepdim=True).clamp(min=1)).float()
