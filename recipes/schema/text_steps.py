"""The settings of the steps that make a document's text anew."""

from typing import Literal, Self

from pydantic import model_validator

from recipes.schema.base import Names, SourceStep, Template
from recipes.schema.units import Share


class Fim(SourceStep):
    REVISION = 1

    share: Share = 0.5
    """Of documents."""
    suffix_first: Share = 0.5
    """The share of those whose suffix comes before the prefix."""
    tokens: tuple[str, str, str] = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")
    """The sentinels of the prefix, the middle and the suffix."""


class FlattenChat(SourceStep):
    LATER_KEYS = frozenset({"keep", "ignore"})
    REVISION = 1

    messages: str = "messages"
    """The field that holds them."""
    system: bool = True
    """Whether system and developer messages stay, and the lists of tools."""
    keep: Names = []
    """Further keys of a message or of its parts, whose values belong in the text."""
    ignore: Names = []
    """Keys, and types of part, to leave out."""


class RenderQa(SourceStep):
    REVISION = 1

    question: Template = "{question}"
    """A template."""
    answer: Template = "{answer}"
    """A template."""
    choices: str | None = None
    """For multiple choice, the field that lists them."""
    answer_is: Literal["letter", "index", "number", "text"] | None = None
    """How the answer names a choice: `index` counts from 0, and `number` from 1."""

    @model_validator(mode="after")
    def answers_are_not_guessed(self) -> Self:
        if bool(self.choices) != bool(self.answer_is):
            raise ValueError("with 'choices', set answer_is: letter, index (from 0), number (from 1) or text")
        return self
