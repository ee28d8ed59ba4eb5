"""Scoring packed sequences with a model: forward passes, shared among all ranks."""

from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np
import torch

from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.model.gpt import PackedGPTModel

MICRO_BATCHES_PER_ROUND = 8
"""How many sequences a data-parallel rank scores before the ranks exchange their results."""


def score_round(model: PackedGPTModel, sequences: Sequence[PackedBatch]) -> list[np.ndarray]:
    """Returns each sequence's scores, [3, tokens], on every rank. Data-parallel ranks take the sequences in turn."""
    parallel = model.parallel
    # A rank with less to do scores padding, since the others may wait for it in every layer that has experts.
    padding = [make_batch([], len(sequences[0].tokens))] * (-len(sequences) % parallel.dp_size)
    micro_batches = [*sequences, *padding][parallel.dp_rank :: parallel.dp_size]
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
    model: PackedGPTModel, sequences: Sequence[PackedBatch], before_round: Callable[[int], None] = lambda _: None
) -> list[np.ndarray]:
    """Returns each sequence's `TokenScores`, stacked as [3, tokens], on every rank.

    A round takes sequences of one length. `before_round` is told how many sequences are done.
    """
    parallel = model.parallel
    scores_by_index: dict[int, np.ndarray] = {}
    for seq_len in sorted({len(sequence.tokens) for sequence in sequences}):
        # Context and sequence parallelism divide the tokens equally, whatever length they are scored at.
        padding_length = -seq_len % (parallel.cp_size * parallel.tp_size)
        padding = [make_batch([], padding_length)] if padding_length else []
        same_length = [index for index, sequence in enumerate(sequences) if len(sequence.tokens) == seq_len]
        for indices in batched(same_length, MICRO_BATCHES_PER_ROUND * parallel.dp_size):
            before_round(len(scores_by_index))
            round_scores = score_round(model, [PackedBatch.join([sequences[index], *padding]) for index in indices])
            scores_by_index |= {index: scores[:, :seq_len] for index, scores in zip(indices, round_scores, strict=True)}
    return [scores_by_index[index] for index in range(len(sequences))]
