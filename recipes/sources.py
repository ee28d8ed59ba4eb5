"""Where text comes from: `sources`, `data`, `tokenizer` and the texts under `evals`."""

import string
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from recipes.section import Location, Locations, Names, Section
from recipes.units import Count, PositiveCount


def check_template(template: str) -> str:
    fields = [part for part in string.Formatter().parse(template) if part[1] is not None]
    if not fields:
        raise ValueError(f"'{template}' names no field. Put a field's name in braces, as in \"{{text}}\"")
    if any(not name or spec or conversion for _, name, spec, conversion in fields):
        raise ValueError("braces must hold just a field's name. Write {{ and }} for literal braces")
    return template


Template = Annotated[str, AfterValidator(check_template)]


class Source(Section):
    files: Locations = []
    indexed: Locations = []
    text: Template = "{text}"
    bucket: str | None = None
    license: str | None = None
    max_epochs: PositiveFloat = 1.0

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if bool(self.files) == bool(self.indexed):
            raise ValueError("give either 'files' or 'indexed'")
        if self.indexed and "text" in self.model_fields_set:
            raise ValueError("'text' does not apply to an indexed source, which holds tokens")
        return self


class Data(Section):
    holdout_tokens: Count | None = None


class Tokenizer(Section):
    path: Location | None = None
    train: Names = []
    vocab: Annotated[PositiveCount, Field(ge=257)] = 4096
    eod: str | None = None

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if self.train and self.path:
            raise ValueError("give 'path' or 'train', not both")
        if "vocab" in self.model_fields_set and not self.train:
            raise ValueError("'vocab' applies only with 'train'")
        return self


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


class Capability(Section):
    loss: Annotated[list[LossSet], Field(min_length=1)]
    limit: PositiveInt | None = None
