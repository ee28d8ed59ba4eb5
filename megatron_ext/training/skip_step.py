"""OLMo-core's rule for skipping an update after a spike."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from recipes.schema.training import SkipStep


class SpikeGuard:
    def __init__(self, rule: SkipStep | None, history: Iterable[Iterable[float]] = ()) -> None:
        self.rule = rule
        self.history = deque(map(list, history), maxlen=rule.window if rule else 0)

    def limits(self) -> list[float]:
        """The loss and the gradient norm above which the next step is skipped. So the device can decide alone."""
        if not self.rule or len(self.history) + 1 < self.rule.window // 2:
            return [math.inf, math.inf]
        columns = zip(*self.history, strict=True)
        return [statistics.fmean(values) + self.rule.sigma * statistics.stdev(values) for values in columns]

    def record(self, loss: float, grad_norm: float) -> None:
        """A skipped step enters the history like any other."""
        self.history.append([loss, grad_norm])
