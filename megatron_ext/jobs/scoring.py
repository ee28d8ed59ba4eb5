"""Scoring rows with a model, on all ranks."""

from collections.abc import Sequence

import numpy as np
import torch

from data_prep.loader.batch import Row, make_row
from megatron_ext.checkpoint.soup import Soup
from megatron_ext.job_specs import Blend, Link, ScoreJob
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.gpt import Model
from megatron_ext.model.parallel import layout
from megatron_ext.model.sharding import load_weights

ROWS_AT_ONCE = 8


def score_rows(model: Model, rows: Sequence[Row], link: Link | None = None) -> list[np.ndarray]:
    """For each row, [cross-entropy, z-loss, greedy] by token, on every rank. Rows have one length."""
    world, scores, length = model.world, [], len(rows[0].tokens)
    # Ranks share a row's tokens equally, whatever length it is scored at.
    if spare := -length % (world.context_ranks * world.tensor_ranks):
        rows = [Row.join([row, make_row([], spare, 0)]) for row in rows]
    step = ROWS_AT_ONCE * world.data_ranks
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        # A rank with nothing to do scores padding, since the others wait for it.
        own = part[world.data_rank :: world.data_ranks] or [make_row([], len(rows[0].tokens), 0)]
        scored = [torch.stack(row).cpu().numpy() for row in model.run(own)] if world.last_stage else model.run(own)
        gathered = world.gather((world.data_rank, world.context_rank, scored) if world.reports_loss else None)
        by_rank = {(data, context): found for data, context, found in filter(None, gathered)}
        for number in range(len(part)):
            turn, data = divmod(number, world.data_ranks)
            scores.append(
                np.hstack([by_rank[data, context][turn] for context in range(world.context_ranks)])[:, :length]
            )
        if link:
            link.progress(len(scores), len(rows), "")
    return scores


def score(job: ScoreJob, link: Link) -> list[np.ndarray]:
    with layout(job.execution) as world:
        given = job.checkpoint
        weights = Soup(given.checkpoints, given.shares) if isinstance(given, Blend) else open_verified(given, world)
        model = load_weights(Model(weights.architecture, job.execution, world), weights).eval()
        scores: dict[int, np.ndarray] = {}
        for length in sorted({len(row.tokens) for row in job.rows}):
            numbers = [number for number, row in enumerate(job.rows) if len(row.tokens) == length]
            scores |= zip(numbers, score_rows(model, [job.rows[number] for number in numbers], link), strict=True)
        return [scores[number] for number in range(len(job.rows))]
