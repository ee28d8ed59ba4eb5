"""lm-eval's code tasks would run generated code as the user. Here it runs in the verifier's isolation."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from megatron_ext.launch.local import cpu_count

LIMITS = Limits(seconds=10, memory=4 << 30, output=1 << 20)


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


@functools.cache
def sandbox() -> Sandbox:
    return Sandbox(LIMITS)


def passing(programs: list[str], tests: str, judge: Callable[[Sandbox, str, str], object] = fault_under_tests) -> int:
    """How many of the programs the judge finds no fault with. By default, it is that of `verify_code`."""
    box = sandbox()
    with ThreadPoolExecutor(cpu_count()) as threads:
        return sum(fault is None for fault in threads.map(lambda code: judge(box, code, tests), programs))


class IsolatedCodeEval:
    """Takes the place of the `evaluate` library's `code_eval`."""

    def compute(self, references: list[str], predictions: list[list[str]], k: list[int], **_: Any) -> tuple[dict, dict]:
        # A published task's tests count as they are, however weak, so that its score is lm-eval's.
        pairs = zip(predictions, references, strict=True)
        counts = [(len(own), passing(own, tests, Sandbox.run)) for own, tests in pairs]
        possible = [size for size in k if all(size <= samples for samples, _ in counts)]
        return {f"pass@{size}": sum(pass_at_k(*one, size) for one in counts) / len(counts) for size in possible}, {}


@functools.cache
def isolate_code_eval() -> None:
    """Before any task is loaded, since their modules fetch the metric as they are imported."""
    import evaluate

    load = evaluate.load
    evaluate.load = lambda path, *rest, **named: (
        IsolatedCodeEval() if path == "code_eval" else load(path, *rest, **named)
    )


def is_isolated(task: Any) -> bool:
    functions = [task.config.process_results, *(metric["metric"] for metric in task.config.metric_list or ())]
    scopes = (getattr(function, "__globals__", {}) for function in functions)
    return any(isinstance(value, IsolatedCodeEval) for scope in scopes for value in scope.values())
