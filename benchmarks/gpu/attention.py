"""The check `attention`: every attention kernel's error and time, and the whole kernel check with it."""

from functools import partial
from typing import get_args

from benchmarks.gpu.check import TE, Check, NotRun
from benchmarks.gpu.work import work_named
from recipes.schema.training import AttentionName

WORK_NAMES = ("olmo3", "olmo2-web", "olmo3-64k")


def attention(check: Check) -> None:
    def measure(name: str) -> dict:
        works = {work: work_named(work, check.is_miniature) for work in WORK_NAMES}
        # Each has a process of its own, since a kernel that crashes can leave CUDA unusable.
        figures = check.call("attention_side:try_kernel", name, works, packages=(TE,) if name == TE else ())
        if "obstacle" in figures:
            raise NotRun(f"It {figures['obstacle']}.")
        return figures

    for name in get_args(AttentionName):
        check.case(name, partial(measure, name))
