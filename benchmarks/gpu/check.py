"""One run of one check: its cases, its time limit, its ranks, and the JSON file of its results."""

import importlib.util
import json
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu.ranks import Call, OneCardPool, Silent
from megatron_ext.launch.local import RankPool
from midtrain.cli import open_workspace
from midtrain.graph.build import build_graph
from midtrain.graph.scope import Scope
from midtrain.runners.local import run_graph
from midtrain.runners.notify import LocalNotifier

ROOT = Path(__file__).parents[2]
TE = "transformer_engine"
TIME_LIMIT = 540
"""The seconds after which a check ends, with whatever cases are left marked as not run."""


class NotRun(Exception):
    """Why a case cannot run here."""


class OutOfTime(BaseException):
    """It is no `Exception`, so that nothing in the product takes it for a fault to retry."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    previous_handler = signal.signal(signal.SIGALRM, interrupt)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)


@dataclass(frozen=True)
class Options:
    """What all checks of one command share."""

    out: Path
    packages: Path
    """Holds a folder for each optional package: `olmo_core` and `transformer_engine`."""
    data: Path
    is_miniature: bool = False
    only: str = ""
    """A pattern that the name of a case must contain."""
    seconds: float = TIME_LIMIT
    machine: dict = field(default_factory=dict)


@dataclass
class Check:
    """A check's function is given one of these, and calls `case` for each thing that it tries."""

    name: str
    options: Options
    scratch: Path
    pools: dict[tuple[int, tuple[Path, ...]], RankPool]
    """The running ranks, by their number and their optional packages. Whoever made the dict closes them."""
    cases: dict[str, dict] = field(default_factory=dict)
    aims: dict[str, dict] = field(default_factory=dict)
    start: float = field(default_factory=time.monotonic)

    @property
    def is_miniature(self) -> bool:
        return self.options.is_miniature

    @property
    def failed(self) -> list[str]:
        return [name for name, case in self.cases.items() if case["status"] == "failed"]

    def wants(self, name: str) -> bool:
        return re.search(self.options.only, name) is not None

    def case(self, name: str, measure: Callable[[], dict], is_needed: bool = False) -> dict | None:
        """Records the figures that `measure` returns, and returns them if the case passed.

        It fails if it raises, or if it has a `fault`. A case that `is_needed` by others runs whatever `only` says.
        """
        if not is_needed and not self.wants(name):
            return None
        start = time.monotonic()
        seconds_left = self.options.seconds - (start - self.start)
        try:
            if seconds_left <= 0:
                raise NotRun("The check's time was up.")
            with time_limit(seconds_left):
                figures = measure()
            case = {"status": "failed" if figures.get("fault") else "passed", **figures}
        except NotRun as reason:
            case = {"status": "not run", "reason": str(reason)}
        except OutOfTime:
            case = {"status": "failed", "fault": "It had not ended when the check's time was up."}
        except Exception as error:
            case = {"status": "failed", "fault": f"{error!r}"[-500:], "traceback": traceback.format_exc()}
        self.cases[name] = case | {"case_seconds": time.monotonic() - start}
        print(f"{self.name}, {name}: {case['status']}. {case.get('fault') or case.get('reason', '')}", flush=True)
        self.write()
        return case if case["status"] == "passed" else None

    def aim(self, name: str, measured: float, at_least: float | None = None, at_most: float | None = None) -> None:
        """Records a figure beside its aim. A miss fails nothing, and a miniature's figure is not judged."""
        is_met = (at_least is None or measured >= at_least) and (at_most is None or measured <= at_most)
        verdict = None if self.is_miniature else is_met
        self.aims[name] = {"measured": measured, "at_least": at_least, "at_most": at_most, "met": verdict}
        print(f"{self.name}, {name}: {json.dumps(self.aims[name])}", flush=True)
        self.write()

    def write(self) -> None:
        header = {"check": self.name, "miniature": self.is_miniature, "machine": self.options.machine}
        self.options.out.mkdir(parents=True, exist_ok=True)
        text = json.dumps(header | {"aims": self.aims, "cases": self.cases}, indent=1)
        (self.options.out / f"{self.name}.json").write_text(text + "\n")

    def has(self, package: str) -> bool:
        if package == TE and not self.options.machine.get("gpu"):
            return False
        return (self.options.packages / package).is_dir() or importlib.util.find_spec(package) is not None

    def ranks(self, count: int = 1, packages: tuple[str, ...] = (), is_fresh: bool = False) -> RankPool:
        """Returns ranks that can import these packages. Fresh ones have the card to themselves, except in miniature."""
        for package in packages:
            if not self.has(package):
                raise NotRun(f"{package} is not installed, or has no GPU to run on.")
        if is_fresh and not self.is_miniature:
            for pool in self.pools.values():
                pool.close()
        folders = tuple(self.options.packages / package for package in packages)
        return self.pools.setdefault((count, folders), OneCardPool(count, folders))

    def call(self, target: str, *arguments: object, packages: tuple[str, ...] = (), is_fresh: bool = True) -> Any:
        """Returns the result of a `Call` on one rank."""
        return self.ranks(1, packages, is_fresh).run(Call(target, arguments), Silent())

    def run_recipe(self, name: str, recipe: dict, pool: RankPool) -> Path:
        """Does what `midtrain run` does, but on these ranks, which it leaves running. Returns the stages' folder."""
        path = self.scratch / f"{name}.yaml"
        path.write_text(json.dumps({"workdir": str(self.scratch / name), **recipe}))
        workspace = open_workspace(str(path), None)
        graph = build_graph(Scope.for_stages(workspace, [], False))
        with workspace.locked():
            run_graph(graph, pool, LocalNotifier(workspace))
        return self.scratch / name / "stages"


def text_recipe(vocab_size: int, holdout_tokens: int) -> dict:
    """Returns the data of a recipe that needs no download: the sources `prose`, `code` and `tests` of this checkout."""
    files = {"prose": "docs/*.md", "code": "megatron_ext/model/*.py", "tests": "tests/megatron_ext/*.py"}
    return {
        "tokenizer": {"train": ["code"], "vocab": vocab_size},
        "sources": {name: {"files": str(ROOT / pattern), "max_epochs": 10_000} for name, pattern in files.items()},
        "data": {"holdout_tokens": holdout_tokens},
    }


def metrics_rows(stage: Path) -> list[dict]:
    return [json.loads(line) for line in (stage / "metrics.jsonl").read_text().splitlines()]
