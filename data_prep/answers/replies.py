"""The reply in a model's output: what follows its thinking, without the marks of a model's own format."""

import json
import re

THINKING_START = re.compile(
    r"<\|begin_of_thought\|>|<(?:thinking|thought|reasoning|seed:think)>|\[THINK\]|◁think▷|<\|START_THINKING\|>"
    r"|<\|channel\|>analysis<\|message\|>"
)
THINKING_END = re.compile(
    r"<\|end_of_thought\|>|</(?:thinking|thought|reasoning|seed:think)>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>"
    r"|<\|channel\|>final<\|message\|>|assistantfinal"
)
CONTROL_TOKENS_AT_END = re.compile(r"(?:(?:<[|｜][\w▁]+[|｜]>\w*|</s>|<end_of_turn>|<eos>)\s*){1,4}\Z")
BOX_TOKENS = re.compile(r"<\|begin_of_box\|>(.*?)(<\|end_of_box\|>|\Z)", re.DOTALL)
JSON_START = re.compile(r'^ *(?:```(?:json)?\s*)?(?=\{\s*")', re.MULTILINE)
JSON_ANSWER_KEY = re.compile(r'"(?:final[ _]?)?answer" *:', re.IGNORECASE)
BACKSLASHES = re.compile(r'(\\\\)|\\(?=frac|boxed|begin|text|times|theta|right|[^"/bfnrtu])')
LONE_BACKSLASH = "\ue002"
"""Stands, while JSON is parsed, for a backslash of LaTeX that the model did not double."""
MAX_JSON_OBJECTS = 20


def with_think_tags(text: str) -> str:
    """The text with `<think>` and `</think>` for their other spellings."""
    return THINKING_START.sub("<think>", THINKING_END.sub("</think>", text))


def as_box(tokens: re.Match[str]) -> str:
    """GLM's box as LaTeX's. One that is cut off stays open."""
    if "\\boxed" in tokens[1]:
        return tokens[1]
    return "\\boxed{" + tokens[1].strip().strip("$") + ("}" if tokens[2] else "")


def answer_in(fields: dict[str, object]) -> str | None:
    """A JSON object's answer with its unit. Empty if that is null or nested, and None if there is no such key."""
    by_key = {re.sub("[ _]", "", key.lower()): value for key, value in fields.items()}
    if not (key := next((key for key in ("finalanswer", "answer") if key in by_key), None)):
        return None
    unit = by_key.get("unit") or by_key.get("units") or ""
    match by_key[key]:
        case str() | bool() as value:
            return f"{value} {unit}".strip()
        case list() as values if all(isinstance(value, str) for value in values):
            return ", ".join(values)
    return ""


def with_json_as_tags(reply: str) -> str:
    """The reply with an `<answer>` tag for each JSON object that has an answer. One that is broken stays open."""
    # Numbers stay as they are written.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    position = 0
    for _ in range(MAX_JSON_OBJECTS):
        if not (start := JSON_START.search(reply, position)) or not JSON_ANSWER_KEY.search(reply, start.end()):
            break
        source = BACKSLASHES.sub(lambda match: match[1] or LONE_BACKSLASH, reply[start.end() :])
        try:
            fields, end = decoder.raw_decode(source)
        except (ValueError, RecursionError):
            return f"{reply[: start.start()]}<answer>"
        position = start.end() + 1
        if (answer := answer_in(fields)) is not None:
            rest = re.sub(r"\A\s*```(?!\w)", "", reply[start.end() + end :])
            reply = f"{reply[: start.start()]}<answer>{answer.replace(LONE_BACKSLASH, '\\')}</answer>{rest}"
            position = len(reply) - len(rest)
    return reply


def reply_in(text: str) -> str:
    """What the text says after its thinking. Empty if the thinking never ends."""
    reply = with_think_tags(text).rpartition("</think>")[2]
    if "<think>" in reply:
        return ""
    return with_json_as_tags(CONTROL_TOKENS_AT_END.sub("", BOX_TOKENS.sub(as_box, reply)).strip())
