"""Sampling and judging groups of responses. The ranks divide the problems, and all get all of the results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_prep.loader.problems import Problem
from data_prep.rewards import Judge
from megatron_ext.model.parallel import ParallelState
from megatron_ext.rlvr.sampler import Request, Sample, Sampler
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest


@dataclass(frozen=True)
class Group:
    """The responses to one problem."""

    problem: Problem
    seed: int
    samples: list[Sample]
    texts: list[str]
    rewards: list[float]

    def random_rewards(self) -> list[float]:
        """Returns a toss of a fair coin for each response, whatever it says."""
        return np.random.default_rng(self.seed).integers(2, size=len(self.samples)).astype(float).tolist()


def seed_of(*parts: object) -> int:
    """Returns a seed of 63 bits, which vLLM takes too, that depends on all of these JSON values."""
    return int(digest(parts), 16) >> 1


def sample_groups(
    sampler: Sampler, judge: Judge, parallel: ParallelState, problems: Sequence[Problem], key: object, size: int
) -> list[Group]:
    """Returns `size` responses to each problem. One's draws depend only on `key`, its problem's place and its own."""
    seeds = [seed_of(key, index) for index in range(len(problems))]
    own = range(parallel.rank, len(problems), parallel.world_size)
    requests = [
        Request(problems[index].prompt_ids.tolist(), [seed_of(seeds[index], number) for number in range(size)])
        for index in own
    ]
    samples = sampler.sample(requests) if requests else []
    if not all(math.isfinite(sum(sample.log_probs)) for group in samples for sample in group):
        raise MidtrainError("The sampler's probabilities are not finite. If the probe has diverged, lower its lr.peak.")
    texts = [[sampler.setup.stops.text_of(sample.tokens) for sample in group] for group in samples]
    flat = judge.rewards([(problems[index], text) for index, group in zip(own, texts, strict=True) for text in group])
    rewards = [flat[start : start + size] for start in range(0, len(flat), size)]
    by_rank = parallel.all_gather_object(list(zip(samples, texts, rewards, strict=True)))
    return [
        Group(problem, seed, *by_rank[index % parallel.world_size][index // parallel.world_size])
        for index, (problem, seed) in enumerate(zip(problems, seeds, strict=True))
    ]


def describe_groups(groups: Sequence[Group]) -> dict[str, float]:
    """Returns means over all responses. The entropy is estimated as the mean surprisal of the sampled tokens."""
    samples = [sample for group in groups for sample in group.samples]
    return {
        "reward": statistics.fmean(reward for group in groups for reward in group.rewards),
        "length": statistics.fmean(len(sample.tokens) for sample in samples),
        "entropy": -statistics.fmean(log_prob for sample in samples for log_prob in sample.log_probs),
        "truncated": statistics.fmean(sample.is_truncated for sample in samples),
    }
