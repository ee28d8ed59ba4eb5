"""OLMo 3's policy loss (arXiv 2512.13961, section 4.4.1), as a function of the tokens' log-probabilities.

It has no KL term, and its advantages are not divided by their group's deviation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CLIP_RANGE = (0.8, 1.272)
"""Beyond these ratios of a token's probability to that before the step's first update, it earns no more."""
SAMPLER_RATIO_CAP = 2.0
"""The most that a token is weighted up because the sampler gave it a lower probability than the trainer does."""


class PolicyLoss(NamedTuple):
    value: float
    weights: list[np.ndarray]
    """For each response, [tokens]: the loss's gradient with respect to each token's cross-entropy."""
    clipped_share: float
    """The share of the tokens that the clip left without a gradient."""


def advantages_of(rewards: Sequence[float]) -> list[float]:
    """Returns how far each reward of one group lies above the group's mean."""
    return (np.array(rewards) - np.mean(rewards)).tolist()


def policy_loss(
    log_probs: Sequence[np.ndarray],
    old_log_probs: Sequence[np.ndarray],
    sampler_log_probs: Sequence[np.ndarray],
    advantages: Sequence[float],
) -> PolicyLoss:
    """Returns the mean loss over all tokens of all responses, so that a long response counts for more.

    Each response has an advantage and three arrays, [tokens]: its log-probabilities under the trainer now, under the
    trainer before the step's first update, and under the sampler.
    """
    lengths = list(map(len, log_probs))
    now, old, sampled = (np.concatenate(each, dtype=float) for each in (log_probs, old_log_probs, sampler_log_probs))
    advantage = np.repeat(advantages, lengths)
    ratio = np.exp(now - old)
    unclipped = ratio * advantage
    clipped = ratio.clip(*CLIP_RANGE) * advantage
    scale = np.minimum(np.exp(old - sampled), SAMPLER_RATIO_CAP) / len(now)
    is_clipped = clipped < unclipped
    weights = np.where(is_clipped, 0, scale * unclipped)
    return PolicyLoss(
        value=-float(scale @ np.minimum(unclipped, clipped)),
        weights=np.split(weights, np.cumsum(lengths)[:-1]),
        clipped_share=float(is_clipped.mean()),
    )
