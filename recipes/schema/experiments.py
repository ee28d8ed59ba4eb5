"""The designs of experiments, and of SFT probes, as a stage states them."""

import re
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from recipes.schema.base import ConfigModel, Name, Names, as_list
from recipes.schema.mix import Mix, parse_point
from recipes.schema.units import PositiveCount, Share, parse_percent

CONTROL = "control"
MOST_ARMS = 256


def parse_weights(given: Any) -> dict[str, float]:
    weights = parse_point(0, {given: 1} if isinstance(given, str) else given).weights
    return {name: weight for name, weight in weights.items() if weight}


def check_distinct[Item](items: list[Item]) -> list[Item]:
    if twice := [item for number, item in enumerate(items) if item in items[:number]]:
        raise ValueError(f"{twice[0]} stands twice")
    return items


def parse_start(given: Any) -> str:
    if not 0 < parse_percent(given) < 1:
        raise ValueError("a branch starts after 0% and before 100%")
    return re.sub(r"\s", "", given)


Weights = Annotated[dict[str, float], PlainValidator(parse_weights)]
Distinct = Annotated[Names, Field(min_length=1, max_length=MOST_ARMS), AfterValidator(check_distinct)]
Start = Annotated[str, BeforeValidator(parse_start)]


class Design(ConfigModel):
    @abstractmethod
    def names(self) -> list[str]:
        """The sources and buckets that it reads."""


class Judged(Design):
    targets: Names = []
    """The capabilities that it should improve. Default: the one named like a candidate or its bucket; for
    other experiments than a microanneal, else all that have no guard."""
    min_gain: NonNegativeFloat = 0.0
    """A gain must be shown to exceed this."""


class Microanneal(Judged):
    """Each candidate beside the anchor, against the anchor alone."""

    anchor: Weights
    """A source, a bucket, or weights."""
    candidates: Distinct
    """Sources or buckets."""
    share: Annotated[Share, Field(gt=0)] = 0.5
    """A candidate's part of its arm's tokens."""

    def names(self) -> list[str]:
        return [*self.anchor, *self.candidates]

    @model_validator(mode="after")
    def no_candidate_is_called_control(self) -> Self:
        if CONTROL in self.candidates:
            raise ValueError(f"'{CONTROL}' names the anchor-only arm. Rename that source")
        return self


class Integration(Judged):
    """Whole mixes at equal cost."""

    mixes: Annotated[dict[Name, Mix], Field(min_length=2, max_length=MOST_ARMS)]
    """By name. The others are compared with the first."""
    objective: dict[str, PositiveFloat] = {}
    """Weights of capabilities, in place of `targets`: their weighted mean is judged, so one may pay for another."""
    by: Literal["loss", "score"] = "loss"
    """Whether the objective is of their losses or of their tasks' scores."""

    @model_validator(mode="after")
    def has_one_aim(self) -> Self:
        if self.objective and self.targets:
            raise ValueError("give 'targets' or 'objective', not both")
        return self

    def names(self) -> list[str]:
        return [name for mix in self.mixes.values() for point in mix for name in point.weights]


class Sweep(Judged):
    """When specialized data comes into a stage, and at what share."""

    data: Distinct
    """The specialized sources or buckets. Each gets a grid of its own."""
    starts: Annotated[list[Start], BeforeValidator(as_list), Field(min_length=1), AfterValidator(check_distinct)]
    """Points of the parent stage, such as `20%`."""
    shares: Annotated[
        list[Annotated[Share, Field(gt=0, lt=1)]],
        BeforeValidator(as_list),
        Field(min_length=1),
        AfterValidator(check_distinct),
    ]
    """Its part of the tokens from then on."""
    pure_from: Start | None = None
    """Where the control of specialized data alone begins. Default: the latest start."""

    def names(self) -> list[str]:
        return self.data

    @model_validator(mode="after")
    def is_within_the_limit(self) -> Self:
        if len(self.data) * len(self.starts) * len(self.shares) > MOST_ARMS:
            raise ValueError(f"data x starts x shares makes over {MOST_ARMS} arms")
        return self


class FitMix(Design):
    """Short runs on varied mixes, a fit of their scores, and the mix that it favours."""

    anchor: Weights
    """A source, a bucket, or weights."""
    candidates: Distinct
    """The sources or buckets to weigh."""
    for_tokens: PositiveCount
    """The budget of the run that the mix is for. It bounds each source by its `max_epochs`."""
    runs: Annotated[int, Field(le=MOST_ARMS)] | None = None
    """Mixes to try, the uniform one included and the control not. Default: three for each candidate, and four more."""
    min_anchor: Annotated[Share, Field(lt=1)] = 0.4
    """The anchor's least share."""
    objective: dict[str, PositiveFloat] = {}
    """Weights of capabilities. Default: equal, over all that have no guard."""
    by: Literal["loss", "score"] = "loss"
    """Whether their losses or their tasks' scores are fitted."""
    screened_by: str | None = None
    """A microanneal. What it drops gets no weight."""

    @property
    def run_count(self) -> int:
        return self.runs or min(3 * len(self.candidates) + 4, MOST_ARMS)

    def names(self) -> list[str]:
        return [*self.anchor, *self.candidates]

    @model_validator(mode="after")
    def can_be_checked(self) -> Self:
        if self.runs is not None and self.runs < (least := len(self.candidates) + 4):
            raise ValueError(f"runs must be at least {least}, or the fit's error cannot be told")
        return self


class Sft(Design):
    """A short fine-tuning with prompts masked."""

    data: Weights
    """A source that has a `prompt`, or weights of several."""
    anchor: Names = []
    """Sources whose held-out text stands for the anchor. Default: all with that role."""
    gradient_sequences: PositiveInt = 32
    """Sequences of each side in the gradients' cosine."""

    def names(self) -> list[str]:
        return [*self.data, *self.anchor]

    @model_validator(mode="wrap")
    @classmethod
    def from_name(cls, given: Any, validate: Any) -> Any:
        return validate({"data": given} if isinstance(given, str) else given)
