"""The configs of the source steps that choose which documents and lines stay, and how often."""

from abc import ABC
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import (
    Field,
    PositiveFloat,
    model_validator,
)

from recipes.schema.base import Location, Names, SourceStep, Template
from recipes.schema.steps.generation import Generate
from recipes.schema.steps.transforms import JoinRepository
from recipes.schema.units import Count, PositiveCount, Share


class Length(SourceStep):
    """Keeps documents whose length in tokens is in a range."""

    KEEPS_TOKENS = True
    MB_PER_CPU_SECOND = 500

    min: Count = 0
    """A document is kept only if it has more tokens than this, counting any BOS and its end-of-document token."""
    max: PositiveCount | None = None
    """A document is kept only if it has at most this many tokens, counted as for `min`. Default: no limit."""

    @model_validator(mode="after")
    def is_a_range(self) -> Self:
        if not (self.min or self.max) or (self.max and self.min >= self.max):
            raise ValueError("give min, max or both, with min below max")
        return self


class Sample(SourceStep):
    """Keeps a share of the documents, chosen by a hash of their text."""

    MB_PER_CPU_SECOND = 200

    share: Annotated[Share, Field(gt=0)]
    """The share of the documents to keep."""
    skip: Share = 0.0
    """The share of the documents to pass over before the kept share begins. `{share: 80%}` and
    `{skip: 80%, share: 20%}` have no document in common."""

    @model_validator(mode="after")
    def is_within_the_whole(self) -> Self:
        if self.skip + self.share > 1 + 1e-9:
            raise ValueError("skip and share come to over 100%")
        return self


class GzipRatio(SourceStep):
    """Drops the most and the least compressible documents of the source."""

    MB_PER_CPU_SECOND = 15

    drop_low: Share = 0.2
    """The share of the documents that is dropped as the most compressible by gzip."""
    drop_high: Share = 0.2
    """The share of the documents that is dropped as the least compressible by gzip."""

    @model_validator(mode="after")
    def leaves_something(self) -> Self:
        if self.drop_low + self.drop_high >= 1:
            raise ValueError("drop_low and drop_high leave nothing")
        return self


class Language(SourceStep):
    """Drops prose in other languages than the listed ones."""

    REVISION = 1
    MB_PER_CPU_SECOND = 10

    keep: Annotated[Names, Field(min_length=1)]
    """The languages to keep, as ISO 639 codes such as `en`."""
    confidence: Annotated[float, Field(ge=0, le=1)] = 0.9
    """A document is dropped if the probability that it is in none of the kept languages is at least this."""


class Repetition(SourceStep):
    """Drops documents that mostly repeat themselves."""

    MB_PER_CPU_SECOND = 80

    max_share: Share = 0.8
    """A document is dropped if more than this share of its word 10-grams occurred earlier in it."""


class Boilerplate(SourceStep):
    """Removes lines of prose that many documents of the source have."""

    MB_PER_CPU_SECOND = 35

    min_share: Share = 0.01
    """A line is removed only if at least this share of the source's documents has it."""
    min_documents: Annotated[int, Field(ge=2)] = 10
    """A line is removed only if at least this many of the source's documents have it."""


class Templates(SourceStep):
    """Thins out documents that differ only in their numbers and capitalized words."""

    MB_PER_CPU_SECOND = 80

    max_documents: PositiveCount = 1000
    """Documents that differ only in numbers and capitalized words form a group. About this many of each are kept."""


class Classifier(SourceStep, ABC):
    """What steps share that score each document, by a Hugging Face model or from a field of its record."""

    model: Location | None = None
    """The hub id or folder of a Hugging Face sequence classifier that scores each document."""
    label: str | None = None
    """The label of `model` whose probability is the score. A regression model needs none."""
    score: Template | None = None
    """A template for a number that the record already holds, such as `"{score}"`. It is the document's score, in place
    of `model`'s."""

    def models(self) -> list[str]:
        return [self.model] if self.model else []


