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
    "none": set(),
}
"""The keys that each type takes, besides `type`, `layers` and `theta`."""


class LongRopeSearch(ConfigModel):
    """The evolutionary search for LongRoPE's factors. The defaults are the paper's."""

    population: Annotated[int, Field(ge=4)] = 64
    """The number of candidate sets of factors in each generation of the LongRoPE search."""
    generations: PositiveInt = 40
    """The number of generations that the LongRoPE search runs for."""
    samples: PositiveInt = 5
    """The number of long sequences on which the LongRoPE search scores each candidate."""


class Rope(ConfigModel):
    """A change to the rotary position embedding."""

    type: Literal["default", "linear", "yarn", "llama3", "longrope", "none"] = "default"
    """The RoPE scaling method, as transformers names it. `default` leaves positions unscaled. `none` takes RoPE out of
    the model, and only Olmo Hybrid allows it."""
    layers: Literal["full", "all"] = "full"
    """Which layers get the new RoPE. `full` changes the full-attention layers and leaves OLMo 3's sliding-window layers
    as they are. `all` changes both kinds."""
    theta: Annotated[float, Field(gt=1)] | None = None
    """The base of the rotary frequencies (`rope_theta`). Default: the parent's."""
    factor: Annotated[float, Field(ge=1)] | None = None
    """The factor by which the context is extended, counted from `original_length` and not from the parent's length.
    Every type but `default` and `none` requires it."""
    original_length: PositiveCount | None = None
    """The context length, in tokens, that `factor` multiplies (`original_max_position_embeddings`). It goes with
    `factor`. Default: the model's length before any scaling."""
    attention_factor: PositiveFloat | None = None
    """The factor by which `yarn` and `longrope` scale the rotary cosines and sines, and so queries and keys. Default:
    the method's formula for this `factor`."""
    beta_fast: PositiveFloat = 32.0
    """YaRN leaves a frequency unscaled if it makes more than this many rotations within `original_length`."""
    beta_slow: PositiveFloat = 1.0
    """YaRN divides a frequency by the whole `factor` if it makes fewer than this many rotations within
    `original_length`."""
    low_freq_factor: PositiveFloat = 1.0
    """Llama 3's scaling divides a frequency by the whole `factor` if its wavelength, in tokens, exceeds
    `original_length` divided by this."""
    high_freq_factor: PositiveFloat = 4.0
    """Llama 3's scaling leaves a frequency unscaled if its wavelength, in tokens, is below `original_length` divided by
    this."""
    short_factor: list[PositiveFloat] | None = None
    """LongRoPE's divisor for each rotary frequency (`head_dim` / 2 of them), in documents of up to `original_length`
    tokens. Default: all ones."""
    long_factor: list[PositiveFloat] | None = None
    """LongRoPE's divisor for each rotary frequency (`head_dim` / 2 of them), in documents longer than
    `original_length`. Default: found by the `search`."""
    search: LongRopeSearch = LongRopeSearch()
    """The settings of the evolutionary search that finds LongRoPE's `long_factor` where the recipe gives none."""

    @property
    def needs_search(self) -> bool:
        return self.type == "longrope" and self.long_factor is None

    @model_validator(mode="after")
    def keys_fit_type(self) -> Self:
        common_keys = {"type"} if self.type == "none" else {"type", "layers", "theta"}
        if unused_keys := self.model_fields_set - KEYS_BY_TYPE[self.type] - common_keys:
            names = ", ".join(sorted(unused_keys))
            raise ValueError(f"type '{self.type}' has no use for {names}. Set another 'type', or remove that")
        if "factor" in KEYS_BY_TYPE[self.type] and self.factor is None:
            raise ValueError(f"type '{self.type}' needs a factor")
        if {"search", "long_factor"} <= self.model_fields_set:
            raise ValueError("give long_factor or search, not both")
        if self.beta_fast <= self.beta_slow or self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("beta_fast must exceed beta_slow, and high_freq_factor must exceed low_freq_factor")
        return self
