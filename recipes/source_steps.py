"""A source's `steps`: filters and transforms, each written as `- name: {settings}`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic.alias_generators import to_snake

from recipes.errors import suggest
from recipes.section import Location, Names, Section, Template, as_list
from recipes.units import Count, PositiveCount, Seconds, Share


class SourceStep(Section):
    """The settings of one step."""

    def files(self) -> list[str]:
        """Those that it reads. Their content is part of the source's definition."""
        return []

    def models(self) -> list[str]:
        return []


class Length(SourceStep):
    min: Count = 0
    max: PositiveCount | None = None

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
    drop_high: Share = 0.2

    @model_validator(mode="after")
    def leaves_something(self) -> Self:
        if self.drop_low + self.drop_high >= 1:
            raise ValueError("drop_low and drop_high leave nothing")
        return self


class JoinRepository(SourceStep):
    repo: Template = "{repo}"
    path: Template = "{path}"


class AggregationTasks(SourceStep):
    section: Annotated[PositiveCount, Field(ge=64)] = 8192
    counts: Annotated[int, Field(ge=0)] = 5
    evidence: Annotated[int, Field(ge=0)] = 1
    places: PositiveInt = 3


class Language(SourceStep):
    keep: Annotated[Names, Field(min_length=1)]
    confidence: Annotated[float, Field(ge=0, le=1)] = 0.9


class Repetition(SourceStep):
    max_share: Share = 0.8


class Boilerplate(SourceStep):
    min_share: Share = 0.01
    min_documents: Annotated[int, Field(ge=2)] = 10


class Templates(SourceStep):
    max_documents: PositiveCount = 1000


class MaskPrivate(SourceStep):
    keep: Annotated[
        list[Literal["email", "phone", "card", "national_id", "ip", "secret"]], BeforeValidator(as_list)
    ] = []


class Classifier(SourceStep):
    """A score from a Hugging Face model, or from the data."""

    model: Location | None = None
    label: str | None = None
    score: Template | None = None

    def models(self) -> list[str]:
        return [self.model] if self.model else []


class Unsafe(Classifier):
    words: Location | None = None
    max_words: Annotated[int, Field(ge=0)] = 2
    max_score: float = 0.5

    def files(self) -> list[str]:
        return [self.words] if self.words else []

    @model_validator(mode="after")
    def has_a_judge(self) -> Self:
        if not (self.words or self.model or self.score) or (self.model and self.score):
            raise ValueError("give 'words', and at most one of 'model' and 'score'")
        return self


class Quality(Classifier):
    min: float | None = None

    @model_validator(mode="after")
    def has_one_judge(self) -> Self:
        if bool(self.model) == bool(self.score):
            raise ValueError("give either 'model' or 'score'")
        return self


class Reliability(SourceStep):
    url: Template = "{url}"
    allow: Names | None = None
    block: Names = []
    block_file: Location | None = None

    def files(self) -> list[str]:
        return [self.block_file] if self.block_file else []

    @model_validator(mode="after")
    def has_a_list(self) -> Self:
        if not (self.allow or self.block or self.block_file):
            raise ValueError("give 'allow', 'block' or 'block_file'")
        return self


class ByQuality(SourceStep):
    score: Template = "{quality}"
    within: Template | None = None


class SampleByQuality(ByQuality):
    keep: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=100)] = [0, 0, 0, 0, 1]


class Upsample(ByQuality):
    factor: PositiveFloat
    drop_low: Share = 0.4
    max_repeats: Annotated[int, Field(ge=1, le=100)] = 7

    @model_validator(mode="after")
    def can_be_reached(self) -> Self:
        if self.factor > (most := self.max_repeats * (1 - self.drop_low)):
            raise ValueError(f"with these max_repeats and drop_low, factor can be {most:g} at most")
        return self


class VerifyMath(SourceStep):
    solution: Template = "{solution}"
    reference: Template = "{answer}"


class VerifyCode(SourceStep):
    code: Template | None = None
    tests: Template | None = None
    lint: bool = True
    time: Annotated[Seconds, Field(le=3600)] = 10
    memory: PositiveCount = 1 << 30
    output: PositiveCount = 1 << 20


class VerifyQa(SourceStep):
    answer: Template = "{answer}"
    evidence: Template = "{context}"


class VerifyTrace(SourceStep):
    trace: Template | None = None
    reference: Template | None = None
    min_tokens: Count = 16
    max_tokens: PositiveCount = 32_768
    max_loop: Share = 0.5
    tiers: tuple[PositiveCount, PositiveCount] = (1024, 4096)
    keep: Annotated[list[Literal["easy", "medium", "hard"]], BeforeValidator(as_list)] = ["easy", "medium", "hard"]


class Fim(SourceStep):
    share: Share = 0.5
    suffix_first: Share = 0.5
    tokens: tuple[str, str, str] = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")


class FlattenChat(SourceStep):
    messages: str = "messages"
    system: bool = True


class RenderQa(SourceStep):
    question: Template = "{question}"
    answer: Template = "{answer}"
    choices: str | None = None
    answer_is: Literal["letter", "index", "number", "text"] | None = None

    @model_validator(mode="after")
    def answers_are_not_guessed(self) -> Self:
        if bool(self.choices) != bool(self.answer_is):
            raise ValueError("with 'choices', set answer_is: letter, index (from 0), number (from 1) or text")
        return self


class Python(SourceStep):
    file: Location
    function: str
    options: dict[str, Any] = {}

    def files(self) -> list[str]:
        return [self.file]


STEPS: dict[str, type[SourceStep]] = {
    to_snake(kind.__name__): kind
    for kind in (
        *(Length, GzipRatio, Language, Repetition, Boilerplate, Templates, MaskPrivate, Unsafe, Reliability, Quality),
        *(Sample, SampleByQuality, Upsample, VerifyMath, VerifyCode, VerifyQa, VerifyTrace),
        *(JoinRepository, AggregationTasks, Fim, FlattenChat, RenderQa, Python),
    )
}
FILE_KEYS = {"file", "words", "block_file"}


def check_order(steps: list[SourceStep]) -> list[SourceStep]:
    for at, step in enumerate(steps):
        later = steps[at + 1 :]
        if isinstance(step, Fim) and any(not isinstance(one, Length | ByQuality) for one in later):
            raise ValueError("fim makes tokens, so only length, sample_by_quality and upsample may follow it")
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
