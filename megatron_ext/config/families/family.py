"""What sets one family of dense decoders apart from the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    model_type: str
    model_class: str
    defaults: Mapping[str, Any]
    """What transformers assumes where a config is silent."""
    norm_after: bool = False
    """x + norm(f(x)) in place of x + f(norm(x))."""
    qk_norm: Literal["none", "head", "projection"] = "none"
    full_attention_every: int | None = None
    """For a family with sliding-window layers, the pattern when a config lists none."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Config fields of its own that we support at one value only."""
    inert: tuple[str, ...] = ()
    """Config fields of its own that then change nothing."""
