"""Finding the prompt in a document's text, so that other responses to a held-out prompt can be kept out of training."""

import contextlib
import re

from data_prep.read.documents import EXCHANGES, Document, template_parts
from data_prep.steps.transforms.chat import ChatReader, filled_keys, join_texts, messages_of, role_of
from data_prep.text.normalize import unit_list
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import Source
from recipes.schema.steps.transforms import FlattenChat, RenderQa

NO_PROMPT = (0, 0)
"""The span of a document that has no prompt."""
PROMPT_END = "prompt_end"
"""The note of a preference pair that says how many characters precede its chosen response."""
USER_ROLES = ("user", "human", "prompter")
LONGEST_UNDECLARED_PROMPT = 100_000
"""How many characters of a text are searched for an answer's label."""
ANSWER_LABEL = re.compile(
    r"^[#*\s<|>]{0,8}(?:im_start\|>)?(?:assistant|answer|solution|response|output|gpt|答案?|解答?)[*|>\t ]*(?:[:：]|$)"
    r"|^A:|\[/INST\]|<think>",
    re.IGNORECASE | re.MULTILINE,
)
QUESTION_LABEL = re.compile(
    r"^[#*\s<|>]{0,8}(?:im_start\|>)?(?:user|human|question|problem|instruction|prompt|q|问题?)[*|>\t ]*(?:[:：]|$)"
    r"|\[INST\]",
    re.IGNORECASE | re.MULTILINE,
)
ANSWER_FIELD = re.compile(
    r"answer|solution|response|output|completion|reasoning|thinking|thought|rationale|explanation|(?<![a-z])cot(?![a-z])",
    re.IGNORECASE,
)
HEADING_FIELD = re.compile(
    r"(?<![a-z])(?:title|headline|heading|section|chapter|(?:file)?name|(?:file)?path|repo|url|author|date|id)\Z",
    re.IGNORECASE,
)
GREETING = re.compile(
    r"\W*(?:(?:hi|hello|hey|good (?:morning|afternoon|evening)|hola|bonjour|hallo|ciao|olá|привет)\b"
    r"|[你您]好|こんにちは)",
    re.IGNORECASE,
)
LONGEST_GREETING = 5
"""The most words in a message that counts as a mere greeting."""


def is_greeting(text: str) -> bool:
    return bool(GREETING.match(text)) and len(unit_list(text[:200])) <= LONGEST_GREETING


def first_request(document: Document, config: FlattenChat) -> str:
    """Returns the first user message that is more than a greeting, or else the first, as `flatten_chat` writes it."""
    greeting = ""
    for message in messages_of(document, config.messages):
        if not isinstance(message, dict) or role_of(filled_keys(message)) in USER_ROLES:
            text = join_texts(ChatReader(config, document.place).message(message))
            if not is_greeting(text):
                return text
            greeting = greeting or text
    return greeting


def answer_fields(fields: list[str]) -> list[str]:
    """Returns a template's answer fields: all from the first that is named like an answer, or else the last.

    A text that follows only headings, such as a title, answers nothing.
    """
    for index, name in enumerate(fields):
        if index > 0 and ANSWER_FIELD.search(name):
            return fields[index:]
    return [] if all(map(HEADING_FIELD.search, fields[:-1])) else fields[-1:]


def has_blank_response(document: Document, source: Source) -> bool:
    """Returns whether nothing follows the source's `prompt` but white space and the fixed words of its `text`."""
    response = document.text.removeprefix(document.fill(source.prompt) or "")
    fixed_words = "".join(literal for literal, _ in template_parts(source.text))
    return "".join(response.split()) in ("", "".join(fixed_words.split()))


class PromptFinder:
    """Finds a document's prompt from its source's templates and steps."""

    def __init__(self, source: Source) -> None:
        fields = [name for _, name in template_parts(source.template or "") if name]
        self.first_field = fields[0] if fields else None
        self.answer_fields = [] if source.prompt else answer_fields(fields)
        self.prompt_template = source.prompt
        self.has_pairs = source.shape == "pairs"
        self.has_turns = source.shape == "chats"
        self.chat: FlattenChat | None = None
        for step in source.steps:
            if isinstance(step, RenderQa):
                self.prompt_template = step.question
                self.answer_fields = []
            elif isinstance(step, FlattenChat):
                self.chat = step
                self.answer_fields = []

    @property
    def may_find(self) -> bool:
        """Whether the source declares any prompt."""
        return bool(self.has_pairs or self.has_turns or self.prompt_template or self.chat or self.answer_fields)

    def span(self, document: Document) -> tuple[int, int]:
        """Returns the characters at which the prompt starts and ends, or `NO_PROMPT` if a step has rewritten it."""
        if not self.may_find:
            return NO_PROMPT
        if self.has_turns:
            questions = [(start, end) for start, end, _, _ in document.notes[EXCHANGES] if start < end] or [NO_PROMPT]
            return next((span for span in questions if not is_greeting(document.text[slice(*span)])), questions[0])
        if self.has_pairs:
            return 0, document.notes[PROMPT_END]
        with contextlib.suppress(MidtrainError, ValueError):
            if self.answer_fields:
                return self._span_before_answer(document)
            if self.chat:
                prompt = first_request(document, self.chat).strip()
            else:
                prompt = (document.fill(self.prompt_template) or "").strip()
            start = document.text.index(prompt)
            return start, start + len(prompt)
        return NO_PROMPT

    def _span_before_answer(self, document: Document) -> tuple[int, int]:
        first, *answers = (document.fill(f"{{{name}}}") or "" for name in (self.first_field, *self.answer_fields))
        start = document.text.index(first)
        end = document.text.rindex(next(filter(str.strip, answers), ""))
        return (start, end) if start < end else NO_PROMPT


def labelled_prompt(text: str) -> tuple[int, int]:
    """Returns the span of a plain text before a label such as `Answer:`, and after any label such as `Question:`."""
    answer_label = ANSWER_LABEL.search(text, 1, LONGEST_UNDECLARED_PROMPT)
    if not answer_label:
        return NO_PROMPT
    end = answer_label.start()
    return max((label.end() for label in QUESTION_LABEL.finditer(text, 0, end)), default=0), end


def without_labels(prompt: str) -> str:
    """Returns a prompt without labels such as `User:`, since other sources label the same question otherwise."""
    return ANSWER_LABEL.sub("", QUESTION_LABEL.sub("", prompt)).strip()
