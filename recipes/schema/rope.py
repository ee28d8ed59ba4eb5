"""A stage's `rope`: how it changes the rotary position embedding."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from recipes.schema.base import ConfigModel
from recipes.schema.units import PositiveCount

KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor", "original_length"},
    "yarn": {"factor", "original_length", "beta_fast", "beta_slow", "attention_factor"},
    "llama3": {"factor", "original_length", "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", "original_length", "short_factor", "long_factor", "attention_factor", "search"},
}


class Search(ConfigModel):
    """LongRoPE's published settings."""

    population: Annotated[int, Field(ge=4)] = 64
    """Candidates in a generation."""
    generations: PositiveInt = 40
    """Of the search."""
    samples: PositiveInt = 5
    """Sequences that each candidate is scored on."""


class Rope(ConfigModel):
    type: Literal["default", "linear", "yarn", "llama3", "longrope"] = "default"
    """`default` scales nothing."""
    layers: Literal["full", "all"] = "full"
    """`full` leaves OLMo 3's sliding-window layers as they are."""
    theta: Annotated[float, Field(gt=1)] | None = None
    """The base of the frequencies. Default: the parent's."""
    factor: Annotated[float, Field(ge=1)] | None = None
    """Of the whole extension, counted from `original_length`."""
    original_length: PositiveCount | None = None
    """Default: the length before any scaling."""
    attention_factor: PositiveFloat | None = None
    """For `yarn` and `longrope`. Default: the method's own."""
    beta_fast: PositiveFloat = 32.0
    """For `yarn`."""
    beta_slow: PositiveFloat = 1.0
    """For `yarn`."""
    low_freq_factor: PositiveFloat = 1.0
    """For `llama3`."""
    high_freq_factor: PositiveFloat = 4.0
    """For `llama3`."""
    short_factor: list[PositiveFloat] | None = None
    """For `longrope`. Default: ones."""
    long_factor: list[PositiveFloat] | None = None
    """For `longrope`. Default: searched."""
    search: Search = Search()
    """For `longrope` without `long_factor`."""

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
