"""What is logged of each layer's router, and when one counts as collapsing."""

import math

import numpy as np

from megatron_ext.checkpoint.stage_folder import LayerRouting

DIGITS = 4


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
