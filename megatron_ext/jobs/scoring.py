"""Scoring packed sequences with a checkpoint or a soup."""

import numpy as np

from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.checkpoint.soup import Soup
from megatron_ext.job_specs import ScoreJob, SoupSpec
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.parallel import model_parallel
from megatron_ext.model.scoring import score_sequences
from megatron_ext.model.sharding import load_weights
from midtrain_common.processes import Reporter


def score(job: ScoreJob, reporter: Reporter) -> list[np.ndarray]:
    """Runs a `ScoreJob` on this rank."""
    with model_parallel(job.runtime) as parallel:
        reader: CheckpointReader
        if isinstance(job.checkpoint, SoupSpec):
            reader = Soup(job.checkpoint.checkpoints, job.checkpoint.shares)
        else:
            reader = open_verified(job.checkpoint, parallel)
        model = load_weights(PackedGPTModel(reader.architecture, job.runtime, parallel), reader).eval()
        return score_sequences(model, job.sequences, lambda done: reporter.progress(done, len(job.sequences), ""))
