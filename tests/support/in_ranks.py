"""Running a test's own function inside the ranks, where Megatron is loaded."""

import pkgutil
from dataclasses import dataclass

from megatron_ext.launch.local import RankPool


@dataclass
class Quiet:
    """A reporter that shows nothing."""

    stop_requested: bool = False

    def echo(self, message):
        pass

    def progress(self, *_):
        pass


@dataclass
class Call:
    """A job that calls the function `name` of `tests.support.rank_side`, or `module:name` beside it."""

    function = "tests.support.in_ranks:call"
    name: str
    arguments: tuple


def call(job, reporter):
    name = job.name if ":" in job.name else f"rank_side:{job.name}"
    return pkgutil.resolve_name(f"tests.support.{name}")(reporter, *job.arguments)


class SharedRanks(RankPool):
    """The ranks that all tests of a session share."""

    def call(self, name, *arguments):
        return self.run(Call(name, arguments), Quiet())


class Borrowed:
    """Ranks that a command may use, but that stay up when it is done."""

    def __init__(self, ranks):
        self.ranks = ranks

    def __getattr__(self, name):
        return getattr(self.ranks, name)

    def close(self):
        pass
