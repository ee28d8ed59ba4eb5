"""The reply in a model's output: what follows its thinking, without the marks of a model's own format."""

import json
import re

THINKING_START = re.compile(
    r"<\|begin_of_thought\|>|<(?:thinking|thought|reasoning|seed:think)>|\[THINK\]|◁think▷|<\|START_THINKING\|>"
    r"|<\|channel\|>analysis<\|message\|>|<start_working_out>"
)
THINKING_END = re.compile(
    r"<\|end_of_thought\|>|</(?:thinking|thought|reasoning|seed:think)>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>"
    r"|<\|channel\|>final<\|message\|>|assistantfinal|<end_working_out>"
)
CONTROL_TOKENS_AT_END = re.compile(r"(?:(?:<[|｜][\w▁]+[|｜]>\w*|</s>|<end_of_turn>|<eos>)\s*){1,4}\Z")
BOX_TOKENS = re.compile(r"<\|begin_of_box\|>(.*?)(<\|end_of_box\|>|\Z)", re.DOTALL)
SHORT_SOLUTION_TAG = re.compile(r"<solution>\s*([^<\s][^<\n]{0,40})\s*</solution>\Z", re.IGNORECASE)
ANSWER_THEN_THINKING = re.compile(r"\s*(<answer>[^<]*</answer>)\s*<think>((?:(?!</?think>).)*)</think>\s*", re.DOTALL)
JSON_START = re.compile(r"""^ *(?:```(?:json|python)?\s*)?(?=\{\s*(?P<quote>["']))""", re.MULTILINE)
JSON_ANSWER_KEY = re.compile(r"""["'](?:final[ _]?)?answer["'] *:""", re.IGNORECASE)
RIVAL_KEY = re.compile(
    r"(?!initial|first|original|previous|old|draft|wrong|incorrect|student|is|has)"
    r"(?:.*answer(?:\d+|corrected|revised)?|(?:correct|revised|updated|actual)\w*(?:value|result))"
)
"""A key, without its spaces and underscores, under which an object may give another answer."""
PYTHON_LITERAL = re.compile(r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|\b(?:True|False|None)\b""")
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


def as_json(literal: re.Match[str]) -> str:
    """A Python string or constant as JSON of the same length."""
    if literal[0].startswith("'"):
        return '"' + literal[0][1:-1].replace('"', "'") + '"'
    return {"True": "true", "False": "false", "None": "null"}.get(literal[0], literal[0])


def plain_key(key: str) -> str:
    return re.sub("[ _]", "", key.lower())


def corrections_in(fields: dict[str, object], answer: str) -> str:
    """What keys such as `corrected_answer` say, as prose. A value that equals the answer corrects nothing."""
    return "".join(
        f"\nCorrection under {key}.\nIt is {value}."
        for key, value in fields.items()
        if plain_key(key) not in ("answer", "finalanswer") and RIVAL_KEY.fullmatch(plain_key(key))
        if isinstance(value, str) and value not in ("", answer)
    )


def answer_in(fields: dict[str, object]) -> str | None:
    """A JSON object's answer with its unit. Empty if that is null or nested, and None if there is no such key."""
    by_key = {plain_key(key): value for key, value in fields.items()}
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
    """The reply with an `<answer>` tag for each JSON object or Python dict with an answer. Broken JSON stays open."""
    # Numbers stay as they are written.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    position = 0
    for _ in range(MAX_JSON_OBJECTS):
        if not (start := JSON_START.search(reply, position)) or not JSON_ANSWER_KEY.search(reply, start.end()):
            break
        source = reply[start.end() :]
        if start["quote"] == "'":
            source = PYTHON_LITERAL.sub(as_json, source)
        source = BACKSLASHES.sub(lambda match: match[1] or LONE_BACKSLASH, source)
        try:
            fields, end = decoder.raw_decode(source)
        except (ValueError, RecursionError):
            if start["quote"] == "'":
                # In code, a dict may hold variables.
                position = start.end() + 1
                continue
            return f"{reply[: start.start()]}<answer>"
        position = start.end() + 1
        if (answer := answer_in(fields)) is not None:
            rest = re.sub(r"\A\s*```(?!\w)", "", reply[start.end() + end :])
            tagged = f"<answer>{answer}</answer>{corrections_in(fields, answer)}".replace(LONE_BACKSLASH, "\\")
            reply = f"{reply[: start.start()]}{tagged}{rest}"
            position = len(reply) - len(rest)
    return reply


def reply_in(text: str) -> str:
    """What the text says after its thinking. Empty if the thinking never ends.

    Thinking that follows a tagged answer and ends the text is that answer's explanation.
    """
    text = with_think_tags(text)
    if answered := ANSWER_THEN_THINKING.fullmatch(CONTROL_TOKENS_AT_END.sub("", text)):
        return f"{answered[1]}\nExplanation: {answered[2].strip()}"
    reply = text.rpartition("</think>")[2]
    if "<think>" in reply:
        return ""
    reply = CONTROL_TOKENS_AT_END.sub("", BOX_TOKENS.sub(as_box, reply)).strip()
    return with_json_as_tags(SHORT_SOLUTION_TAG.sub(r"<answer>\1</answer>", reply))
