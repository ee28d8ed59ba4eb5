"""A source's `steps`: filters and transforms, each written as `- name: {settings}`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, PositiveInt, model_validator

from recipes.errors import suggest
from recipes.section import Section, Template
from recipes.units import Count, PositiveCount, parse_percent

Share = Annotated[float, BeforeValidator(lambda value: float(parse_percent(value)))]


class SourceStep(Section):
    """The settings of one step."""


class Length(SourceStep):
    min: Count = 0
    max: PositiveCount | None = None

    @model_validator(mode="after")
    def is_a_range(self) -> Self:
        if not (self.min or self.max) or (self.max and self.min >= self.max):
            raise ValueError("give min, max or both, with min below max")
        return self


class GzipRatio(SourceStep):
    drop_low: Share = 0.2
    drop_high: Share = 0.2

    @model_validator(mode="after")
    def leaves_something(self) -> Self:
        if self.drop_low + self.drop_high >= 1:
            raise ValueError("drop_low and drop_high leave nothing")
        return self


class JoinRepository(SourceStep):
    repo: Template = "{repo}"
    path: Template = "{path}"


class AggregationTasks(SourceStep):
    section: Annotated[PositiveCount, Field(ge=64)] = 8192
    counts: Annotated[int, Field(ge=0)] = 5
    evidence: Annotated[int, Field(ge=0)] = 1
    places: PositiveInt = 3


STEPS: dict[str, type[SourceStep]] = {
    "length": Length,
    "gzip_ratio": GzipRatio,
    "join_repository": JoinRepository,
    "aggregation_tasks": AggregationTasks,
}


def parse_step(given: Any) -> SourceStep:
    given = {given: {}} if isinstance(given, str) else given
    if not isinstance(given, dict) or len(given) != 1:
        raise ValueError("write a step as '- name' or '- name: {settings}'")
    ((name, settings),) = given.items()
    if name not in STEPS:
        raise ValueError(f"unknown step '{name}'. {suggest(str(name), STEPS)}")
    return STEPS[name].model_validate(settings or {})


def step_name(step: SourceStep) -> str:
    return next(name for name, kind in STEPS.items() if kind is type(step))


AnyStep = Annotated[
    SourceStep,
    PlainValidator(parse_step),
    PlainSerializer(lambda step: {step_name(step): step.model_dump(mode="json")}),
]
