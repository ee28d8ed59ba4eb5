"""A source's `steps`: filters and transforms, each written as `- name: {settings}`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)
from pydantic.alias_generators import to_snake

from midtrain_common.errors import suggest
from recipes.schema.base import Location, Names, SourceStep, Template, as_list
from recipes.schema.generation import Generate
from recipes.schema.text_steps import Fim, FlattenChat, RenderQa
from recipes.schema.units import Count, PositiveCount, Seconds, Share


class Length(SourceStep):
    min: Count = 0
    """Keep documents of more tokens than this."""
    max: PositiveCount | None = None
    """And of up to this many."""

    @model_validator(mode="after")
    def is_a_range(self) -> Self:
        if not (self.min or self.max) or (self.max and self.min >= self.max):
            raise ValueError("give min, max or both, with min below max")
        return self


class Sample(SourceStep):
    """Keeps a part of the documents, chosen by content."""

    share: Annotated[Share, Field(gt=0)]
    """How much."""
    skip: Share = 0.0
    """Where that part begins. `{share: 80%}` and `{skip: 80%, share: 20%}` have no document in common."""

    @model_validator(mode="after")
    def is_within_the_whole(self) -> Self:
        if self.skip + self.share > 1 + 1e-9:
            raise ValueError("skip and share come to over 100%")
        return self


class GzipRatio(SourceStep):
    drop_low: Share = 0.2
    """The share of the most compressible."""
    drop_high: Share = 0.2
    """The share of the least compressible."""

    @model_validator(mode="after")
    def leaves_something(self) -> Self:
        if self.drop_low + self.drop_high >= 1:
            raise ValueError("drop_low and drop_high leave nothing")
        return self


class JoinRepository(SourceStep):
    repo: Template = "{repo}"
    """A template for the repository's name."""
    path: Template = "{path}"
    """A template for the file's path."""


class AggregationTasks(SourceStep):
    REVISION = 1

    section: Annotated[PositiveCount, Field(ge=64)] = 8192
    """The least tokens in a passage."""
    counts: Annotated[int, Field(ge=0)] = 5
    """Questions on word counts, after each passage."""
    evidence: Annotated[int, Field(ge=0)] = 1
    """Questions that quote a word's places."""
    places: PositiveInt = 3
    """How many places that word has."""


class Language(SourceStep):
    keep: Annotated[Names, Field(min_length=1)]
    """ISO 639 codes."""
    confidence: Annotated[float, Field(ge=0, le=1)] = 0.9
    """That it is another language, for a document to be dropped."""


class Repetition(SourceStep):
    max_share: Share = 0.8
    """Of runs of ten words that came before."""


class Boilerplate(SourceStep):
    min_share: Share = 0.01
    """Of documents that have a line, for it to be removed."""
    min_documents: Annotated[int, Field(ge=2)] = 10
    """And how many at least."""


class Templates(SourceStep):
    max_documents: PositiveCount = 1000
    """About how many of each template stay."""


class MaskPrivate(SourceStep):
    REVISION = 1

    keep: Annotated[
        list[Literal["email", "phone", "card", "national_id", "ip", "secret"]], BeforeValidator(as_list)
    ] = []
    """Kinds to leave as they are."""


class Classifier(SourceStep):
    """A score from a Hugging Face model, or from the data."""

    model: Location | None = None
    """A Hugging Face classifier."""
    label: str | None = None
    """The label whose probability is the score."""
    score: Template | None = None
    """In place of `model`, a template for a score in the data."""

    def models(self) -> list[str]:
        return [self.model] if self.model else []


class Unsafe(Classifier):
    words: Location | None = None
    """A file with a word or phrase on each line."""
    max_words: Annotated[int, Field(ge=0)] = 2
    """Different entries that a document may hold."""
    max_score: float = 0.5
    """Above it, a document is dropped."""

    def files(self) -> list[str]:
        return [self.words] if self.words else []

    @model_validator(mode="after")
    def has_a_judge(self) -> Self:
        if not (self.words or self.model or self.score) or (self.model and self.score):
            raise ValueError("give 'words', and at most one of 'model' and 'score'")
        return self


class Quality(Classifier):
    min: float | None = None
    """Below it, a document is dropped."""

    @model_validator(mode="after")
    def has_one_judge(self) -> Self:
        if bool(self.model) == bool(self.score):
            raise ValueError("give either 'model' or 'score'")
        return self


class Reliability(SourceStep):
    url: Template = "{url}"
    """A template for the address."""
    allow: Names | None = None
    """If given, only these domains stay."""
    block: Names = []
    """Domains to drop."""
    block_file: Location | None = None
    """More of them, one a line."""

    def files(self) -> list[str]:
        return [self.block_file] if self.block_file else []

    @model_validator(mode="after")
    def has_a_list(self) -> Self:
        if not (self.allow or self.block or self.block_file):
            raise ValueError("give 'allow', 'block' or 'block_file'")
        return self


class ByQuality(SourceStep):
    score: Template = "{quality}"
    """A template."""
    within: Template | None = None
    """A template for the group that a document is ranked in."""


class SampleByQuality(ByQuality):
    keep: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=100)] = [0, 0, 0, 0, 1]
    """For each bucket, from worst to best, the share that stays."""


