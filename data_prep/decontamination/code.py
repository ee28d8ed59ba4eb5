"""Python functions, by their signature, and by their structure whatever their names."""

import ast
import builtins
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.text.normalize import NormalizedText

HEADER = re.compile(r"^([ \t]*)def[ \t]+(\w+)[ \t]*\(((?:[^()]|\([^()]*\)){0,600})\)[^:\n]{0,200}:", re.MULTILINE)
LONGEST_FUNCTION = 6000
# Smaller functions, and shorter signatures, are written the same by everyone.
FEWEST_NODES = 45
FEWEST_WORDS = 5
KNOWN_NAMES = frozenset(dir(builtins))
DEF, WORD = re.compile(r"def[ \t]"), re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
Mark = tuple[str, str, tuple[int, int]]


def spelled(word: str) -> int:
    """As the outline's kernel reads a word."""
    return reduce(lambda total, letter: (total * 131 + ord(letter)) & 0xFFFFFFFFFF, word, 0)


# Each with what it counts as: `elif` is an `if` after an `else`.
KEYWORDS = np.array(
    [
        (spelled(word), spelled(word.removeprefix("el")) * 1009)
        for word in ("for", "while", "return", "if", "elif", "in", "and", "or", "not", "lambda")
    ]
)


def words_in(name: str) -> list[str]:
    return [word.lower() for word in WORD.findall(name) if word != "self"]


def signature(header: re.Match[str]) -> str | None:
    listed = re.sub(r"\[[^=]*?\]+(?=\s*(?:,|=|$))", "", header[3])
    names = [header[2], *(found[0] for part in listed.split(",") if (found := re.search(r"\w+", part)))]
    words = [word for name in names for word in words_in(name)]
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


def headers(text: str) -> Iterator[re.Match[str]]:
    """The same as HEADER.finditer, which would try every line."""
    end = 0
    for found in DEF.finditer(text):
        line = text.rfind("\n", max(found.start() - 200, 0), found.start()) + 1
        if line >= end and (header := HEADER.match(text, line)):
            end = header.end()
            yield header


def outline(codes: np.ndarray, header: re.Match[str]) -> int:
    """Equal for functions of equal structure, and far cheaper to find."""
    from data_prep.text import kernels

    return kernels.outline(codes[header.end() : header.end() + LONGEST_FUNCTION], len(header[1]), KEYWORDS)


def signature_mark(header: re.Match[str]) -> Iterator[Mark]:
    if words := signature(header):
        yield "signature", words, header.span()


def structure_mark(text: str, header: re.Match[str]) -> Iterator[Mark]:
    if (found := function_at(text, header)) and (shape := structure(found[0])):
        yield "structure", shape, (header.start(), found[1])


class CodeMatcher:
    def __init__(self, items: Sequence[BenchmarkItem]) -> None:
        self.outlines: set[int] = set()
        self.openings: set[str] = {""}
        found = [{*self._learn(item.question + item.answer, item), *self._learn(item.answer, item)} for item in items]
        shared = Counter(mark for own in found for mark in own)
        # A helper that three items share belongs to none of them.
        self.items = {mark: number for number, own in enumerate(found) for mark in own if shared[mark] < 3}

    def _learn(self, text: str, item: BenchmarkItem) -> Iterator[str]:
        for header in headers(text):
            for _, words, _ in signature_mark(header) if item.has_telling_signatures else ():
                self.openings.update(accumulate(words.split()))
                yield words
            for _, shape, _ in structure_mark(text, header):
                self.outlines.add(outline(NormalizedText([text]).codes, header))
                yield shape

    def _marks(self, text: str, codes: np.ndarray) -> Iterator[Mark]:
        """Only where a look at the name, or at the outline, leaves a match possible."""
        for header in headers(text):
            if "".join(words_in(header[2])) in self.openings:
                yield from signature_mark(header)
            if outline(codes, header) in self.outlines:
                yield from structure_mark(text, header)

    def find(self, texts: Sequence[str], units: NormalizedText) -> Iterator[Hit]:
        for number, text in enumerate(texts) if self.items else ():
            if "def" in text:
                for method, mark, span in self._marks(text, units.codes[units.text_places[number] :][: len(text)]):
                    if mark in self.items:
                        yield Hit(number, self.items[mark], method, span)
