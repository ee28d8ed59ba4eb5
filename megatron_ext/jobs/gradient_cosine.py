"""How far the gradients of two texts point the same way. Below zero, learning one undoes the other."""

import torch

from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.job_specs import CosineJob, Reporter
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.parallel import device, model_parallel
from megatron_ext.training.trainer import Trainer
from midtrain_common.files import Json
from recipes.schema.training import OptimizerSettings


def cosine(job: CosineJob, _link: Reporter) -> Json:
    with model_parallel(job.execution) as world:
        trainer = Trainer(job.checkpoint.architecture, job.execution, OptimizerSettings(), world)
        trainer.load(open_verified(job.checkpoint, world), with_moments=False)

        def gradient(rows: list[PackedBatch]) -> float:
            padded = [*rows, *[make_batch([], len(rows[0].tokens), 0)] * (-len(rows) % world.dp_size)]
            return float(trainer.gradients(padded[world.dp_rank :: world.dp_size], 0.0)[1])

        target_norm, first = gradient(job.target), [one.clone() for one in trainer.own_gradients()]
        anchor_norm = gradient(job.anchor)
        own = torch.zeros((), dtype=torch.float64, device=device())
        for of_target, of_anchor in zip(first, trainer.own_gradients(), strict=True):
            own += (of_target * of_anchor).sum(dtype=torch.float64)
        product = float(world.sum(own))
    # Rows that are all padding have no gradient, and so no direction.
    norms = target_norm * anchor_norm
    return {"cosine": product / norms if norms else 0.0, "target_norm": target_norm, "anchor_norm": anchor_norm}
