"""One training step. The host queues all of it without waiting for the device, and reads its metrics at the end."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch
from megatron_ext.checkpoint.stage_folder import StepMetrics
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.loss import TokenScores
from megatron_ext.model.packed_seq import to_device
from megatron_ext.model.parallel import current_device
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.training.trainer import Trainer


def global_batch_sums(
    model: PackedGPTModel, micro_batches: Sequence[PackedBatch], scores: Sequence[TokenScores], num_sources: int
) -> Tensor:
    """Returns sums over all ranks, in one fp64 vector so that they take one all-reduce.

    It holds each source's cross-entropy, each source's z-loss, each source's number of labels, and then the number of
    filtered tokens and the FLOPs: [3 * num_sources + 2].
    """
    by_source = torch.zeros(3, num_sources, dtype=torch.float64, device=current_device())
    filtered_tokens = 0
    flops = 0.0
    if model.parallel.reports_loss:
        for batch, batch_scores in zip(micro_batches, scores, strict=True):
            cp_slice = model.cp_slice(batch)
            loss_mask = to_device((batch.labels[cp_slice] != IGNORE_INDEX).astype(np.float32))
            by_token = torch.stack([batch_scores.cross_entropy, batch_scores.z_loss, loss_mask]).double()
            by_source.index_add_(1, to_device(batch.source_ids[cp_slice]), by_token)
            if model.parallel.cp_rank == 0:
                filtered_tokens += batch.filtered_tokens
                flops += model.architecture.flops(np.diff(batch.cu_seqlens))
    host_sums = to_device(np.array([filtered_tokens, flops], np.float64))
    return model.parallel.all_reduce(torch.cat([by_source.flatten(), host_sums]))


def queue_step(
    trainer: Trainer,
    micro_batches: Sequence[PackedBatch],
    num_sources: int,
    z_loss_coeff: float,
    lr: float,
    thresholds: SkipThresholds,
) -> Tensor:
    """Queues the forward pass, the backward pass and the update on the device.

    Returns `global_batch_sums` followed by the mean loss, the gradient norm, and 1 if the update was skipped.
    """
    scores, grad_norm = trainer.compute_grads(micro_batches, z_loss_coeff)
    sums = global_batch_sums(trainer.model, micro_batches, scores, num_sources)
    # The labels of all sources, and the filtered tokens.
    num_tokens = sums[2 * num_sources : -1].sum()
    loss = sums[:num_sources].sum() / num_tokens.clamp(min=1)
    loss_and_norm = torch.stack([loss, grad_norm.double()])
    skip = ~(loss_and_norm.isfinite() & (loss_and_norm <= to_device(np.array(thresholds)))).all()
    # A batch that is all padding has no gradient, and Adam would move the weights on its old moments alone.
    skip |= num_tokens == 0
    trainer.optimizer_step(lr, grad_norm, skip)
    return torch.cat([sums, loss_and_norm, skip[None]])


def train_step(
    trainer: Trainer,
    micro_batches: Sequence[PackedBatch],
    sources: Sequence[str],
    z_loss_coeff: float,
    lr: float,
    thresholds: SkipThresholds,
) -> StepMetrics:
    """Trains on this rank's micro-batches, and returns the global batch's metrics. `sources` names each source id.

    The update is skipped if the loss or the gradient norm is above its threshold or not finite.
    """
    results = queue_step(trainer, micro_batches, len(sources), z_loss_coeff, lr, thresholds)
    *by_source, filtered_tokens, flops, loss, grad_norm, skipped = results.tolist()
    if not skipped:
        trainer.adam_step += 1
    loss_sums, z_loss_sums, label_counts = np.reshape(by_source, (3, -1)).tolist()
    source_sums = zip(sources, loss_sums, label_counts, strict=True)
    metrics: StepMetrics = {
        "lr": lr,
        "loss": loss,
        "z_loss": math.fsum(z_loss_sums) / max(sum(label_counts) + filtered_tokens, 1),
        "loss_by_source": {source: loss_sum / count for source, loss_sum, count in source_sums if count},
        "filtered_tokens": int(filtered_tokens),
        "grad_norm": grad_norm,
        "skipped": bool(skipped),
        "flops": flops,
    }
    return {**metrics, **trainer.routers.metrics()} if trainer.routers else metrics
