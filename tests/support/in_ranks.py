"""Running a test's own function inside the ranks, where Megatron is loaded."""

import pkgutil
from dataclasses import dataclass, field

from megatron_ext.launch.local import WorkerPool


@dataclass
class Quiet:
    stop_requested: bool = False
    said: list = field(default_factory=list)

    def echo(self, message):
        self.said.append(message)

    def progress(self, *_):
        pass


@dataclass
class Call:
    function = "tests.support.in_ranks:call"
    name: str
    arguments: tuple


def call(job, link):
    import megatron_ext.model  # noqa: F401 (applies the patches)

    return pkgutil.resolve_name(f"tests.support.rank_side:{job.name}")(link, *job.arguments)


class SharedRanks(WorkerPool):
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
