"""One update. The host queues all of it without waiting for the device, and reads its figures at the end."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch
from megatron_ext.model.gpt import Model
from megatron_ext.model.loss import Scores
from megatron_ext.model.packed_seq import to_device
from megatron_ext.model.parallel import device
from megatron_ext.training.trainer import Trainer
from midtrain_common.files import Json


def batch_sums(model: Model, rows: Sequence[PackedBatch], scores: Sequence[Scores], sources: int) -> Tensor:
    """Over all ranks: by source the loss, the z-loss and the labels; then the weightless tokens and the FLOPs."""
    by_source, others = torch.zeros(3, sources, dtype=torch.float64, device=device()), np.zeros(2)
    for row, scored in zip(rows, scores, strict=True) if model.world.reports_loss else ():
        own = model.own_part(row)
        counted = to_device((row.labels[own] != IGNORE_INDEX).astype(np.float32))
        figures = torch.stack([scored.cross_entropy, scored.z_loss, counted]).double()
        by_source.index_add_(1, to_device(row.source_ids[own]), figures)
        if model.world.cp_rank == 0:
            others += row.filtered_tokens, model.architecture.flops(np.diff(row.cu_seqlens))
    return model.world.sum(torch.cat([by_source.flatten(), to_device(others)]))


def queue_step(
    trainer: Trainer,
    rows: Sequence[PackedBatch],
    sources: int,
    z_loss_coeff: float,
    rate: float,
    limits: Sequence[float],
) -> Tensor:
    """The batch's sums, then its loss, its gradient norm, and whether the update was left out."""
    scores, grad_norm = trainer.gradients(rows, z_loss_coeff)
    sums = batch_sums(trainer.model, rows, scores, sources)
    divisor = sums[2 * sources : -1].sum()
    loss = sums[:sources].sum() / divisor.clamp(min=1)
    watched = torch.stack([loss, grad_norm.double()])
    skip = ~(watched.isfinite() & (watched <= to_device(np.array(limits)))).all()
    # A batch that is all padding has nothing to teach, and Adam would move the weights on its old moments alone.
    skip |= divisor == 0
    trainer.update(rate, grad_norm, skip)
    return torch.cat([sums, watched, skip[None]])


def take_step(
    trainer: Trainer,
    rows: Sequence[PackedBatch],
    sources: Sequence[str],
    z_loss_coeff: float,
    rate: float,
    limits: Sequence[float],
) -> Json:
    """Figures of the whole batch, the same on every rank. Past `limits` on loss and norm, nothing is updated."""
    queued = queue_step(trainer, rows, len(sources), z_loss_coeff, rate, limits)
    *by_source, filtered_tokens, flops, loss, grad_norm, skipped = queued.tolist()
    trainer.adam_step += not skipped
    losses, z_losses, counts = np.reshape(by_source, (3, -1)).tolist()
    return {
        "lr": rate,
        "loss": loss,
        "z_loss": math.fsum(z_losses) / max(sum(counts) + filtered_tokens, 1),
        "loss_by_source": {name: total / n for name, total, n in zip(sources, losses, counts, strict=True) if n},
        "filtered_tokens": int(filtered_tokens),
        "grad_norm": grad_norm,
        "skipped": bool(skipped),
        "flops": flops,
    }
