"""What models are measured on: `evals`, and a stage's `gate`."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from recipes.schema.base import ConfigModel, Locations, Template, as_list
from recipes.schema.benchmarks import Command, PassAtK, Suites, Task, suites
from recipes.schema.units import PositiveCount

ProbeTask = Literal["needle", "multi_needle", "variable_tracking", "common_words"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class LossSet(ConfigModel):
    """Text to measure a loss on: files, or the held-out part of a source."""

    source: str | None = None
    """A source or bucket, for its held-out documents. The bare name is short for this."""
    files: Locations = []
    """In place of `source`."""
    text: Template = "{text}"
    """A template."""
    prompt: Template | None = None
    """A template for what comes before `text`. It is given, and not scored."""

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


class ByPosition(ConfigModel):
    text: Annotated[LossSets, Field(min_length=1)]
    """Written like `loss`."""
    length: Annotated[PositiveCount, Field(ge=2)]
    """Of each window."""
    bins: PositiveInt = 16
    """Ranges of positions."""
    windows: PositiveInt = 32
    """The most to score."""
    cut_to: Annotated[PositiveCount, Field(ge=4)] | None = None
    """Also score the same tokens with this much context."""

    @model_validator(mode="after")
    def parts_fit(self) -> Self:
        if self.bins > self.length // 2 or (self.cut_to or 0) >= self.length:
            raise ValueError("length must be above cut_to, and at least twice bins")
        return self


class Probes(ConfigModel):
    lengths: Annotated[list[PositiveCount], BeforeValidator(as_list), Field(min_length=1)]
    """Of the prompts."""
    tasks: Annotated[list[ProbeTask], Field(min_length=1)] = [
        "needle",
        "multi_needle",
        "variable_tracking",
        "common_words",
    ]
    """Which kinds."""
    depths: Annotated[list[Fraction], Field(min_length=1)] = [0.0, 0.25, 0.5, 0.75, 1.0]
    """Where the fact lies, from the start to the end."""
    samples: Annotated[int, Field(ge=1, le=1000)] = 4
    """For each task, length and depth."""


class Guard(ConfigModel):
    """How much may be forgotten."""

    tolerance: NonNegativeFloat
    """In nats per token for a loss."""
    score_tolerance: NonNegativeFloat | None = None
    """For all that is no loss, in its own unit. Default: `tolerance`."""

    def allows(self, reading: str) -> float:
        return (
            self.tolerance if reading in ("loss", "long_loss") or self.score_tolerance is None else self.score_tolerance
        )


class Capability(ConfigModel):
    loss: LossSets = []
    """Texts to measure a loss on."""
    tasks: Annotated[list[Task], BeforeValidator(as_list)] = []
    """lm-eval tasks. A bare name or file is short for `task`."""
    suite: Suites = []
    """Names of shipped sets of tasks."""
    pass_at_k: PassAtK | None = None
    commands: Annotated[list[Command], BeforeValidator(as_list)] = []
    limit: PositiveInt | None = None
    """Score only the first so many items of each set and task."""
    by_position: ByPosition | None = None
    """Loss along a long window."""
    probes: Probes | None = None
    """Generated long-context tasks."""
    guard: Guard | None = None

    @property
    def texts(self) -> list[LossSet]:
        return [*self.loss, *(self.by_position.text if self.by_position else ())]

    def by_source(self, buckets: dict[str, list[str]]) -> "Capability":
        """With each bucket under `loss` replaced by its sources."""
        sets = [
            own
            for one in self.loss
            for own in [LossSet(source=name) for name in buckets.get(one.source or "", ())] or [one]
        ]
        return self.model_copy(update={"loss": sets})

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


class Gate(ConfigModel):
    short_loss: NonNegativeFloat | None = None
    """No source's held-out loss may rise by more, against the model before the growth began."""
    retrieval: Fraction | None = None
    """The least share of 20 `needle` probes that it answers, at its own `seq_len`."""

    @model_validator(mode="after")
    def demands_something(self) -> Self:
        if self.short_loss is None and self.retrieval is None:
            raise ValueError("give 'short_loss', 'retrieval' or both")
        return self
