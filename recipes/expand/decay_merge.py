"""The soup of one constant-rate run's checkpoints that stands in for a linear decay (WSM, arXiv 2507.17634).

Let the checkpoints be x[0] to x[k]. A decay that scales the updates between x[j-1] and x[j] by r[j] ends at

    x[0] + sum of r[j] (x[j] - x[j-1])  =  sum of (r[j] - r[j+1]) x[j],   with r[0] = 1 and r[k+1] = 0.

That takes the updates to be the same as at the constant rate, and to be even between two checkpoints.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from midtrain_common.errors import MidtrainError
from recipes.schema.soup_weights import LINEAR_DECAY
from recipes.schema.training import Schedule


def linear_decay_shares(steps: Sequence[int]) -> list[float]:
    """Returns the share of the checkpoint of each of these steps, which are distinct and in any order.

    The decay is that of a stage with `decay: linear` from the earliest step to the latest, at which its rate is zero.
    """
    ascending = sorted(steps)
    first, last = ascending[0], ascending[-1]
    # A line's mean over the steps `start + 1` to `end` is its value in their middle.
    rates = [(last - (start + 1 + end) / 2) / (last - first) for start, end in pairwise(ascending)]
    shares = (before - after for before, after in pairwise([1.0, *rates, 0.0]))
    share_by_step = dict(zip(ascending, shares, strict=True))
    return [share_by_step[step] for step in steps]


def refuse_several_runs(names: Sequence[str]) -> None:
    """Raises MidtrainError unless all checkpoints are of one run. `names` has each one's run."""
    if len(runs := list(dict.fromkeys(names))) > 1:
        raise MidtrainError(
            f"{LINEAR_DECAY} merges the checkpoints of one run, and these are of {', '.join(runs)}. Merge each run by "
            "itself, and then average the merges."
        )


def refuse_changing_rate(name: str, schedule: Schedule, steps: Sequence[int]) -> None:
    """Raises MidtrainError unless the named run has one learning rate from the earliest of the steps to the latest."""
    first, last = min(steps), max(steps)
    last_rate = schedule.at(last)
    # An amendment may have lowered the rate and raised it again, so the ends do not tell.
    for step in range(last - 1, first, -1):
        if not math.isclose(schedule.at(step), last_rate):
            raise MidtrainError(
                f"{LINEAR_DECAY} needs a constant learning rate from step {first} to step {last} of '{name}', and it "
                f"is {schedule.at(step):.6g} at step {step} and {last_rate:.6g} at step {last}. Take checkpoints "
                "from after its warmup and before any decay."
            )


def decay_in_words(steps: Sequence[int]) -> str:
    return f"It stands in for a linear decay from step {min(steps):,} to step {max(steps):,}."
