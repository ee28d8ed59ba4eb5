"""Training on one step's groups of responses."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_prep.loader.responses import PackedResponses, Response
from megatron_ext.checkpoint.stage_folder import StepMetrics
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.rlvr.loss import advantages_of, policy_loss
from megatron_ext.rlvr.sampler import Sample
from megatron_ext.training.trainer import Trainer
from megatron_ext.training.weighted_step import empty_step, response_log_probs, weighted_step
from midtrain_common.errors import MidtrainError

MAX_SAMPLER_GAP = 1.0
"""In nats a token. Rounding gives hundredths, so a sampler that is further from the trainer runs another model."""


class RewardedGroup(NamedTuple):
    """The responses to one prompt, with the rewards that are trained on."""

    prompt: np.ndarray
    samples: list[Sample]
    rewards: list[float]


def update_policy(
    trainer: Trainer, groups: Sequence[RewardedGroup], seq_len: int, updates: int, lr: float, thresholds: SkipThresholds
) -> StepMetrics:
    """Makes that many updates on the same responses. The metrics are means over them. All ranks must call it."""
    if not groups:
        return empty_step(lr)
    samples = [(group.prompt, sample) for group in groups for sample in group.samples]
    responses = [Response(np.concatenate([prompt, sample.tokens]), len(prompt)) for prompt, sample in samples]
    packed = PackedResponses(responses, seq_len)
    advantages = [advantage for group in groups for advantage in advantages_of(group.rewards)]
    sampler_log_probs = [np.array(sample.log_probs) for _, sample in samples]
    old_log_probs = response_log_probs(trainer, packed)
    gap = float(np.abs(np.concatenate(old_log_probs) - np.concatenate(sampler_log_probs)).mean())
    if gap > MAX_SAMPLER_GAP:
        raise MidtrainError(
            f"The sampler's log-probabilities differ from the trainer's by {gap:.2f} a token, so it does not compute "
            "the model that is trained. Try the other rlvr.sampler."
        )

    by_update = []
    clipped_shares = []
    for update in range(updates):
        log_probs = response_log_probs(trainer, packed) if update else old_log_probs
        loss = policy_loss(log_probs, old_log_probs, sampler_log_probs, advantages)
        by_update.append(weighted_step(trainer, packed, loss.weights, loss.value, lr, thresholds))
        clipped_shares.append(loss.clipped_share)
    return by_update[-1] | {
        "loss": statistics.fmean(metrics["loss"] for metrics in by_update),
        "grad_norm": statistics.fmean(metrics["grad_norm"] for metrics in by_update),
        "skipped": all(metrics["skipped"] for metrics in by_update),
        "flops": sum(metrics["flops"] for metrics in by_update),
        "probe": {"clipped": statistics.fmean(clipped_shares), "sampler_gap": gap},
    }
