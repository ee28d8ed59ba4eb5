"""`ranks.json`: how long each rank took for its own work over a stage's last steps, which shows the slowest."""

import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

from midtrain_common.errors import MidtrainError
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import read_json, write_json

RANK_TIMES = "ranks.json"
NOTABLE_WAIT = 0.05
"""From this share of its time, a rank's wait for its batches is named."""


@dataclass(frozen=True)
class RankTimes:
    """The content of `ranks.json`. The field names are the file's keys, and each list has an entry for each rank."""

    first_step: int
    last_step: int
    hosts: list[str]
    compute_seconds: list[float]
    """A layer's time in forward kernels that wait for no other rank, in some steps. Only ratios mean anything."""
    data_wait: list[float]
    """The share of the time that the rank waited for its batches."""

    @property
    def slowest(self) -> int:
        return self.compute_seconds.index(max(self.compute_seconds))

    @property
    def host(self) -> str:
        return self.hosts[self.slowest]

    @property
    def ratio(self) -> float:
        """The slowest rank's compute time over the median's."""
        return max(self.compute_seconds) / statistics.median_low(self.compute_seconds)

    @property
    def starved(self) -> int | None:
        """The rank that waits longest for its batches, if that is notable."""
        longest = max(self.data_wait)
        return self.data_wait.index(longest) if longest >= NOTABLE_WAIT else None

    def describe(self) -> str:
        words = f"slowest rank: {self.slowest} on {self.host}, {self.ratio:.2f} times the median's compute time"
        if (rank := self.starved) is not None:
            words += f"; rank {rank} on {self.hosts[rank]} waits for data {self.data_wait[rank]:.0%} of the time"
        return f"{words} (steps {self.first_step}-{self.last_step})"


def write_rank_times(stage: Path, times: RankTimes) -> None:
    write_json(stage / RANK_TIMES, asdict(times))


def read_rank_times(stage: Path) -> RankTimes | None:
    """Returns the newest measurement, or None if there is none, as with one rank."""
    with suppress_unless_passing(MidtrainError):
        return RankTimes(**read_json(stage / RANK_TIMES))
    return None
