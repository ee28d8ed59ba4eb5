"""The configs of the source steps that rewrite a document, or make its text or tokens anew."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    model_validator,
)

from recipes.schema.base import Names, SourceStep, Template, as_list
from recipes.schema.units import PositiveCount, Share


class Fim(SourceStep):
    """Rearranges the tokens of some documents for fill-in-the-middle training."""

    REVISION = 1
    MAKES_TOKENS = True
    MB_PER_CPU_SECOND = 35

    share: Share = 0.5
    """The share of the documents that is rearranged for fill-in-the-middle."""
    suffix_first: Share = 0.5
    """The share of the rearranged documents whose suffix comes before the prefix (SPM order, not PSM)."""
    tokens: tuple[str, str, str] = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")
    """The tokenizer's sentinel tokens for the prefix, the middle and the suffix, in that order."""


class FlattenChat(SourceStep):
    """Makes a document's text from a list of chat messages, without roles or a chat template."""

    LATER_KEYS = frozenset({"keep", "ignore"})
    REVISION = 8
    MAKES_TEXT = True
    MB_PER_CPU_SECOND = 10

    messages: str = "messages"
    """The field of the record that holds the list of messages."""
    system: bool = True
    """Whether system and developer messages, and lists of tools, go into the text."""
    keep: Names = []
    """Further keys of a message, or fields beside the messages, whose values go into the text."""
    ignore: Names = []
    """Keys of a message, types of part, and fields beside the messages that are left out of the text."""


class RenderQa(SourceStep):
    """Makes a document's text from a question and its answer, in one of several formats."""

    REVISION = 2
    MAKES_TEXT = True
    MB_PER_CPU_SECOND = 15

    question: Template = "{question}"
    """A template for the question. The format may put a label such as `Q:` before it, and any choices follow it."""
    answer: Template = "{answer}"
    """A template for the answer. With `choices`, it names the right choice as `answer_is` says."""
    choices: str | None = None
    """The field of the record that lists the choices of a multiple-choice question."""
    answer_is: Literal["letter", "index", "number", "text"] | None = None
    """How `answer` names the right choice: by its `letter`, its `index` from 0, its `number` from 1, or its `text`."""

    @model_validator(mode="after")
    def answers_are_not_guessed(self) -> Self:
        if bool(self.choices) != bool(self.answer_is):
            raise ValueError("with 'choices', set answer_is: letter, index (from 0), number (from 1) or text")
        return self


class JoinRepository(SourceStep):
    """Joins the files of each code repository into one document, each file after those that it imports."""

    MB_PER_CPU_SECOND = 20

    repo: Template = "{repo}"
    """A template for the name of a file's repository. All files of one repository become one document."""
    path: Template = "{path}"
    """A template for a file's path within its repository, by which imports are resolved."""


class AggregationTasks(SourceStep):
    """Cuts a long document into passages, and adds to each questions whose answers need all of the passage."""

    REVISION = 1
    MB_PER_CPU_SECOND = 12

    section: Annotated[PositiveCount, Field(ge=64)] = 8192
    """The rough length of a passage, in tokens: a document is cut into as many passages as it has whole multiples of
    this. A shorter document passes unchanged."""
    counts: Annotated[int, Field(ge=0)] = 5
    """The most questions after each passage that ask how often a word occurs in it."""
    evidence: Annotated[int, Field(ge=0)] = 1
    """The most questions after each passage that ask to quote every occurrence of a word."""
    places: PositiveInt = 3
    """An `evidence` question is asked only about a word that occurs exactly this many times in its passage, at places
    that lie far apart."""


class MaskPrivate(SourceStep):
    """Replaces personal data and secrets by placeholders such as MASKED_EMAIL."""

    REVISION = 3
    MB_PER_CPU_SECOND = 50

    keep: Annotated[
        list[Literal["email", "phone", "card", "national_id", "ip", "secret"]], BeforeValidator(as_list)
    ] = []
    """The kinds of private data that are left unmasked."""


class Snippets(SourceStep):
    """Sets the fields `term`, a recurring word of the document, and `snippets`, excerpts around it."""

    MB_PER_CPU_SECOND = 50

    count: Annotated[int, Field(ge=2, le=64)] = 8
    """The number of excerpts, which are spread over the document. A document in which no word gives this many without
    overlap is dropped."""
    around: Annotated[int, Field(ge=1, le=500)] = 40
    """The number of words that an excerpt has on each side of the term."""
