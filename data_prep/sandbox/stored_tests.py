"""Tests as data sets store them: as Python, in code fences, or as the text of a list of statements."""

import ast
import json
import re
import textwrap

from data_prep.sandbox.instrumented_tests import UNREADABLE, parse_quietly

FENCED = re.compile(r"^ *```+ *(\w*) *\r?\n(.*?)(?:^ *```+ *\r?$|\Z)", re.MULTILINE | re.DOTALL)
"""As in Markdown, a fence that never closes runs to the end."""
PYTHON = re.compile(r"(?:py(?:thon|test)?3?|json)?", re.IGNORECASE)
STATEMENT = re.compile(r"^\s*(?:assert\b|def \w+\(|import \w+\s*$|[\w.]+\(.*\)\s*$|\w+ = |```)", re.MULTILINE)
"""Outside of the fences, text with such a line is code, and any other is prose."""


def unfenced(text: str) -> str:
    """The Python in the text's code fences, with any code that stands between them."""
    pieces = FENCED.split(text)
    sources = []
    for outside, language, inside in zip(pieces[::3], [*pieces[1::3], ""], [*pieces[2::3], ""], strict=True):
        if STATEMENT.search(outside):
            sources.append(outside)
        if PYTHON.fullmatch(language) or re.search(r"^\s*assert\b", inside, re.MULTILINE):
            sources.append(textwrap.dedent(inside))
    return "\n".join(sources)


def last_python_block(text: str) -> str | None:
    """The code in the last of the text's fences that hold Python, which is where a reply puts its program."""
    blocks = [code for language, code in FENCED.findall(text) if PYTHON.fullmatch(language)]
    return blocks[-1] if blocks else None


def listed_tests(statement: ast.stmt, text: str) -> list[str]:
    """The strings of a statement that is only a list of them. Empty for any other statement."""
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.List):
        return []
    try:
        # JSON and Python differ in some escapes.
        items = json.loads(ast.get_source_segment(text, statement) or "")
    except json.JSONDecodeError:
        items = [getattr(item, "value", None) for item in statement.value.elts]
    return items if all(isinstance(item, str) for item in items) else []


def as_source(tests: str) -> str:
    """The tests as Python source. Text that is Python already, or is none of these forms, stays as it is."""
    try:
        statements = parse_quietly(tests).body
    except UNREADABLE:
        source = unfenced(tests) if FENCED.search(tests) else tests
        return as_source(source) if len(source) < len(tests) else tests
    match statements:
        case [ast.Expr(ast.Constant(str(quoted)))]:
            return as_source(quoted)
    lines = re.split(r"\r\n?|\n", tests)
    lists = [(statement, items) for statement in statements if (items := listed_tests(statement, tests))]
    for statement, items in reversed(lists):
        span = slice(statement.lineno - 1, statement.end_lineno)
        # Another statement on the list's lines must not be lost.
        if "\n".join(lines[span]).strip() == ast.get_source_segment("\n".join(lines), statement):
            lines[span] = map(as_source, items)
    return "\n".join(lines) if lists else tests
