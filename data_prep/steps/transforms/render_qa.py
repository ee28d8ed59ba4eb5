"""The `render_qa` step: questions and answers in varied formats."""

import re
import string
from collections.abc import Iterable, Iterator

from data_prep.read.documents import Document, DocumentOrDrop, each_document, value_as_text
from data_prep.steps.transforms.structured import list_in
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.text_steps import RenderQa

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
    """Without the blank lines and stray spaces around it. An indent stays."""
    start = len(text) - len(text.lstrip())
    indent = re.split(r"[^ \t]", text[:start])[-1]
    return (text[start:] if indent == " " else indent + text[start:]).rstrip()


def choices_in(document: Document, name: str) -> list[str]:
    choices = list_in(document, name)
    if any(isinstance(choice, dict | list) for choice in choices):
        raise MidtrainError(f"{document.place}: each of '{name}' should be a text, and not a list or an object.")
    return [trimmed(value_as_text(choice) or "") for choice in choices]


def correct_choice(answer: str, choices: list[str], answer_is: str | None, place: str) -> int:
    # Choices may differ in case alone, as Co and CO do.
    if answer_is == "text" and answer in choices:
        return choices.index(answer)
    answer = answer.strip()
    names = {
        "letter": [*string.ascii_lowercase[: len(choices)]],
        "index": [str(at) for at in range(len(choices))],
        "number": [str(at + 1) for at in range(len(choices))],
    }.get(answer_is or "", [choice.strip().lower() for choice in choices])
    if answer.lower() not in names:
        raise MidtrainError(f"{place}: the answer {answer[:40]!r} is not the {answer_is} of a choice.")
    return names.index(answer.lower())


def render_qa(items: Iterable[DocumentOrDrop], rule: RenderQa, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    def render(document: Document) -> DocumentOrDrop:
        question, answer = (trimmed(document.fill(template) or "") for template in (rule.question, rule.answer))
        if not (question and answer):
            return document.dropped("empty", "the question or the answer is empty")
        chance = document.with_text(question + answer).chance("qa")
        unused = [name for name in ("choices", "options") if isinstance(document.fields.get(name), list)]
        if unused and not rule.choices and len(answer.strip()) == 1 and unused[0] not in rule.question:
            raise MidtrainError(
                f"{document.place}: it has a list '{unused[0]}'. Set render_qa's choices and answer_is."
            )
        if rule.choices:
            choices = choices_in(document, rule.choices)
            if not all(choices):
                return document.dropped("empty", "a choice is empty")
            if len(choices) > len(string.ascii_uppercase):
                return document.dropped("choices", f"{len(choices)} choices are more than there are letters")
            style = chance.choice(CHOICE_FORMATS)
            lines = [
                style.format(label=label, choice=one)
                for label, one in zip(string.ascii_uppercase, choices, strict=False)
            ]
            question, answer = (
                "\n".join([question, *lines]),
                lines[correct_choice(answer, choices, rule.answer_is, document.place)],
            )
        return document.with_text(chance.choice(QA_FORMATS).format(question=question, answer=answer))

    return each_document(render, items)
