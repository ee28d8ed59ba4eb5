"""The inner products between the gradients of many batches, without holding more than one gradient."""

import numpy as np
import torch

from megatron_ext.job_specs import GradientProductsJob
from megatron_ext.jobs.gradient_cosine import compute_grads
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.parallel import current_device, model_parallel
from megatron_ext.ops.sketch import count_sketch
from megatron_ext.training.trainer import Trainer
from midtrain_common.processes import Reporter
from recipes.schema.training import OptimizerSettings

COLUMNS_AT_A_TIME = 1 << 13
"""How much of each sketch is held in fp64 at once."""


def gradient_products(job: GradientProductsJob, reporter: Reporter) -> np.ndarray:
    """Runs a `GradientProductsJob` on this rank."""
    with model_parallel(job.runtime) as parallel:
        trainer = Trainer(job.architecture, job.runtime.without_megatron(), OptimizerSettings(), parallel)
        trainer.load(open_verified(job.checkpoint, parallel), load_optimizer_state=False)
        sketches = []
        for done, sequences in enumerate(job.batches):
            reporter.progress(done, len(job.batches), "")
            compute_grads(trainer, sequences)
            sketches.append(count_sketch(trainer.unique_grads(), job.sketch_size, seed=parallel.rank).cpu())
        # The ranks hold each element once, so an inner product is the sum of theirs, and no sketch is sent.
        products = torch.zeros(len(sketches), len(sketches), dtype=torch.float64, device=current_device())
        for columns in zip(*(sketch.split(COLUMNS_AT_A_TIME) for sketch in sketches), strict=True):
            block = torch.stack(columns).to(products)
            products.addmm_(block, block.T)
        return parallel.all_reduce(products).cpu().numpy()
