"""Finding the part of a document's text that is its prompt, so that other answers to it can be recognized."""

import contextlib
import re

from data_prep.read.documents import Document, template_parts
from data_prep.steps.transforms.chat import ChatReader, filled_keys, joined, messages_of, role_of
from data_prep.text.normalize import unit_list
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import Source
from recipes.schema.text_steps import FlattenChat, RenderQa

NO_PROMPT = (0, 0)
USER_ROLES = ("user", "human", "prompter")
LONGEST_UNDECLARED_PROMPT = 100_000
"""Characters."""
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
"""Words."""


def is_greeting(text: str) -> bool:
    return bool(GREETING.match(text)) and len(unit_list(text[:200])) <= LONGEST_GREETING


def first_request(document: Document, rule: FlattenChat) -> str:
    """The first user message that is more than a greeting, or else the first, as `flatten_chat` writes it."""
    greeting = ""
    for message in messages_of(document, rule.messages):
        if not isinstance(message, dict) or role_of(filled_keys(message)) in USER_ROLES:
            if not is_greeting(text := joined(ChatReader(rule, document.place).message(message))):
                return text
            greeting = greeting or text
    return greeting


def answer_fields(fields: list[str]) -> list[str]:
    """From the first that is named like an answer, or else the last. A text under a heading answers nothing."""
    if named := next(filter(ANSWER_FIELD.search, fields[1:]), None):
        return fields[fields.index(named, 1) :]
    return [] if all(map(HEADING_FIELD.search, fields[:-1])) else fields[-1:]


class PromptFinder:
    """Where the source's definition puts the prompt."""

    def __init__(self, source: Source) -> None:
        self.template = source.prompt
        self.chat: FlattenChat | None = None
        fields = [name for _, name in template_parts(source.template or "") if name]
        self.answer_fields = [] if source.prompt else answer_fields(fields)
        self.first_field = fields[0] if fields else None
        for step in source.steps:
            if isinstance(step, RenderQa):
                self.template, self.answer_fields = step.question, []
            elif isinstance(step, FlattenChat):
                self.chat, self.answer_fields = step, []

    def span(self, document: Document) -> tuple[int, int]:
        """In characters. A step may have rewritten the text, and then there is none."""
        if not (self.template or self.chat or self.answer_fields):
            return NO_PROMPT
        with contextlib.suppress(MidtrainError, ValueError):
            if self.answer_fields:
                first, *answers = (
                    document.fill(f"{{{name}}}") or "" for name in (self.first_field, *self.answer_fields)
                )
                answer = next(filter(str.strip, answers), "")
                start, end = document.text.index(first), document.text.rindex(answer)
                return (start, end) if start < end else NO_PROMPT
            if self.chat:
                prompt = first_request(document, self.chat).strip()
            else:
                prompt = (document.fill(self.template) or "").strip()
            return (start := document.text.index(prompt)), start + len(prompt)
        return NO_PROMPT


def labelled_prompt(text: str) -> tuple[int, int]:
    """In a text that came whole: what stands before a label such as `Answer:`, and after any such as `Question:`."""
    if not (answer := ANSWER_LABEL.search(text, 1, LONGEST_UNDECLARED_PROMPT)):
        return NO_PROMPT
    return max((label.end() for label in QUESTION_LABEL.finditer(text, 0, answer.start())), default=0), answer.start()


def without_labels(prompt: str) -> str:
    """Another source will have other labels around the same question."""
    return ANSWER_LABEL.sub("", QUESTION_LABEL.sub("", prompt)).strip()
