"""The matcher for Python functions. It knows one by either of two fingerprints:

- its *signature*: the words in its name and in its parameters' names;
- its *structure*: its syntax tree, whatever its variables are called.
"""

import ast
import builtins
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.decontamination.templates import MIN_SHARING
from data_prep.text.normalize import NormalizedText

HEADER = re.compile(
    r"^(?P<indent>[ \t]*)def[ \t]+(?P<name>\w+)[ \t]*\((?P<parameters>(?:[^()]|\([^()]*\)){0,600})\)[^:\n]{0,200}:",
    re.MULTILINE,
)
"""A function's `def`, from the start of its line to its colon."""
DEF = re.compile(r"def[ \t]")
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
MAX_BODY_CHARACTERS = 6000
# Smaller functions, and shorter signatures, are written the same by everyone.
MIN_NODES = 45
MIN_SIGNATURE_WORDS = 5
BUILTIN_NAMES = frozenset(dir(builtins))


def words_in(name: str) -> list[str]:
    """The words of an identifier in snake case or camel case, in lower case."""
    return [word.lower() for word in WORD.findall(name) if word != "self"]


def signature(header: re.Match[str]) -> str | None:
    """The signature of a function, or None if it has too few words of three letters or more."""
    # The commas inside an annotation such as dict[str, int] separate no parameters.
    parameters = re.sub(r"\[[^=]*?\]+(?=\s*(?:,|=|$))", "", header["parameters"])
    names = [header["name"], *(name[0] for part in parameters.split(",") if (name := re.search(r"\w+", part)))]
    words = [word for name in names for word in words_in(name)]
    return " ".join(words) if sum(len(word) > 2 for word in words) >= MIN_SIGNATURE_WORDS else None


def function_end(text: str, header: re.Match[str]) -> int:
    """Where a function ends in the text: before the next line of code that is indented no deeper than its `def`."""
    body = text[header.end() : header.end() + MAX_BODY_CHARACTERS]
    dedent = re.search(rf"\n(?![ \t]*(?:#|\r?\n)|{header['indent']}[ \t])", body)
    return header.end() + (dedent.start() if dedent else len(body))


def parse_function(source: str) -> ast.AST | None:
    """The syntax tree of one function at any indent, or None if it does not parse."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(textwrap.dedent(source.replace("\r\n", "\n"))).body[0]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def structure(source: str) -> str | None:
    """The structure of one function, or None if it is too small or does not parse.

    It lists the tree's nodes depth first, without docstrings, annotations and imports. Each name but a builtin's is
    replaced by a number, in the order of first use.
    """
    function = parse_function(source)
    if function is None:
        return None
    number_by_name: dict[str, int] = {}
    nodes = []
    stack = [function]
    while stack:
        node = stack.pop()
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom | ast.expr_context):
            continue
        node_fields = vars(node)
        name = node_fields.get("id") or node_fields.get("arg") or node_fields.get("name")
        is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        is_builtin = is_read and name in BUILTIN_NAMES and name not in number_by_name
        if name and not is_builtin:
            name = number_by_name.setdefault(name, len(number_by_name))
        constant = node.value if isinstance(node, ast.Constant) else None
        nodes.append((type(node).__name__, name, node_fields.get("attr"), constant))
        annotations = (node_fields.get("annotation"), node_fields.get("returns"))
        stack += reversed([child for child in ast.iter_child_nodes(node) if child not in annotations])
    return repr(nodes) if len(nodes) >= MIN_NODES else None


def headers(text: str) -> Iterator[re.Match[str]]:
    """The matches of HEADER in a text. `HEADER.finditer` gives the same, but would try every line."""
    previous_end = 0
    for keyword in DEF.finditer(text):
        line_start = text.rfind("\n", max(keyword.start() - 200, 0), keyword.start()) + 1
        if line_start >= previous_end and (header := HEADER.match(text, line_start)):
            previous_end = header.end()
            yield header


def outline(codes: np.ndarray, header: re.Match[str]) -> int:
    """A function's outline (see `python_outline`). `codes` [characters] holds the code points of the header's text."""
    from data_prep.decontamination import python_outline

    body = codes[header.end() : header.end() + MAX_BODY_CHARACTERS]
    return python_outline.outline(body, len(header["indent"]), python_outline.KEYWORDS)


class CodeMatcher:
    """Finds the functions of benchmark items in texts."""

    def __init__(self, items: Sequence[BenchmarkItem]) -> None:
        # Two cheap tests, which spare working out the fingerprints of nearly all functions in a corpus.
        self.outlines: set[int] = set()
        self.possible_names: set[str] = {""}
        """Each signature's first word, its first two, and so on, without spaces."""
        # The question may hold the `def`, and the answer its body.
        fingerprints_by_item = [
            {*self._learn(item.question + item.answer, item), *self._learn(item.answer, item)} for item in items
        ]
        counts = Counter(fingerprint for fingerprints in fingerprints_by_item for fingerprint in fingerprints)
        # A helper that several items share belongs to none of them.
        self.item_by_fingerprint = {
            fingerprint: item_index
            for item_index, fingerprints in enumerate(fingerprints_by_item)
            for fingerprint in fingerprints
            if counts[fingerprint] < MIN_SHARING
        }

    def _learn(self, text: str, item: BenchmarkItem) -> Iterator[str]:
        """Yields the fingerprints of the functions in a text of an item, and lets them through the cheap tests."""
        for header in headers(text):
            if item.has_telling_signatures and (fingerprint := signature(header)):
                self.possible_names.update(accumulate(fingerprint.split()))
                yield fingerprint
            if fingerprint := structure(text[header.start() : function_end(text, header)]):
                self.outlines.add(outline(NormalizedText([text]).codes, header))
                yield fingerprint

    def _fingerprints(self, text: str, codes: np.ndarray) -> Iterator[tuple[str, str | None, tuple[int, int]]]:
        """The method, fingerprint and span of each function in a text that passes a cheap test."""
        for header in headers(text):
            if "".join(words_in(header["name"])) in self.possible_names:
                yield "signature", signature(header), header.span()
            if outline(codes, header) in self.outlines:
                end = function_end(text, header)
                yield "structure", structure(text[header.start() : end]), (header.start(), end)

    def find(self, texts: Sequence[str], normalized: NormalizedText) -> Iterator[Hit]:
        if not self.item_by_fingerprint:
            return
        for text_index, text in enumerate(texts):
            if "def" not in text:
                continue
            codes = normalized.codes[normalized.text_char_offsets[text_index] :][: len(text)]
            for method, fingerprint, span in self._fingerprints(text, codes):
                if fingerprint and fingerprint in self.item_by_fingerprint:
                    yield Hit(text_index, self.item_by_fingerprint[fingerprint], method, span)
