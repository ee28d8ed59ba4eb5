"""Scoring packed sequences with a model: a forward pass, shared among all ranks."""

from collections.abc import Sequence

import numpy as np
import torch

from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.checkpoint.soup import Soup
from megatron_ext.job_specs import ScoreJob, SoupSpec
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.parallel import model_parallel
from megatron_ext.model.sharding import load_weights
from midtrain_common.processes import Reporter

MICRO_BATCHES_PER_ROUND = 8
"""How many sequences a data-parallel rank scores before the ranks exchange their results."""


def score_round(model: PackedGPTModel, sequences: Sequence[PackedBatch]) -> list[np.ndarray]:
    """Returns each sequence's scores, [3, tokens], on every rank. Data-parallel ranks take the sequences in turn."""
    parallel = model.parallel
    # A rank with nothing to do scores padding, since the others wait for it.
    micro_batches = sequences[parallel.dp_rank :: parallel.dp_size] or [make_batch([], len(sequences[0].tokens))]
    local_scores = model.forward_backward(micro_batches)
    contribution = {}
    if parallel.reports_loss:
        arrays = [torch.stack(scores).cpu().numpy() for scores in local_scores]
        contribution[parallel.dp_rank, parallel.cp_rank] = arrays
    scores_by_dp_and_cp_rank = {}
    for gathered in parallel.all_gather_object(contribution):
        scores_by_dp_and_cp_rank.update(gathered)
    all_scores = []
    for index in range(len(sequences)):
        turn, dp_rank = divmod(index, parallel.dp_size)
        cp_parts = [scores_by_dp_and_cp_rank[dp_rank, cp_rank][turn] for cp_rank in range(parallel.cp_size)]
        all_scores.append(np.hstack(cp_parts))
    return all_scores


def score_sequences(
    model: PackedGPTModel, sequences: Sequence[PackedBatch], reporter: Reporter | None = None
) -> list[np.ndarray]:
    """Returns each sequence's `TokenScores`, stacked as [3, tokens], on every rank. All must have one length."""
    seq_len = len(sequences[0].tokens)
    # Context and sequence parallelism divide the tokens equally, whatever length they are scored at.
    if padding := -seq_len % (model.parallel.cp_size * model.parallel.tp_size):
        sequences = [PackedBatch.join([sequence, make_batch([], padding)]) for sequence in sequences]
    round_size = MICRO_BATCHES_PER_ROUND * model.parallel.dp_size
    all_scores: list[np.ndarray] = []
    for start in range(0, len(sequences), round_size):
        all_scores += [scores[:, :seq_len] for scores in score_round(model, sequences[start : start + round_size])]
        if reporter:
            reporter.progress(len(all_scores), len(sequences), "")
    return all_scores


def score(job: ScoreJob, reporter: Reporter) -> list[np.ndarray]:
    """Runs a `ScoreJob` on this rank. Sequences of each length are scored together."""
    with model_parallel(job.runtime) as parallel:
        reader: CheckpointReader
        if isinstance(job.checkpoint, SoupSpec):
            reader = Soup(job.checkpoint.checkpoints, job.checkpoint.shares)
        else:
            reader = open_verified(job.checkpoint, parallel)
        model = load_weights(PackedGPTModel(reader.architecture, job.runtime, parallel), reader).eval()
        scores_by_index: dict[int, np.ndarray] = {}
        for seq_len in sorted({len(sequence.tokens) for sequence in job.sequences}):
            indices = [index for index, sequence in enumerate(job.sequences) if len(sequence.tokens) == seq_len]
            scores = score_sequences(model, [job.sequences[index] for index in indices], reporter)
            scores_by_index.update(zip(indices, scores, strict=True))
        return [scores_by_index[index] for index in range(len(job.sequences))]
