"""Where text comes from: `sources`, `data` and `tokenizer`."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from recipes.section import Location, Locations, Names, Section, Template
from recipes.source_steps import AnyStep
from recipes.units import Count, PositiveCount


class Source(Section):
    files: Locations = []
    indexed: Locations = []
    text: Template = "{text}"
    steps: list[AnyStep] = []
    bucket: str | None = None
    license: str | None = None
    max_epochs: PositiveFloat = 1.0

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if bool(self.files) == bool(self.indexed):
            raise ValueError("give either 'files' or 'indexed'")
        if self.indexed and {"text", "steps"} & self.model_fields_set:
            raise ValueError("'text' and 'steps' do not apply to an indexed source, which holds tokens")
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
