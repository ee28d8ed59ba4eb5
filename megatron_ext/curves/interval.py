"""How often a stage is scored under `eval_every: auto`.

The interval follows from the recipe, and not from a clock, so that a resumed stage scores the steps that an unbroken
one does. Each estimate errs towards a higher cost.
"""

import itertools
from collections.abc import Iterable

from recipes.schema.training import StageConfig

SHARE_OF_TIME = 0.01
"""Half of the 2% that is promised, since the last step is scored too."""
FORWARD_SHARE = 0.5
"""What a forward pass costs, as a share of training on the same tokens. In FLOPs it is a third."""
TOKENS_THAT_FILL_A_GPU = 16_384
"""A shorter forward pass may be bound by launching kernels, and then takes as long as one on this many tokens."""
MIN_STEPS = 100
"""However little text there is, scoring waits for a forward pass, an exchange between the ranks and a write."""
MAX_ROWS = 500
"""Adding a row to `evals.jsonl` takes longer the more it has."""


def default_interval(settings: StageConfig, sequence_lengths: Iterable[int]) -> int:
    """Returns the least of 100, 200, 500, 1,000, ... steps beside which scoring such sequences costs little."""
    # Scoring takes one sequence at a time, where training takes a micro-batch.
    # The interval must not depend on what `auto` chooses, so that counts as the most that it could be.
    micro_batch = settings.batch_sequences if settings.micro_batch == "auto" else settings.micro_batch
    least_tokens = min(micro_batch * settings.seq_len, TOKENS_THAT_FILL_A_GPU)
    tokens = sum(max(length, least_tokens) for length in sequence_lengths)
    cost_in_steps = FORWARD_SHARE * tokens / settings.batch_tokens
    least_steps = max(cost_in_steps / SHARE_OF_TIME, settings.steps / MAX_ROWS)
    intervals = (MIN_STEPS * 10**power * digit for power in itertools.count() for digit in (1, 2, 5))
    return next(interval for interval in intervals if interval >= least_steps)
