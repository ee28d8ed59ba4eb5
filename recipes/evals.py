"""What models are measured on: `evals`, and a stage's `gate`."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from recipes.benchmarks import Command, PassAtK, Suites, Task, suites
from recipes.section import Locations, Section, Template, as_list
from recipes.units import PositiveCount

ProbeTask = Literal["needle", "multi_needle", "variable_tracking", "common_words"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class LossSet(Section):
    """Text to measure a loss on: files, or the held-out part of a source."""

    source: str | None = None
    files: Locations = []
    text: Template = "{text}"
    prompt: Template | None = None

    @property
    def template(self) -> str:
        return (self.prompt or "") + self.text

    @model_validator(mode="wrap")
    @classmethod
    def from_name(cls, given: Any, validate: Any) -> Any:
        made = validate({"source": given} if isinstance(given, str) else given)
        if bool(made.source) == bool(made.files):
            raise ValueError("give a source's name, or 'files'")
        if made.source and made.model_fields_set & {"text", "prompt"}:
            raise ValueError("'text' and 'prompt' apply only with 'files'. A source has its own")
        return made


LossSets = Annotated[list[LossSet], BeforeValidator(as_list)]


class ByPosition(Section):
    text: Annotated[LossSets, Field(min_length=1)]
    length: Annotated[PositiveCount, Field(ge=2)]
    bins: PositiveInt = 16
    windows: PositiveInt = 32
    cut_to: Annotated[PositiveCount, Field(ge=4)] | None = None

    @model_validator(mode="after")
    def parts_fit(self) -> Self:
        if self.bins > self.length // 2 or (self.cut_to or 0) >= self.length:
            raise ValueError("length must be above cut_to, and at least twice bins")
        return self


class Probes(Section):
    lengths: Annotated[list[PositiveCount], BeforeValidator(as_list), Field(min_length=1)]
    tasks: Annotated[list[ProbeTask], Field(min_length=1)] = [
        "needle",
        "multi_needle",
        "variable_tracking",
        "common_words",
    ]
    depths: Annotated[list[Fraction], Field(min_length=1)] = [0.0, 0.25, 0.5, 0.75, 1.0]
    samples: Annotated[int, Field(ge=1, le=1000)] = 4


class Guard(Section):
    """How much may be forgotten."""

    tolerance: NonNegativeFloat
    """In nats per token for a loss."""
    score_tolerance: NonNegativeFloat | None = None
    """For all that is no loss, in its own unit. Default: `tolerance`."""

    def allows(self, reading: str) -> float:
        return (
            self.tolerance if reading in ("loss", "long_loss") or self.score_tolerance is None else self.score_tolerance
        )


class Capability(Section):
    loss: LossSets = []
    tasks: Annotated[list[Task], BeforeValidator(as_list)] = []
    suite: Suites = []
    pass_at_k: PassAtK | None = None
    commands: Annotated[list[Command], BeforeValidator(as_list)] = []
    limit: PositiveInt | None = None
    by_position: ByPosition | None = None
    probes: Probes | None = None
    guard: Guard | None = None

    @property
    def texts(self) -> list[LossSet]:
        return [*self.loss, *(self.by_position.text if self.by_position else ())]

    @property
    def all_tasks(self) -> list[Task]:
        """One of `tasks` takes the place of a suite's task of the same name."""
        shipped = {task.label: task for name in self.suite for task in suites()[name]}
        return list((shipped | {task.label: task for task in self.tasks}).values())

    @property
    def has_items(self) -> bool:
        return bool(self.all_tasks or self.pass_at_k or any(texts.files for texts in self.texts))

    def readings(self, without: Collection[str] = ()) -> list[str]:
        """The figures that experiments and guards go by, if those sources' held-out text has no say."""
        there = {
            "loss": any(texts.source not in without for texts in self.loss),
            "score": self.all_tasks,
            "pass_at_k": self.pass_at_k,
            "probes": self.probes,
            "long_loss": self.by_position and all(texts.source not in without for texts in self.by_position.text),
        }
        return [*(name for name, given in there.items() if given), *(command.name for command in self.commands)]

    @model_validator(mode="after")
    def measures_something_once(self) -> Self:
        if not (readings := self.readings()):
            raise ValueError("give 'loss', 'tasks', 'suite', 'pass_at_k', 'commands', 'by_position' or 'probes'")
        commands = [command.name for command in self.commands]
        for names in (readings, [task.label for task in self.tasks], ["loss", "score", "long_loss", *commands]):
            if len(set(names)) < len(names):
                raise ValueError(f"the name '{max(names, key=names.count)}' is taken. Give one another 'name'")
        return self


class Gate(Section):
    short_loss: NonNegativeFloat | None = None
    retrieval: Fraction | None = None

    @model_validator(mode="after")
    def demands_something(self) -> Self:
        if self.short_loss is None and self.retrieval is None:
            raise ValueError("give 'short_loss', 'retrieval' or both")
        return self
