"""Where text comes from: `sources`, `data` and `tokenizer`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from recipes.section import Location, Locations, Names, Section, Template
from recipes.source_steps import AnyStep, Fim, FlattenChat, RenderQa, check_order
from recipes.units import Count, PositiveCount


class Description(Section):
    """What the user says of a source. None of it changes the shards."""

    bucket: str | None = None
    max_epochs: PositiveFloat = 1.0
    license: str | None = None
    origin: str | None = None
    language: str | None = None
    domain: str | None = None
    synthetic: bool = False
    instruction: bool = False
    reasoning: bool = False
    role: Literal["anchor", "capability", "format"] | None = None

    @property
    def is_synthetic(self) -> bool:
        return self.synthetic

    def role_as(self, name: str) -> str:
        if self.role or "anchor" in (name, self.bucket):
            return self.role or "anchor"
        return "format" if self.instruction or self.reasoning or self.bucket == "format" else "capability"


class Source(Description):
    files: Locations = []
    indexed: Locations = []
    text: Template = "{text}"
    prompt: Template | None = None
    steps: Annotated[list[AnyStep], AfterValidator(check_order)] = []
    decontaminate: bool = True
    decontaminate_paraphrases: bool = True

    @property
    def template(self) -> str | None:
        """None where a step makes the text."""
        made = any(isinstance(step, FlattenChat | RenderQa) for step in self.steps)
        return None if made and "text" not in self.model_fields_set else (self.prompt or "") + self.text

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if bool(self.files) == bool(self.indexed):
            raise ValueError("give either 'files' or 'indexed'")
        if self.indexed and {"text", "prompt", "steps"} & self.model_fields_set:
            raise ValueError("'text', 'prompt' and 'steps' do not apply to an indexed source, which holds tokens")
        if self.prompt and any(isinstance(step, FlattenChat | RenderQa | Fim) for step in self.steps):
            raise ValueError("'prompt' does not go with flatten_chat, render_qa or fim, which make a text of their own")
        return self


class Protected(Section):
    """Items that training data must not hold: a benchmark, or an SFT or RL set."""

    name: str
    files: Annotated[Locations, Field(min_length=1)]
    question: Template = "{question}"
    answer: Template | None = None


class Data(Section):
    holdout_tokens: Count | None = None
    licenses: Names | None = None
    dedup: Literal["none", "exact", "near"] = "none"
    dedup_across: Names = []
    decontaminate: list[Protected] = []
    decontaminate_paraphrases: bool = False
    embedding_model: Location = "sentence-transformers/all-MiniLM-L6-v2"


class Tokenizer(Section):
    path: Location | None = None
    train: Names = []
    vocab: Annotated[PositiveCount, Field(ge=257)] = 4096
    eod: str | None = None
    fast: bool = True

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if self.train and self.path:
            raise ValueError("give 'path' or 'train', not both")
        if "vocab" in self.model_fields_set and not self.train:
            raise ValueError("'vocab' applies only with 'train'")
        return self
