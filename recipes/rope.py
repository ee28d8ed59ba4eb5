"""A stage's `rope`: how it changes the rotary position embedding."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from recipes.section import Section
from recipes.units import PositiveCount

KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor", "original_length"},
    "yarn": {"factor", "original_length", "beta_fast", "beta_slow", "attention_factor"},
    "llama3": {"factor", "original_length", "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", "original_length", "short_factor", "long_factor", "attention_factor", "search"},
}


class Search(Section):
    """LongRoPE's published settings."""

    population: Annotated[int, Field(ge=4)] = 64
    generations: PositiveInt = 40
    samples: PositiveInt = 5


class Rope(Section):
    type: Literal["default", "linear", "yarn", "llama3", "longrope"] = "default"
    layers: Literal["full", "all"] = "full"
    theta: Annotated[float, Field(gt=1)] | None = None
    factor: Annotated[float, Field(ge=1)] | None = None
    original_length: PositiveCount | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    short_factor: list[PositiveFloat] | None = None
    long_factor: list[PositiveFloat] | None = None
    search: Search = Search()

    @property
    def needs_search(self) -> bool:
        return self.type == "longrope" and self.long_factor is None

    @model_validator(mode="after")
    def keys_fit_type(self) -> Self:
        if stray := self.model_fields_set - KEYS_BY_TYPE[self.type] - {"type", "layers", "theta"}:
            raise ValueError(f"type '{self.type}' has no use for {', '.join(sorted(stray))}")
        if self.type != "default" and self.factor is None:
            raise ValueError(f"type '{self.type}' needs a factor")
        if {"search", "long_factor"} <= self.model_fields_set:
            raise ValueError("give long_factor or search, not both")
        if self.beta_fast <= self.beta_slow or self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("beta_fast must exceed beta_slow, and high_freq_factor must exceed low_freq_factor")
        return self
