"""Where text comes from: `sources`, `data` and `tokenizer`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from recipes.schema.base import ConfigModel, Location, Locations, Names, Template
from recipes.schema.generation import Generate
from recipes.schema.source_steps import AnyStep, check_order
from recipes.schema.text_steps import Fim, FlattenChat, RenderQa
from recipes.schema.units import Count, PositiveCount


class Description(ConfigModel):
    """What the user says of a source. None of it changes the shards."""

    bucket: str | None = None
    """A name under which a mix can weigh several sources together."""
    max_epochs: PositiveFloat = 1.0
    """A plan that reads the source more often, counting earlier stages, is refused."""
    license: str | None = None
    """Free text, for the registry and the model card."""
    origin: str | None = None
    """Free text. The registry's default is the files."""
    language: str | None = None
    """Free text. Default: what the `language` step found most."""
    domain: str | None = None
    """Free text."""
    synthetic: bool = False
    """Whether a model wrote it. A `generate` step implies it."""
    instruction: bool = False
    """Whether it holds instructions."""
    reasoning: bool = False
    """Whether it holds reasoning traces."""
    role: Literal["anchor", "capability", "format"] | None = None
    """Default: anchor if it or its bucket has that name, format for instructions and traces, else capability."""

    def role_as(self, name: str) -> str:
        if self.role or "anchor" in (name, self.bucket):
            return self.role or "anchor"
        return "format" if self.instruction or self.reasoning or self.bucket == "format" else "capability"


class Source(Description):
    files: Locations = []
    """A path, a glob (`**` crosses folders) or a list. `s3://`, `hf://` and other fsspec URLs work."""
    indexed: Locations = []
    """In place of `files`: prefixes of existing `.bin/.idx` shards."""
    text: Template = "{text}"
    """A template. `{meta.title}` and `{turns[0]}` reach inside a field, and `{{` is a literal brace."""
    prompt: Template | None = None
    """A template for what comes before `text`. `mask_prompts` and held-out losses leave it out."""
    steps: Annotated[list[AnyStep], AfterValidator(check_order)] = []
    """Filters, verifiers and transforms, in order."""
    dedup: Literal["none", "exact", "near"] | None = None
    """Which copies within it are dropped. Default: `data.dedup`."""
    decontaminate: bool = True
    """Whether it is scanned for benchmark items and SFT data. Held-out documents are kept out of it in any case."""
    decontaminate_paraphrases: bool = True
    """Whether it takes part in that search, if the recipe asks for one."""

    @property
    def generators(self) -> list[Generate]:
        return [step for step in self.steps if isinstance(step, Generate)]

    @property
    def is_synthetic(self) -> bool:
        """A model that only judged the text did not write it."""
        return self.synthetic or any((one.text or one.template.text) != "{document}" for one in self.generators)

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


class Protected(ConfigModel):
    """Items that training data must not hold: a benchmark, or an SFT or RL set."""

    name: str
    """What results call it."""
    files: Annotated[Locations, Field(min_length=1)]
    """Its items."""
    question: Template = "{question}"
    """A template."""
    answer: Template | None = None
    """A template."""


class Data(ConfigModel):
    holdout_tokens: Count | None = None
    """Of each source; 0 for none. Default: 1%, up to 200K."""
    licenses: Names | None = None
    """If given, a source or generator under any other is refused."""
    dedup: Literal["none", "exact", "near"] = "none"
    """Which copies are dropped within each source that does not say otherwise."""
    dedup_across: Names = []
    """And among these. The earlier source keeps the document."""
    decontaminate: list[Protected] = []
    """Sets to protect besides those under `evals`."""
    decontaminate_paraphrases: bool = False
    """Whether to look for rewordings too, which is slow."""
    embedding_model: Location = "sentence-transformers/all-MiniLM-L6-v2"
    """For that search."""


class TokenizerConfig(ConfigModel):
    path: Location | None = None
    """A hub id, a `tokenizer.json`, a SentencePiece model, or a folder. `tokenizer: PATH` is short for this."""
    train: Names = []
    """In place of `path`: sources to train a byte-level BPE on."""
    vocab: Annotated[PositiveCount, Field(ge=257)] = 4096
    """With `train`, its size."""
    eod: str | None = None
    """The end-of-document token. Default: the tokenizer's `eos_token`, or else the base's."""
    fast: bool = True
    """Whether byte-level BPE goes through fastokens, with a sample of every batch checked."""

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if self.train and self.path:
            raise ValueError("give 'path' or 'train', not both")
        if "vocab" in self.model_fields_set and not self.train:
            raise ValueError("'vocab' applies only with 'train'")
        return self
