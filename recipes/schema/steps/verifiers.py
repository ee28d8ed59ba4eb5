"""The configs of the source steps that check a document's answer or run its code."""

from abc import ABC
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from recipes.schema.base import SourceStep, Template, as_list
from recipes.schema.units import Count, PositiveCount, Seconds, Share


class VerifyMath(SourceStep):
    """Keeps solutions whose final answer equals the reference's."""

    REVISION = 8
    READS_TEXT = False
    MB_PER_CPU_SECOND = 0.3

    solution: Template = "{solution}"
    """A template for the solution whose final answer is checked."""
    reference: Template = "{answer}"
    """A template for the right answer, or for a right solution that ends in it."""


class VerifyQa(SourceStep):
    """Keeps questions whose answer stands in their evidence."""

    REVISION = 5
    READS_TEXT = False
    MB_PER_CPU_SECOND = 3

    answer: Template = "{answer}"
    """A template for the answer that is looked for in the evidence."""
    evidence: Template = "{context}"
    """A template for the text that must hold the answer as whole words."""


class VerifyTrace(SourceStep):
    """Keeps reasoning traces that have a fitting length, do not loop, and end in an answer."""

    REVISION = 8
    MB_PER_CPU_SECOND = 5

    trace: Template | None = None
    """A template for the reasoning trace whose length, loops and answer are checked. Default: the document's text."""
    reference: Template | None = None
    """A template for the right answer, which the trace's final answer must equal. Default: any answer passes."""
    min_tokens: Count = 16
    """A trace with fewer tokens than this is dropped."""
    max_tokens: PositiveCount = 32_768
    """A trace with more tokens than this is dropped."""
    max_loop: Share = 0.5
    """A trace is dropped as looping if more than this share of its word 10-grams are repeats, in the whole trace or in
    its last 2,000 characters."""
    tiers: tuple[PositiveCount, PositiveCount] = (1024, 4096)
    """The most tokens of an `easy` trace, and of a `medium` one. A longer trace is `hard`."""
    keep: Annotated[list[Literal["easy", "medium", "hard"]], BeforeValidator(as_list)] = ["easy", "medium", "hard"]
    """The tiers of trace length, as `tiers` defines them, that are kept. Other traces are dropped."""

    @property
    def mb_per_cpu_second(self) -> float | None:
        return VerifyMath.MB_PER_CPU_SECOND if self.reference else self.MB_PER_CPU_SECOND


class SandboxedStep(SourceStep, ABC):
    """What steps share that run a document's Python code in the sandbox."""

    REVISION = 1

    code: Template | None = None
    """A template for the Python code that is run or checked. Default: the document's text."""
    time: Annotated[Seconds, Field(le=3600)] = 10
    """The wall-clock time that one run of a document's code may take. A document whose code takes longer is dropped."""
    memory: PositiveCount = 1 << 30
    """The limit on the address space of each of the code's processes, in bytes."""
    output: PositiveCount = 1 << 20
    """The limit, in bytes, on what the code prints and on each file that it writes. A document whose code prints this
    much is dropped."""


class RunCode(SandboxedStep):
    """Runs each document's code, and sets the field `output` to its last printed line. Drops failing or silent code."""


class VerifyCode(SandboxedStep):
    """Keeps Python code that compiles, passes lint, and passes its tests."""

    REVISION = 5
    MB_PER_CPU_SECOND = 1

    tests: Template | None = None
    """A template for tests that run after the code. They must assert something, and fail on a stub of the code. Without
    tests no code is run, so `time`, `memory` and `output` have no effect."""
    lint: bool = True
    """Whether code is dropped for an undefined name or a format string with missing arguments."""

    @property
    def mb_per_cpu_second(self) -> float | None:
        return None if self.tests else self.MB_PER_CPU_SECOND
