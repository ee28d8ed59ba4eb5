"""The reward of a response: by the math verifier, by the problem's tests, or by a function of the user's."""

import functools
import math
import numbers
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from data_prep.answers.running_on import before_new_question
from data_prep.loader.problems import Problem
from data_prep.read.documents import template_parts
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from data_prep.sandbox.stored_tests import last_python_block
from data_prep.steps.custom.observer import FileObserver
from data_prep.steps.custom.runner import StepRunner
from data_prep.steps.custom.source import StepCode
from data_prep.steps.verifiers.verify_answers import math_fault
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import cpu_count
from recipes.schema.rlvr import RewardFunction, Rlvr

CODE_LIMITS = Limits(seconds=10, memory=4 << 30, output=1 << 20)
CACHED_VERDICTS = 1 << 12


def is_right_answer(response: str, reference: str) -> bool:
    """Whether a response's final answer is the reference's. Questions that a base model goes on to are left out."""
    return not math_fault(before_new_question(response) or response, reference)


def program_of(problem: Problem, response: str, template: str) -> str:
    """Returns the code to test: the response's last fenced block of Python if it has one, or else the template's."""
    if block := last_python_block(response):
        return block
    values = {"prompt": problem.prompt, "completion": response}
    return "".join(literal + (values[name] if name else "") for literal, name in template_parts(template))


class UserFunction:
    """A reward function of the user's, run with its own modules as a `python` step is."""

    def __init__(self, config: RewardFunction) -> None:
        self.config = config
        self.code = StepCode.of(config.file)
        self.runner = StepRunner(self.code, FileObserver(self.code, None))
        try:
            function = self.runner.load(config.options).get(config.function)
        except Exception as error:
            raise MidtrainError(self._located(error)) from None
        if not callable(function):
            raise MidtrainError(f"{self.code.file} has no function '{config.function}'.")
        self.function: Callable = function

    def __call__(self, problem: Problem, response: str) -> float:
        arguments = (problem.prompt, response, problem.reference)
        try:
            reward = self.runner.call(self.function, *arguments, **self.config.options)
        except Exception as error:
            raise MidtrainError(f"{problem.place}: {self._located(error)}") from None
        if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
            raise MidtrainError(
                f"{problem.place}: {self.config.function} returned {reward!r:.40}, not a finite number."
            )
        return float(reward)

    def _located(self, error: Exception) -> str:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(self.code.file)]
        return f"{self.code.file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


class Judge:
    """Gives responses their rewards. The verifiers give 1 or 0. What cannot start fails here, before any sampling."""

    def __init__(self, design: Rlvr, runs_tests: bool) -> None:
        self.program = design.program
        self.function = UserFunction(design.reward) if design.reward else None
        self.sandbox = Sandbox(CODE_LIMITS) if runs_tests and not self.function else None
        self._is_right_answer = functools.lru_cache(CACHED_VERDICTS)(is_right_answer)

    def rewards(self, responses: Sequence[tuple[Problem, str]]) -> list[float]:
        if self.function:
            return [self.function(problem, response) for problem, response in responses]
        programs = list(dict.fromkeys(pair for pair in responses if pair[0].has_tests))
        with ThreadPoolExecutor(cpu_count()) as threads:
            passes = dict(zip(programs, threads.map(lambda pair: self._passes(*pair), programs), strict=True))
        return [
            float(passes[problem, text] if problem.has_tests else self._is_right_answer(text, problem.reference))
            for problem, text in responses
        ]

    def _passes(self, problem: Problem, response: str) -> bool:
        assert self.sandbox
        return not fault_under_tests(self.sandbox, program_of(problem, response, self.program), problem.reference)
