"""Python functions, by their signature, and by their structure whatever their names."""

import ast
import builtins
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

from data_prep.decontamination.items import Hit, Item
from data_prep.units import Units

HEADER = re.compile(r"^([ \t]*)def[ \t]+(\w+)[ \t]*\(((?:[^()]|\([^()]*\)){0,600})\)[^:\n]{0,200}:", re.MULTILINE)
LONGEST_FUNCTION = 6000
# Smaller functions, and shorter signatures, are written the same by everyone.
FEWEST_NODES = 45
FEWEST_WORDS = 5
KNOWN_NAMES = frozenset(dir(builtins))


def signature(header: re.Match[str]) -> str | None:
    listed = re.sub(r"\[[^=]*?\]+(?=\s*(?:,|=|$))", "", header[3])
    names = [header[2], *(found[0] for part in listed.split(",") if (found := re.search(r"\w+", part)))]
    words = [word.lower() for name in names for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name) if word != "self"]
    return " ".join(words) if sum(len(word) > 2 for word in words) >= FEWEST_WORDS else None


def function_at(text: str, header: re.Match[str]) -> tuple[ast.AST, int] | None:
    """The function's tree and its end. It runs to the next line that is indented no deeper."""
    body = text[header.end() : header.end() + LONGEST_FUNCTION]
    after = re.search(rf"\n(?![ \t]*(?:#|\r?\n)|{header[1]}[ \t])", body)
    end = header.end() + (after.start() if after else len(body))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(textwrap.dedent(text[header.start() : end].replace("\r\n", "\n"))).body[0], end
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def structure(function: ast.AST) -> str | None:
    """Names are numbered as they come. Docstrings, annotations and imports are left out."""
    names: dict[str, int] = {}
    shape, stack = [], [function]
    while stack:
        node = stack.pop()
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom | ast.expr_context):
            continue
        name = getattr(node, "id", None) or getattr(node, "arg", None) or getattr(node, "name", None)
        if name and not (
            isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and name in KNOWN_NAMES and name not in names
        ):
            name = names.setdefault(name, len(names))
        shape.append(
            (
                type(node).__name__,
                name,
                getattr(node, "attr", None),
                node.value if isinstance(node, ast.Constant) else None,
            )
        )
        hints = (getattr(node, "annotation", None), getattr(node, "returns", None))
        stack += reversed([child for child in ast.iter_child_nodes(node) if child not in hints])
    return repr(shape) if len(shape) >= FEWEST_NODES else None


def marks(text: str) -> Iterator[tuple[str, str, tuple[int, int]]]:
    for header in HEADER.finditer(text) if "def" in text else ():
        if words := signature(header):
            yield "signature", words, header.span()
        if (found := function_at(text, header)) and (shape := structure(found[0])):
            yield "structure", shape, (header.start(), found[1])


class CodeMatcher:
    def __init__(self, items: Sequence[Item]) -> None:
        found = [
            {mark for text in (item.question + item.answer, item.answer) for _, mark, _ in marks(text)}
            for item in items
        ]
        shared = Counter(mark for own in found for mark in own)
        # A helper that three items share belongs to none of them.
        self.items = {mark: number for number, own in enumerate(found) for mark in own if shared[mark] < 3}

    def find(self, texts: Sequence[str], _units: Units) -> Iterator[Hit]:
        for number, text in enumerate(texts) if self.items else ():
            for method, mark, span in marks(text):
                if mark in self.items:
                    yield Hit(number, self.items[mark], method, span)
