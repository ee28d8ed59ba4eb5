"""What models are measured on: `evals`, and a stage's `gate`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from recipes.section import Locations, Section, Template, as_list
from recipes.units import PositiveCount

ProbeTask = Literal["needle", "multi_needle", "variable_tracking", "common_words"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class LossSet(Section):
    """Text to measure a loss on: files, or the held-out part of a source."""

    source: str | None = None
    files: Locations = []
    text: Template = "{text}"

    @model_validator(mode="wrap")
    @classmethod
    def from_name(cls, given: Any, validate: Any) -> Any:
        made = validate({"source": given} if isinstance(given, str) else given)
        if bool(made.source) == bool(made.files):
            raise ValueError("give a source's name, or 'files'")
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


class Capability(Section):
    loss: LossSets = []
    limit: PositiveInt | None = None
    by_position: ByPosition | None = None
    probes: Probes | None = None

    @property
    def texts(self) -> list[LossSet]:
        return [*self.loss, *(self.by_position.text if self.by_position else ())]

    @model_validator(mode="after")
    def measures_something(self) -> Self:
        if not (self.loss or self.by_position or self.probes):
            raise ValueError("give 'loss', 'by_position' or 'probes'")
        return self


class Gate(Section):
    short_loss: NonNegativeFloat | None = None
    retrieval: Fraction | None = None

    @model_validator(mode="after")
    def demands_something(self) -> Self:
        if self.short_loss is None and self.retrieval is None:
            raise ValueError("give 'short_loss', 'retrieval' or both")
        return self