class Unsafe(Classifier):
    """Drops documents that hold listed words, or that score too high."""

    REVISION = 1
    FILE_KEYS = ("words",)
    MB_PER_CPU_SECOND = 40

    words: Location | None = None
    """A file of unsafe words and phrases, one on each line. They are matched as whole words, ignoring case and
    punctuation. A document that holds more than `max_words` of them is dropped."""
    max_words: Annotated[int, Field(ge=0)] = 2
    """A document is dropped if it holds more than this many different entries of `words`."""
    max_score: float = 0.5
    """A document is dropped if its score, from `model` or `score`, is above this. A model scores a long
    document in windows, and the highest score counts."""

    @model_validator(mode="after")
    def has_a_judge(self) -> Self:
        if not (self.words or self.model or self.score) or (self.model and self.score):
            raise ValueError("give 'words', and at most one of 'model' and 'score'")
        return self


class Quality(Classifier):
    """Notes each document's score as `quality`, and drops those that score too low."""

    LATER_KEYS = frozenset({"whole"})
    MB_PER_CPU_SECOND = 200

    min: float | None = None
    """A document is dropped if its quality score is below this. Default: none is dropped."""
    whole: bool = False
    """Whether `model` reads all of a document, in windows whose scores are averaged by length. Otherwise it reads the
    first 512 tokens, for which the thresholds of published classifiers such as FineWeb-Edu's were set."""

    @model_validator(mode="after")
    def has_one_judge(self) -> Self:
        if bool(self.model) == bool(self.score):
            raise ValueError("give either 'model' or 'score'")
        if self.whole and not self.model:
            raise ValueError("'whole' says what 'model' reads, and there is no 'model'")
        return self


class Reliability(SourceStep):
    """Keeps or drops documents by the domain of their URL."""

    REVISION = 1
    FILE_KEYS = ("block_file",)
    READS_TEXT = False
    MB_PER_CPU_SECOND = 150

    url: Template = "{url}"
    """A template for the URL that a document came from."""
    allow: Names | None = None
    """If given, only documents from these domains and their subdomains are kept."""
    block: Names = []
    """Documents from these domains and their subdomains are dropped."""
    block_file: Location | None = None
    """A file of further domains to block, one on each line. It may be a hosts file."""

    @model_validator(mode="after")
    def has_a_list(self) -> Self:
        if not (self.allow or self.block or self.block_file):
            raise ValueError("give 'allow', 'block' or 'block_file'")
        return self


class ByQuality(SourceStep, ABC):
    """What steps share that sample documents by their rank in quality."""

    KEEPS_TOKENS = True
    MB_PER_CPU_SECOND = 50

    score: Template = "{quality}"
    """A template for the number that documents are ranked by. The default is what the `quality` step notes."""
    within: Template | None = None
    """A template for the group that a document is ranked in, such as its language. Default: the whole source."""


class SampleByQuality(ByQuality):
    """Keeps a given share of each quality bucket."""

    keep: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=100)] = [0, 0, 0, 0, 1]
    """The share that is kept of each quality bucket, from worst to best. The list's length is the number of buckets,
    which hold equal bytes of text."""


class Upsample(ByQuality):
    """Drops the lowest-scoring documents, and repeats the others more often the higher they rank, as OLMo 3 did."""

    factor: PositiveFloat
    """The expected bytes of text after upsampling, as a multiple of the bytes before this step dropped any."""
    drop_low: Share = 0.4
    """The share of the bytes of text that is dropped, from the lowest score up, in each group of `within`."""
    max_repeats: Annotated[int, Field(ge=1, le=100)] = 7
    """The most copies of a document in the best of the 20 quality buckets."""

    @model_validator(mode="after")
    def can_be_reached(self) -> Self:
        largest_factor = self.max_repeats * (1 - self.drop_low)
        if self.factor > largest_factor:
            raise ValueError(f"with these max_repeats and drop_low, factor can be {largest_factor:g} at most")
        return self

    def check_position(self, later: Sequence[SourceStep]) -> None:
        later_types = {type(step) for step in later}
        if Generate in later_types:
            raise ValueError("upsample must come after generate. For several replies to a document, set its 'samples'")
        if later_types & {JoinRepository, Upsample}:
            raise ValueError("upsample must come once, and after join_repository")
