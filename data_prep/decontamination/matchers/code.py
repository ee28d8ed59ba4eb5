"""The matcher for Python functions. It knows one by either of two fingerprints:

- its *signature*: the words in its name and in its parameters' names;
- its *structure*: its syntax tree, whatever its variables are called.
"""

import ast
import builtins
import re
import textwrap
import warnings
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.counting import count_holders, text_hash
from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.decontamination.matchers.scanned_texts import ScannedTexts
from data_prep.decontamination.storage import append, map_array
from data_prep.decontamination.templates import MIN_SHARING
from data_prep.text.utf8 import Utf8Texts

HEADER = re.compile(
    r"^(?P<indent>[ \t]*)def[ \t]+(?P<name>\w+)[ \t]*\((?P<parameters>(?:[^()]|\([^()]*\)){0,600})\)[^:\n]{0,200}:",
    re.MULTILINE,
)
"""A function's `def`, from the start of its line to its colon."""
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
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
    from data_prep.decontamination.matchers.python_outline import MAX_BODY_CHARACTERS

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


class Function(NamedTuple):
    """A row of `python_outline.functions`: what may be a function in a batch of texts."""

    text_index: int
    line_start: int
    """In bytes of its text."""
    opening_hash: int
    outline: int

    def header(self, batch: Utf8Texts) -> re.Match[str] | None:
        """Its match of HEADER, in a string that starts with it and is long enough to hold its body."""
        from data_prep.decontamination.matchers.python_outline import MAX_FUNCTION_BYTES

        text = batch.data[batch.offsets[self.text_index] : batch.offsets[self.text_index + 1]]
        return HEADER.match(str(text[self.line_start :][: 2 * MAX_FUNCTION_BYTES].data, "utf-8", "ignore"))


def functions_in(batch: Utf8Texts) -> np.ndarray:
    """[functions, 4]: the fields of each `Function`."""
    from data_prep.decontamination.matchers import python_outline

    return python_outline.functions(batch.data, batch.offsets)


def source_of(header: re.Match[str]) -> str:
    return header.string[header.start() : function_end(header.string, header)]


@dataclass
class FunctionRows:
    """The fingerprints of some items' functions, and what two cheap tests let through.

    The tests spare working out the fingerprints of nearly all functions in a corpus.
    """

    fingerprints: list[int] = field(default_factory=list)
    items: list[int] = field(default_factory=list)
    """The index of each fingerprint's item."""
    outlines: list[int] = field(default_factory=list)
    openings: list[int] = field(default_factory=list)
    """The hash of each signature's first word, its first two, and so on."""

    def add(self, index: int, item: BenchmarkItem) -> None:
        if "def" in item.question or "def" in item.answer:
            for fingerprint in sorted(set(self._learn(item))):
                self.fingerprints.append(text_hash(fingerprint))
                self.items.append(index)

    def _learn(self, item: BenchmarkItem) -> Iterator[str]:
        """Yields the fingerprints of an item's functions, and lets them through the cheap tests."""
        from data_prep.decontamination.matchers.python_outline import hash_word

        # The question may hold the `def`, and the answer its body.
        batch = Utf8Texts.encoded([item.question + item.answer, item.answer])
        sources = set()
        for function in map(Function._make, functions_in(batch).tolist()):
            if not (header := function.header(batch)) or (source := source_of(header)) in sources:
                continue
            sources.add(source)
            # The names of unit tests, such as `test_returns_none_for_empty_input`, recur in every project.
            is_test = words_in(header["name"])[:1] == ["test"] and header["name"] not in item.question
            if item.has_telling_signatures and not is_test and (fingerprint := signature(header)):
                self.openings.extend(hash_word(words.replace("self", "")) for words in accumulate(fingerprint.split()))
                yield fingerprint
            if fingerprint := structure(source):
                self.outlines.append(function.outline)
                yield fingerprint


def write_code_tables(batches: Iterable[FunctionRows], folder: Path) -> None:
    all_fingerprints = array("Q")
    all_items = array("I")
    outlines = array("q")
    openings = array("q", [0])
    for batch in batches:
        all_fingerprints.extend(batch.fingerprints)
        all_items.extend(batch.items)
        outlines.extend(batch.outlines)
        openings.extend(batch.openings)
    fingerprints = np.asarray(all_fingerprints)
    items = np.asarray(all_items)
    # A helper that several items share belongs to none of them.
    kept = np.flatnonzero(count_holders(fingerprints, items) < MIN_SHARING)
    kept = kept[np.argsort(fingerprints[kept], kind="stable")]
    append(folder / "code.fingerprints", fingerprints[kept])
    append(folder / "code.items", items[kept])
    append(folder / "code.outlines", np.unique(outlines))
    append(folder / "code.openings", np.unique(openings))


def are_in(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """`np.isin`, in time that hardly grows with `sorted_values`."""
    return np.searchsorted(sorted_values, values) < np.searchsorted(sorted_values, values, side="right")


class CodeMatcher:
    """Finds the functions of benchmark items in texts."""

    def __init__(self, folder: Path) -> None:
        self._fingerprints = map_array(folder / "code.fingerprints", np.uint64)
        self._items = map_array(folder / "code.items", np.uint32)
        self._outlines = map_array(folder / "code.outlines", np.int64)
        self._openings = map_array(folder / "code.openings", np.int64)

    def _items_with(self, fingerprint: str | None) -> list[int]:
        if not fingerprint:
            return []
        key = np.uint64(text_hash(fingerprint))
        return self._items[
            self._fingerprints.searchsorted(key) : self._fingerprints.searchsorted(key, "right")
        ].tolist()

    def find(self, texts: ScannedTexts) -> Iterator[Hit]:
        if not len(self._fingerprints):
            return
        batch = texts.batch
        functions = functions_in(batch)
        has_known_opening = are_in(functions[:, 2], self._openings)
        has_known_outline = are_in(functions[:, 3], self._outlines)
        for row in np.flatnonzero(has_known_opening | has_known_outline):
            function = Function(*functions[row].tolist())
            if not (header := function.header(batch)):
                continue
            found = []
            if has_known_opening[row]:
                found += [(item, "signature", header.end()) for item in self._items_with(signature(header))]
            if has_known_outline[row]:
                source = source_of(header)
                found += [(item, "structure", len(source)) for item in self._items_with(structure(source))]
            for item, method, length in found:
                start = len(
                    str(
                        batch.data[batch.offsets[function.text_index] :][: function.line_start].data,
                        "utf-8",
                        "surrogatepass",
                    )
                )
                yield Hit(function.text_index, item, method, (start, start + length))
