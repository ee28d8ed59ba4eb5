"""OLMo-core's rule for skipping an update after a spike in the loss or the gradient norm."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from recipes.schema.training import SkipStep


class SkipThresholds(NamedTuple):
    """The loss and the gradient norm above which a step's update is skipped."""

    loss: float = math.inf
    grad_norm: float = math.inf


class SpikeGuard:
    """Keeps the recent pairs of loss and gradient norm. With no `config`, it keeps none and skips nothing."""

    def __init__(self, config: SkipStep | None, history: Iterable[Iterable[float]] = ()) -> None:
        self.config = config
        self.history = deque(map(list, history), maxlen=config.window if config else 0)

    def thresholds(self) -> SkipThresholds:
        """Returns the next step's thresholds: `sigma` standard deviations above the means, once half a window is known.

        They are computed before the step, so that the device can decide without the host.
        """
        if not self.config or len(self.history) + 1 < self.config.window // 2:
            return SkipThresholds()
        sigma = self.config.sigma
        columns = zip(*self.history, strict=True)
        return SkipThresholds(*(statistics.fmean(values) + sigma * statistics.stdev(values) for values in columns))

    def record(self, loss: float, grad_norm: float) -> None:
        """Adds a step to the history. A skipped step enters it like any other."""
        self.history.append([loss, grad_norm])
