"""The cosine between the gradients on two texts. Below zero, training on one raises the loss on the other."""

import torch

from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.job_specs import CosineJob, CosineResult
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.parallel import current_device, model_parallel
from megatron_ext.training.trainer import Trainer
from midtrain_common.processes import Reporter
from recipes.schema.training import OptimizerSettings


def compute_grads(trainer: Trainer, sequences: list[PackedBatch]) -> float:
    """Leaves the gradient of the sequences' mean cross-entropy in the trainer, and returns its norm."""
    parallel = trainer.parallel
    # Every data-parallel rank must run the same number of micro-batches.
    padding = [make_batch([], len(sequences[0].tokens)) for _ in range(-len(sequences) % parallel.dp_size)]
    micro_batches = [*sequences, *padding][parallel.dp_rank :: parallel.dp_size]
    _, grad_norm = trainer.compute_grads(micro_batches, z_loss_coeff=0.0)
    return float(grad_norm)


def cosine(job: CosineJob, _reporter: Reporter) -> CosineResult:
    """Runs a `CosineJob` on this rank."""
    with model_parallel(job.runtime) as parallel:
        trainer = Trainer(job.checkpoint.architecture, job.runtime.without_megatron(), OptimizerSettings(), parallel)
        trainer.load(open_verified(job.checkpoint, parallel), load_optimizer_state=False)
        target_norm = compute_grads(trainer, job.target)
        target_grads = [grad.clone() for grad in trainer.unique_grads()]
        anchor_norm = compute_grads(trainer, job.anchor)
        local_dot = torch.zeros((), dtype=torch.float64, device=current_device())
        for target_grad, anchor_grad in zip(target_grads, trainer.unique_grads(), strict=True):
            local_dot += (target_grad * anchor_grad).sum(dtype=torch.float64)
        dot = float(parallel.all_reduce(local_dot))
    # Sequences that are all padding have no gradient, and so no direction.
    norms = target_norm * anchor_norm
    return {"cosine": dot / norms if norms else 0.0, "target_norm": target_norm, "anchor_norm": anchor_norm}
