"""The `render_qa` step: questions and answers in varied formats."""

import re
import string

from data_prep.read.documents import REDACTED, Document, DocumentOrDrop, dropped_as_redacted, value_as_text
from data_prep.read.formats.rows import BadRecord
from data_prep.steps.base import DocumentTransform
from data_prep.steps.transforms.structured import list_in
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import RenderQa

QA_FORMATS = (
    "Question: {question}\nAnswer: {answer}",
    "Q: {question}\nA: {answer}",
    "{question}\n{answer}",
    "{question}\n\nAnswer: {answer}",
    "### Question\n{question}\n\n### Answer\n{answer}",
    "Problem:\n{question}\n\nSolution:\n{answer}",
)
CHOICE_FORMATS = ("{label}. {choice}", "({label}) {choice}", "{label}) {choice}")


def trimmed(text: str) -> str:
    """The text without the blank lines and stray spaces around it. An indent stays."""
    start = len(text) - len(text.lstrip())
    indent = re.split(r"[^ \t]", text[:start])[-1]
    return (text[start:] if indent == " " else indent + text[start:]).rstrip()


def choices_in(document: Document, name: str) -> list[str]:
    """The choices that the field lists, as texts. A missing one is empty."""
    choices = list_in(document, name)
    if any(isinstance(choice, dict | list) for choice in choices):
        raise BadRecord(document.place, f"each of '{name}' should be a text, and not a list or an object.")
    return [trimmed(value_as_text(choice) or "") for choice in choices]


def correct_choice(answer: str, choices: list[str], answer_is: str | None, place: str) -> int:
    """The index of the choice that the answer names."""
    # Choices may differ in case alone, as Co and CO do.
    if answer_is == "text" and answer in choices:
        return choices.index(answer)
    if answer_is == "letter":
        names = list(string.ascii_lowercase[: len(choices)])
    elif answer_is == "index":
        names = [str(index) for index in range(len(choices))]
    elif answer_is == "number":
        names = [str(index + 1) for index in range(len(choices))]
    else:
        names = [choice.strip().lower() for choice in choices]
    answer = answer.strip()
    if answer.lower() not in names:
        raise BadRecord(place, f"the answer {answer[:40]!r} is not the {answer_is} of a choice.")
    return names.index(answer.lower())


class QaRenderer(DocumentTransform[RenderQa]):
    """Makes a document's text from its question, choices and answer, in a format drawn by their content."""

    config_type = RenderQa

    def process(self, document: Document) -> DocumentOrDrop:
        question = trimmed(document.fill(self.config.question) or "")
        answer = trimmed(document.fill(self.config.answer) or "")
        if not (question and answer):
            return document.dropped("empty", "the question or the answer is empty")
        if REDACTED in (question.strip(), answer.strip()):
            return dropped_as_redacted(document)
        rng = document.with_text(question + answer).rng("qa")
        if self.config.choices:
            choices = choices_in(document, self.config.choices)
            if not all(choices):
                return document.dropped("empty", "a choice is empty")
            if len(choices) > len(string.ascii_uppercase):
                return document.dropped("choices", f"{len(choices)} choices are more than there are letters")
            choice_format = rng.choice(CHOICE_FORMATS)
            labelled = zip(string.ascii_uppercase, choices, strict=False)
            lines = [choice_format.format(label=label, choice=choice) for label, choice in labelled]
            question = "\n".join([question, *lines])
            answer = lines[correct_choice(answer, choices, self.config.answer_is, document.place)]
        else:
            self._refuse_unused_choices(document, answer)
        return document.with_text(rng.choice(QA_FORMATS).format(question=question, answer=answer))

    def _refuse_unused_choices(self, document: Document, answer: str) -> None:
        """Raises if the answer looks like a choice's label, which would mean nothing without the choices."""
        lists = [name for name in ("choices", "options") if isinstance(document.fields.get(name), list)]
        if lists and len(answer.strip()) == 1 and lists[0] not in self.config.question:
            raise MidtrainError(f"{document.place}: it has a list '{lists[0]}'. Set render_qa's choices and answer_is.")
