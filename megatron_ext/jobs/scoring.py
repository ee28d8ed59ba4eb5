"""Scoring rows with a model, on all ranks."""

from collections.abc import Sequence

import numpy as np
import torch

from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.checkpoint.soup import Soup
from megatron_ext.job_specs import Reporter, ScoreJob, SoupSpec
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.gpt import Model
from megatron_ext.model.parallel import model_parallel
from megatron_ext.model.sharding import load_weights

ROWS_AT_ONCE = 8


def score_rows(model: Model, rows: Sequence[PackedBatch], link: Reporter | None = None) -> list[np.ndarray]:
    """For each row, [cross-entropy, z-loss, greedy] by token, on every rank. Rows have one length."""
    world, scores, length = model.world, [], len(rows[0].tokens)
    # Ranks share a row's tokens equally, whatever length it is scored at.
    if spare := -length % (world.cp_size * world.tp_size):
        rows = [PackedBatch.join([row, make_batch([], spare, 0)]) for row in rows]
    step = ROWS_AT_ONCE * world.dp_size
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        # A rank with nothing to do scores padding, since the others wait for it.
        own = part[world.dp_rank :: world.dp_size] or [make_batch([], len(rows[0].tokens), 0)]
        scored = [torch.stack(row).cpu().numpy() for row in model.run(own)] if world.last_stage else model.run(own)
        gathered = world.gather((world.dp_rank, world.cp_rank, scored) if world.reports_loss else None)
        by_rank = {(data, context): found for data, context, found in filter(None, gathered)}
        for number in range(len(part)):
            turn, data = divmod(number, world.dp_size)
            scores.append(np.hstack([by_rank[data, context][turn] for context in range(world.cp_size)])[:, :length])
        if link:
            link.progress(len(scores), len(rows), "")
    return scores


def score(job: ScoreJob, link: Reporter) -> list[np.ndarray]:
    with model_parallel(job.execution) as world:
        given = job.checkpoint
        weights = Soup(given.checkpoints, given.shares) if isinstance(given, SoupSpec) else open_verified(given, world)
        model = load_weights(Model(weights.architecture, job.execution, world), weights).eval()
        scores: dict[int, np.ndarray] = {}
        for length in sorted({len(row.tokens) for row in job.rows}):
            numbers = [number for number, row in enumerate(job.rows) if len(row.tokens) == length]
            scores |= zip(numbers, score_rows(model, [job.rows[number] for number in numbers], link), strict=True)
        return [scores[number] for number in range(len(job.rows))]
