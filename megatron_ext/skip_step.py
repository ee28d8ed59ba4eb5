"""OLMo-core's rule for skipping an update after a spike."""

import statistics
from collections import deque
from collections.abc import Iterable

from recipes.training import SkipStep


class SpikeGuard:
    def __init__(self, rule: SkipStep | None, history: Iterable[list[float]] = ()) -> None:
        self.rule = rule
        self.history = deque(history, maxlen=rule.window if rule else 0)

    def should_skip(self, loss: float, grad_norm: float) -> bool:
        """A skipped step enters the history like any other."""
        earlier = list(self.history)
        self.history.append([loss, grad_norm])
        if not self.rule or len(earlier) + 1 < self.rule.window // 2:
            return False
        return any(
            value - statistics.fmean(values) > self.rule.sigma * statistics.stdev(values)
            for value, values in zip((loss, grad_norm), zip(*earlier, strict=True), strict=True)
        )