class Upsample(ByQuality):
    factor: PositiveFloat
    """The new size, as a multiple of the old."""
    drop_low: Share = 0.4
    """The share of the worst that is dropped."""
    max_repeats: Annotated[int, Field(ge=1, le=100)] = 7
    """Of the best bucket."""

    @model_validator(mode="after")
    def can_be_reached(self) -> Self:
        if self.factor > (most := self.max_repeats * (1 - self.drop_low)):
            raise ValueError(f"with these max_repeats and drop_low, factor can be {most:g} at most")
        return self


class VerifyMath(SourceStep):
    REVISION = 1

    solution: Template = "{solution}"
    """A template."""
    reference: Template = "{answer}"
    """A template."""


class RunCode(SourceStep):
    REVISION = 1

    code: Template | None = None
    """A template. Default: the text."""
    time: Annotated[Seconds, Field(le=3600)] = 10
    """For each document."""
    memory: PositiveCount = 1 << 30
    """Bytes, for each process."""
    output: PositiveCount = 1 << 20
    """Bytes that it may print or write."""


class VerifyCode(RunCode):
    tests: Template | None = None
    """A template for code that runs after it. It must assert something, and fail on a stub."""
    lint: bool = True
    """Whether an undefined name is a fault."""


class Snippets(SourceStep):
    count: Annotated[int, Field(ge=2, le=64)] = 8
    """Excerpts to take."""
    around: Annotated[int, Field(ge=1, le=500)] = 40
    """Words on each side of the term."""


class VerifyQa(SourceStep):
    REVISION = 1

    answer: Template = "{answer}"
    """A template."""
    evidence: Template = "{context}"
    """A template for the text that must hold it."""


class VerifyTrace(SourceStep):
    REVISION = 1

    trace: Template | None = None
    """A template. Default: the text."""
    reference: Template | None = None
    """A template for the right answer."""
    min_tokens: Count = 16
    """Of the trace."""
    max_tokens: PositiveCount = 32_768
    """Of the trace."""
    max_loop: Share = 0.5
    """The share of repeats at which it counts as stuck."""
    tiers: tuple[PositiveCount, PositiveCount] = (1024, 4096)
    """The longest easy trace, and the longest medium one."""
    keep: Annotated[list[Literal["easy", "medium", "hard"]], BeforeValidator(as_list)] = ["easy", "medium", "hard"]
    """Tiers that stay."""


class Python(SourceStep):
    file: Location
    """Its Python file."""
    function: str
    """Its name."""
    options: dict[str, Any] = {}
    """Its keyword arguments."""
    _records: Path | None = PrivateAttr(None)

    @property
    def records(self) -> Path | None:
        """Where a build notes what the function imports and reads."""
        return self._records

    def recording_in(self, folder: Path) -> Self:
        step = self.model_copy()
        step._records = folder
        return step

    def files(self) -> list[str]:
        return [self.file]


STEPS: dict[str, type[SourceStep]] = {
    to_snake(kind.__name__): kind
    for kind in (
        *(Length, GzipRatio, Language, Repetition, Boilerplate, Templates, MaskPrivate, Unsafe, Reliability, Quality),
        *(Sample, SampleByQuality, Upsample, VerifyMath, VerifyCode, VerifyQa, VerifyTrace),
        *(JoinRepository, AggregationTasks, Fim, FlattenChat, RenderQa, Generate, Snippets, RunCode, Python),
    )
}


def check_order(steps: list[SourceStep]) -> list[SourceStep]:
    for at, step in enumerate(steps):
        later = steps[at + 1 :]
        if isinstance(step, Fim) and any(not isinstance(one, Length | ByQuality) for one in later):
            raise ValueError("fim makes tokens, so only length, sample_by_quality and upsample may follow it")
        if isinstance(step, Upsample) and any(isinstance(one, Generate) for one in later):
            raise ValueError("upsample must come after generate. For several replies to a document, set its 'samples'")
        if isinstance(step, Upsample) and any(isinstance(one, JoinRepository | Upsample) for one in later):
            raise ValueError("upsample must come once, and after join_repository")
        reads_text = [one for one in steps[:at] if not isinstance(one, Python | Reliability | VerifyMath | VerifyQa)]
        if isinstance(step, FlattenChat | RenderQa) and reads_text:
            raise ValueError(f"{step_name(step)} makes the text, so it must come before {step_name(reads_text[0])}")
    return steps


def parse_step(given: Any) -> SourceStep:
    given = {given: {}} if isinstance(given, str) else given
    if not isinstance(given, dict) or len(given) != 1:
        raise ValueError("write a step as '- name' or '- name: {settings}'")
    ((name, settings),) = given.items()
    if name not in STEPS:
        raise ValueError(f"unknown step '{name}'. {suggest(str(name), STEPS)}")
    return STEPS[name].model_validate(settings or {})


def step_name(step: SourceStep) -> str:
    return next(name for name, kind in STEPS.items() if kind is type(step))


AnyStep = Annotated[
    SourceStep,
    PlainValidator(parse_step),
    PlainSerializer(lambda step: {step_name(step): step.model_dump(mode="json")}),
]
