"""The routers' part of a training step: what they are told before it, and what is logged of them after it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from megatron.core import parallel_state

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch
from megatron_ext.checkpoint.stage_folder import RoutingMetrics
from megatron_ext.config.sizes import RouterLosses
from megatron_ext.curves.routing import routing_metrics
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.packed_seq import to_device
from megatron_ext.model.parallel import current_device
from megatron_ext.model.routing import Router, RoutingStep, summed_over


class Routers:
    """This rank's routers, when they train with auxiliary losses. All ranks call each method together."""

    def __init__(self, model: PackedGPTModel, losses: RouterLosses) -> None:
        experts = model.architecture.experts
        assert experts
        self.model = model
        self.experts = experts
        self.losses = losses
        self.router_by_layer: dict[int, Router] = {layer.layer_number - 1: layer.mlp.router for layer in model.layers}
        shape = (model.architecture.num_layers, experts.num_experts + 3)
        self.totals = torch.zeros(shape, dtype=torch.float64, device=current_device())
        """For each layer of the whole model, this rank's `RoutingStep.assignments` and then its `sums`."""
        self.divisor = torch.ones((), dtype=torch.float64, device=current_device())
        """What the step's losses, summed over tokens and layers, are divided by."""

    @contextmanager
    def step(self, micro_batches: Sequence[PackedBatch]) -> Iterator[None]:
        """Inside the block, the forward and backward passes over these micro-batches have the auxiliary losses."""
        num_labels, num_tokens = summed_over(
            to_device(np.sum([divisors(batch) for batch in micro_batches], axis=0, dtype=np.float64)),
            parallel_state.get_data_parallel_group(),
        )
        self.divisor = num_tokens.clamp(min=1) * self.model.architecture.num_layers
        # Megatron divides the whole gradient by the number of labels, which masked prompts make much the smaller.
        loss_scale = (num_labels / self.divisor).float()
        self.totals.zero_()
        steps = {}
        for layer, router in self.router_by_layer.items():
            assignments, sums = self.totals[layer].split([self.experts.num_experts, 3])
            steps[layer] = RoutingStep(self.losses, loss_scale, len(micro_batches[0].unpadded), assignments, sums)
            router.step = steps[layer]
        try:
            if self.losses.counts_ahead(len(micro_batches)):
                self._count_ahead(micro_batches, steps)
            yield
        finally:
            for router in self.router_by_layer.values():
                router.step = None

    def _count_ahead(self, micro_batches: Sequence[PackedBatch], steps: dict[int, RoutingStep]) -> None:
        """Counts the global batch's assignments in a forward pass, since the first backward pass needs them all."""
        for step in steps.values():
            step.is_counting = True
        self.model.forward_backward(micro_batches, with_head=False)
        assignments = self.model.parallel.all_reduce(self.totals[:, : self.experts.num_experts].clone())
        self.totals.zero_()
        for layer, step in steps.items():
            step.is_counting = False
            step.batch_assignments = assignments[layer]

    def metrics(self) -> RoutingMetrics:
        """Returns the last step's figures, over the global batch."""
        totals = self.model.parallel.all_reduce(self.totals.clone()).cpu().numpy()
        assignments = totals[:, : self.experts.num_experts]
        balance_sums, z_sums, entropy_sums = totals[:, self.experts.num_experts :].T
        divisor = float(self.divisor)
        return {
            "balance_loss": self.losses.balance_loss * float(balance_sums.sum()) / divisor,
            "router_z_loss": self.losses.z_loss * float(z_sums.sum()) / divisor,
            "router": routing_metrics(assignments, entropy_sums, self.experts.top_k),
        }


def divisors(batch: PackedBatch) -> tuple[int, int]:
    """Returns what a micro-batch adds to the divisor of the language model's loss, and to that of the routers' losses.

    The second counts the tokens that are no padding, less the last of each sequence, as OLMo-core does.
    """
    num_labels = int((batch.labels != IGNORE_INDEX).sum()) + batch.filtered_tokens
    return num_labels, sum(max(end - start - 1, 0) for start, end in batch.unpadded)
