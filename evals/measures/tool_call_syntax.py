"""Finding the tool calls in a model's reply: in JSON, in Python's syntax, or either within tags. Nothing is run."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from data_prep.read.tool_call_items import ToolCall

ARGUMENT_KEYS = ("arguments", "parameters", "args")
THINKING = re.compile(r"\A.*</think>|<think>.*", re.DOTALL)
"""Reasoning may try calls out. A template may have opened it in the prompt, and it may never end."""
CALL_START = re.compile(
    r"<function=(?P<tagged>[\w.-]+)>\s*(?=\{)|(?<![\w.])(?P<name>[^\W\d][\w.-]*)(?=[({])|(?=\{)",
)
"""It ends before the bracket that opens a call's arguments, or a JSON object that may be a whole call."""
BRACKET_OR_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[(\[{}\])]""", re.DOTALL)
BETWEEN_CALLS = re.compile(r"(?:[\s,;\[\]]|```\w*|</?[\w|]+>)*")
UNREADABLE = (SyntaxError, TypeError, ValueError, RecursionError, MemoryError)


def closing_of(text: str, start: int) -> int | None:
    """Returns the index after the bracket that closes the one at `start`, or None if none does."""
    depth = 0
    for match in BRACKET_OR_STRING.finditer(text, start):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if not depth:
            return match.end()
    return None


def parse_python(source: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source, mode="eval").body


def value_of(node: ast.expr) -> Any:
    """Returns a literal's value. Anything else, such as a variable or a sum, stands for its own text."""
    match node:
        case ast.List(items):
            return list(map(value_of, items))
        case ast.Tuple(items):
            return tuple(map(value_of, items))
        case ast.Dict(keys, values) if all(keys):
            return {value_of(key): value_of(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Constant() | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant()):
            return ast.literal_eval(node)
    return ast.unparse(node)


def object_in(source: str) -> dict[str, Any] | None:
    """Returns the object that a text spells in JSON or as Python prints it, or None if it spells none."""
    for read in (json.loads, lambda text: value_of(parse_python(text))):
        try:
            value = read(source.strip())
        except UNREADABLE:
            continue
        return value if isinstance(value, dict) else None
    return None


def arguments_in(bracketed: str) -> dict[str, Any] | None:
    """Returns the arguments in `{"a": 1}`, `({"a": 1})` or `(a=1)`. None if any has no name, or a name stands twice."""
    if bracketed.startswith("{"):
        return object_in(bracketed)
    if bracketed[1:].lstrip().startswith("{"):
        return object_in(bracketed[1:-1])
    # A parameter may be named like one of Python's keywords, such as `from`, so each is parsed under a longer name.
    renamed = re.sub(
        rf"{BRACKET_OR_STRING.pattern}|(?<![\w.])(\w+)(?=\s*=(?!=))",
        lambda match: f"{match[1]}_" if match[1] else match[0],
        bracketed,
        flags=re.DOTALL,
    )
    try:
        call = parse_python(f"tool{renamed}")
        if not isinstance(call, ast.Call) or call.args:
            return None
        arguments = {keyword.arg[:-1]: value_of(keyword.value) for keyword in call.keywords if keyword.arg}
    except UNREADABLE:
        return None
    return arguments if len(arguments) == len(call.keywords) else None


def calls_in_object(value: Any) -> Iterator[ToolCall]:
    """Yields the call that an object such as `{"name": ..., "arguments": ...}` is, or those that it wraps."""
    if not isinstance(value, dict):
        return
    if isinstance(value.get("tool_calls"), list):
        for inner in value["tool_calls"]:
            yield from calls_in_object(inner)
    elif isinstance(value.get("function"), dict):
        yield from calls_in_object(value["function"])
    # One with a description is a tool's definition, which a model may repeat.
    elif isinstance(value.get("name"), str) and "description" not in value and value.keys() & ARGUMENT_KEYS:
        arguments = next(value[key] for key in ARGUMENT_KEYS if key in value)
        arguments = object_in(arguments) if isinstance(arguments, str) else arguments
        yield ToolCall(value["name"], arguments if isinstance(arguments, dict) else None)


def find_calls(reply: str, tool_names: Collection[str], runs_on: bool = False) -> list[ToolCall]:
    """Returns the calls in a reply. One of a tool on offer counts even if its arguments cannot be read.

    If the reply `runs_on`, as a base model's does into the tool's result and beyond, only its first unbroken series of
    calls counts.
    """
    text = THINKING.sub("", reply)
    calls: list[ToolCall] = []
    position = last_end = 0
    while match := CALL_START.search(text, position):
        if runs_on and calls and not BETWEEN_CALLS.fullmatch(text, last_end, match.start()):
            break
        start = match.end()
        end = closing_of(text, start)
        bracketed = text[start:end] if end else ""
        if name := match["tagged"] or match["name"]:
            arguments = arguments_in(bracketed) if end else None
            # Prose has brackets too, as in "f(x)" or "item(s)".
            found = [ToolCall(name, arguments)] if arguments or name in tool_names else []
        else:
            found = list(calls_in_object(object_in(bracketed)))
        position = end if end and (found or not name) else start + 1
        if found:
            calls += found
            last_end = position
    return calls
