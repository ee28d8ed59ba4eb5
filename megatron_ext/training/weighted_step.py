"""A step on any loss that is a function of the log-probabilities of responses' tokens, such as DPO's or RL's.

By the chain rule, its gradient is that of a cross-entropy in which each token has the weight -dLoss/dlogp. So one
forward pass gives the log-probabilities, the host works out the weights, and an ordinary forward and backward pass
follows. No layout needs a case of its own. All ranks call each function together, with the same global batch.
"""

import math
from collections.abc import Sequence
from itertools import batched

import numpy as np
from torch import Tensor

from data_prep.loader.batch import PackedBatch, make_batch
from data_prep.loader.responses import PackedResponses
from megatron_ext.checkpoint.stage_folder import StepMetrics
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.packed_seq import to_device
from megatron_ext.model.scoring import score_round
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.training.trainer import Trainer


def global_micro_batches(model: PackedGPTModel, sequences: Sequence[PackedBatch]) -> list[PackedBatch]:
    """Returns the micro-batches of all data-parallel ranks, which take them in turn. Padding gives each as many."""
    micro_batch = model.runtime.micro_batch_size
    num_missing = -len(sequences) % (micro_batch * model.parallel.dp_size)
    padding = [make_batch([], len(sequences[0].tokens))] * num_missing
    return [PackedBatch.join(group) for group in batched([*sequences, *padding], micro_batch)]


def response_log_probs(trainer: Trainer, packed: PackedResponses) -> list[np.ndarray]:
    """Returns the log-probability of each token of each response, in fp32, on every rank.

    The micro-batches and the precision are those of `weighted_grads`, so both passes round alike.
    """
    trainer.gather_params()
    # In this mode Megatron recomputes nothing.
    model = trainer.model.eval()
    try:
        scores = score_round(model, global_micro_batches(model, packed.sequences))
    finally:
        model.train()
    return packed.by_response(-np.concatenate([cross_entropy for cross_entropy, _, _ in scores]))


def weighted_grads(trainer: Trainer, packed: PackedResponses, weights: Sequence[np.ndarray]) -> Tensor:
    """Leaves the gradient of the sum of `weights` times cross-entropy in `main_grad`, and returns its norm."""
    # Megatron divides the gradient by the global batch's number of labels.
    sequences = packed.weighted([response_weights * packed.num_labels for response_weights in weights])
    parallel = trainer.parallel
    micro_batches = global_micro_batches(trainer.model, sequences)[parallel.dp_rank :: parallel.dp_size]
    _, grad_norm = trainer.compute_grads(micro_batches, z_loss_coeff=0.0)
    return grad_norm


def empty_step(lr: float) -> StepMetrics:
    """Returns the metrics of a step that has nothing to train on, and makes no update."""
    return StepMetrics(
        lr=lr, loss=0.0, z_loss=0.0, loss_by_source={}, filtered_tokens=0, grad_norm=0.0, skipped=True, flops=0.0
    )


def weighted_step(
    trainer: Trainer,
    packed: PackedResponses,
    weights: Sequence[np.ndarray],
    loss: float,
    lr: float,
    thresholds: SkipThresholds,
) -> StepMetrics:
    """Makes one update with `weighted_grads`. `loss` is the value of the loss whose gradient that is.

    The update is skipped if the loss or the gradient norm is above its threshold or not finite.
    """
    device_grad_norm = weighted_grads(trainer, packed, weights)
    grad_norm = device_grad_norm.item()
    is_sound = math.isfinite(loss + grad_norm) and loss <= thresholds.loss and grad_norm <= thresholds.grad_norm
    # Without a gradient, Adam would move the weights on its old moments alone.
    skipped = not (is_sound and any(map(np.any, weights)))
    trainer.optimizer_step(lr, device_grad_norm, to_device(np.array([skipped]))[0])
    if not skipped:
        trainer.adam_step += 1
    metrics: StepMetrics = {
        **empty_step(lr),
        "loss": loss,
        "grad_norm": grad_norm,
        "skipped": skipped,
        "flops": trainer.model.architecture.flops(np.array([len(response.tokens) for response in packed.responses])),
    }
    return {**metrics, **trainer.routers.metrics()} if trainer.routers else metrics
