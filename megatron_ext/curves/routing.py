"""What is logged of each layer's router, and when one counts as collapsing."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TypedDict

import numpy as np

from megatron_ext.checkpoint.stage_folder import LayerRouting, MetricsRow, metrics_from_start, recent_metrics

DIGITS = 4
WINDOW_STEPS = 10
LOWEST_ENTROPY = 0.5
"""At this `load_entropy`, a router that picks 8 of 64 experts might as well have 23."""
LARGEST_FALL = 0.2
"""By this fall of it, such a router has given up a third of the experts that it used."""


def routing_metrics(assignments: np.ndarray, entropy_sums: np.ndarray, top_k: int) -> LayerRouting:
    """Takes the tokens that went to each expert, [layers, experts], and the sum of their entropies, [layers].

    A batch that is all padding has no figures.
    """
    if not assignments.any():
        return {}
    num_experts = assignments.shape[1]
    totals = assignments.sum(1)
    shares = assignments / totals[:, None]
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(1)
    # A token's experts all differ, so the entropy is never below log(top_k).
    entropy_range = math.log(num_experts / top_k)
    load_entropy = (entropy - math.log(top_k)) / entropy_range if entropy_range else np.ones_like(entropy)
    return {
        "max_load": (shares.max(1) * num_experts).round(DIGITS).tolist(),
        "min_load": (shares.min(1) * num_experts).round(DIGITS).tolist(),
        "load_entropy": load_entropy.round(DIGITS).tolist(),
        "token_entropy": (entropy_sums * top_k / totals).round(DIGITS).tolist(),
    }


class CollapsingRouter(TypedDict):
    """A layer whose tokens gather on few experts, with its `load_entropy` in the stage's first and newest steps."""

    layer: int
    at_start: float
    now: float


def mean_load_entropy(rows: Iterable[MetricsRow]) -> list[float]:
    """Returns each layer's mean over the steps that have one. A dense model has none."""
    by_step = [entropies for row in rows if (entropies := row.get("router", {}).get("load_entropy"))]
    return np.mean(by_step, axis=0).round(DIGITS).tolist() if by_step else []


def collapsing_routers(stage: Path) -> list[CollapsingRouter]:
    """Returns the layers whose loads are now very uneven, or far more so than when the stage began."""
    if not (newest := mean_load_entropy(recent_metrics(stage, WINDOW_STEPS))):
        return []
    first = mean_load_entropy(islice(metrics_from_start(stage), WINDOW_STEPS)) or newest
    return [
        CollapsingRouter(layer=layer, at_start=at_start, now=now)
        for layer, (at_start, now) in enumerate(zip(first, newest, strict=True))
        if now < max(LOWEST_ENTROPY, at_start - LARGEST_FALL)
    ]
