"""Steps that rewrite a document: fill-in-the-middle, chats as plain text, and questions in varied formats."""

import json
import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from data_prep.documents import Document, Item, each_document, fill, reach
from data_prep.tokenizer import Tokenizer
from recipes.errors import MidtrainError
from recipes.source_steps import Fim, FlattenChat, RenderQa

CHAT_TOKENS = re.compile(
    r"<\|im_start\|>(?:system|user|assistant|tool)?\n?|<\|start_header_id\|>\w*<\|end_header_id\|>"
    r"|<\|(?:im_end|eot_id|endoftext|end|system|user|assistant|begin_of_text)\|>|\[/?INST\]|<</?SYS>>"
    r"|<start_of_turn>(?:user|model)?\n?|<end_of_turn>"
)
QA_FORMATS = (
    "Question: {question}\nAnswer: {answer}",
    "Q: {question}\nA: {answer}",
    "{question}\n{answer}",
    "{question}\n\nAnswer: {answer}",
    "### Question\n{question}\n\n### Answer\n{answer}",
    "Problem:\n{question}\n\nSolution:\n{answer}",
)
CHOICE_FORMATS = ("{label}. {choice}", "({label}) {choice}", "{label}) {choice}")


def fill_in_the_middle(items: Iterable[Item], rule: Fim, tokenizer: Tokenizer) -> Iterator[Item]:
    """Only the tokens change. The text stays whole, for dedup and decontamination."""
    sentinels = [tokenizer.codec.token_id(token) for token in rule.tokens]
    if None in sentinels:
        raise MidtrainError(
            f"fim: the tokenizer has no token {rule.tokens[sentinels.index(None)]!r}. "
            "Set 'tokens' to three that it has, for the prefix, the middle and the suffix."
        )

    def rearrange(document: Document) -> Item:
        chance, text = document.chance("fim"), document.text
        if chance.random() >= rule.share:
            return document
        start, end = sorted(chance.randint(0, len(text)) for _ in range(2))
        pieces = tokenizer.codec.encode([text[:start], text[start:end], text[end:]])
        prefix, middle, suffix = ([sentinel or 0, *ids] for sentinel, ids in zip(sentinels, pieces, strict=True))
        given = suffix + prefix if chance.random() < rule.suffix_first else prefix + suffix
        return replace(document, ids=np.array([*tokenizer.opening, *given, *middle, tokenizer.eod]))

    return each_document(rearrange, items)


def list_in(document: Document, name: str) -> list[Any]:
    """CSV files and some Parquet files hold a list as JSON text."""
    value = reach(document.fields, name.strip("{}"), document.place) or []
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, list):
        raise MidtrainError(f"{document.place}: '{name}' should be a list.")
    return value


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def call_as_text(call: dict[str, Any]) -> str:
    call = call.get("function") or call
    arguments = call.get("arguments", call.get("input", {}))
    return f"{call.get('name', '')}({as_json(arguments)})"


def content_as_text(content: Any) -> Iterator[str]:
    if isinstance(content, list):
        for part in content:
            yield from content_as_text(part)
    elif isinstance(content, dict) and "type" in content:
        is_call = content["type"] in ("tool_use", "function_call")
        yield from (
            [call_as_text(content)]
            if is_call
            else content_as_text([content.get(key) for key in ("thinking", "text", "content")])
        )
    elif content is not None:
        yield as_json(content)


def turn_as_text(turn: Any, rule: FlattenChat, place: str) -> Iterator[str]:
    if not isinstance(turn, dict):
        yield from content_as_text(turn)
    elif not turn.keys() & {"content", "value", "text", "tool_calls", "function_call"}:
        raise MidtrainError(f"{place}: a message has no 'content', 'value' or 'text'. It has: {', '.join(turn)}.")
    elif rule.system or str(turn.get("role", turn.get("from"))).lower() != "system":
        yield from content_as_text([turn.get(key) for key in ("reasoning_content", "content", "value", "text")])
        yield from map(call_as_text, filter(None, [*(turn.get("tool_calls") or ()), turn.get("function_call")]))


def flatten_chats(items: Iterable[Item], rule: FlattenChat, _tokenizer: Tokenizer) -> Iterator[Item]:
    def flatten(document: Document) -> Item:
        parts = (part for turn in list_in(document, rule.messages) for part in turn_as_text(turn, rule, document.place))
        joined = "\n\n".join(filter(None, (CHAT_TOKENS.sub("", part).strip() for part in parts)))
        text = fill("{chat}", {"chat": joined}, document.place)
        return document.with_text(text) if text else document.dropped("empty", "no message has text")

    return each_document(flatten, items)


def correct_choice(answer: str, choices: list[str], answer_is: str | None, place: str) -> int:
    names = {
        "letter": [*string.ascii_lowercase[: len(choices)]],
        "index": [str(at) for at in range(len(choices))],
        "number": [str(at + 1) for at in range(len(choices))],
    }.get(answer_is or "", [choice.lower() for choice in choices])
    if answer.lower() not in names:
        raise MidtrainError(f"{place}: the answer {answer[:40]!r} is not the {answer_is} of a choice.")
    return names.index(answer.lower())


def render_qa(items: Iterable[Item], rule: RenderQa, _tokenizer: Tokenizer) -> Iterator[Item]:
    def render(document: Document) -> Item:
        question, answer = ((document.fill(template) or "").strip() for template in (rule.question, rule.answer))
        if not (question and answer):
            return document.dropped("empty", "the question or the answer is empty")
        chance = document.with_text(question + answer).chance("qa")
        unused = [name for name in ("choices", "options") if isinstance(document.fields.get(name), list)]
        if unused and not rule.choices and len(answer) == 1 and unused[0] not in rule.question:
            raise MidtrainError(
                f"{document.place}: it has a list '{unused[0]}'. Set render_qa's choices and answer_is."
            )
        if rule.choices:
            choices = [str(choice).strip() for choice in list_in(document, rule.choices)]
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
