"""Recovering the arguments of a call that a `python` step is making, and the paths among them.

The files that a step reads are inputs of its source, which is built again when one changes. `CallWatcher` in `calls`
uses this module to find those that the step hands to a library.

Compiled code, such as pyarrow's, opens files without an audit event, so the step's calls into libraries are watched.
`sys.monitoring` reports only a call's first argument. The others are evaluated again from the source, as far as that
has no side effect. Rewriting the calls would be simpler, but would break numba, which compiles a function's own code.
"""

import ast
import builtins
import inspect
import os
import re
import sys
from collections import ChainMap
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from types import FrameType
from typing import Any

UNKNOWN = "*"
"""Stands for a value that cannot be recovered. In a path, it makes a glob that covers whatever the value was."""
COMPILED_STDLIB = frozenset({"sqlite3", "_sqlite3", "ctypes", "_ctypes", "_dbm", "_gdbm"})
"""Python's own modules that open files in compiled code."""
PURE_METHODS = frozenset(
    {"format", "join", "lower", "upper", "strip", "replace", "removeprefix", "removesuffix", "encode", "get"}
)
"""Methods of strings and dictionaries that have no side effect."""
PURE_PATH_METHODS = frozenset(
    {"joinpath", "with_name", "with_stem", "with_suffix", "resolve", "absolute", "expanduser", "as_posix"}
)
PLAIN_VALUE = str | bytes | int | PurePath
MAX_PATH_LENGTH = 1024
MAX_ITEMS = 10_000
SQL = re.compile(r"\s*(?:select|with|from|attach|create|copy|insert|update|replace|delete)\s", re.IGNORECASE)
EndPosition = tuple[int | None, ...]


def calls_by_end(tree: ast.AST) -> dict[EndPosition, ast.Call]:
    """The module's calls, by the line and column at which each ends. Those in `a.b().c()` all start at one place."""
    return {(node.end_lineno, node.end_col_offset): node for node in ast.walk(tree) if isinstance(node, ast.Call)}


def end_position_of(frame: FrameType, offset: int) -> EndPosition:
    """The line and column at which the source of the instruction at that byte offset ends."""
    _, end_line, _, end_column = next(islice(frame.f_code.co_positions(), offset // 2, None))
    return end_line, end_column


def is_audited_stdlib(function: Any) -> bool:
    """Whether a callable is of Python's own library, where opening a file raises an audit event."""
    # A compiled method names no module, and then its class does.
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = getattr(function, "__module__", None)
    if module is None and owner is not None:
        module = owner.__module__ if isinstance(owner, type) else type(owner).__module__
    package = str(module).partition(".")[0]
    # Extensions written in Rust often leave their classes in the module "builtins".
    named = owner if isinstance(owner, type) else function
    if package == "builtins" and isinstance(named, type) and getattr(builtins, named.__name__, None) is not named:
        return False
    return package in sys.stdlib_module_names and package not in COMPILED_STDLIB


class Evaluator:
    """Evaluates expressions that build paths, with a running frame's variables. All else is UNKNOWN."""

    def __init__(self, frame: FrameType) -> None:
        self.variables: ChainMap[str, Any] = ChainMap({}, frame.f_locals, frame.f_globals, vars(builtins))

    def arguments(self, call: ast.Call) -> list[Any]:
        """The values of the call's positional and keyword arguments. `*args` gives one value, the whole sequence."""
        return [self.value(node) for node in (*call.args, *(keyword.value for keyword in call.keywords))]

    def value(self, node: ast.expr) -> Any:
        try:
            return self._evaluate(node)
        except Exception:  # An UNKNOWN may have been used as a key or an index.
            return UNKNOWN

    def _evaluate(self, node: ast.expr) -> Any:
        """The value of a literal, a variable, or an operation that builds a string or path.

        `x if c else y` and `x or y` give a tuple of both values.
        """
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variables[name]
            case ast.Starred(inner) | ast.NamedExpr(_, inner):
                return self.value(inner)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items) | ast.BoolOp(_, items) | ast.Dict(_, items):
                return tuple(map(self.value, items))
            case ast.IfExp(_, first, second):
                return self.value(first), self.value(second)
            case ast.JoinedStr(pieces):
                return "".join(map(self.value, pieces))
            case ast.FormattedValue(inner, _, spec):
                return format(self._plain(inner), self.value(spec) if spec else "")
            case ast.BinOp(left, ast.Add(), right):
                return self._plain(left) + self._plain(right)
            case ast.BinOp(left, ast.Div(), right):
                return self._plain(left) / self._plain(right)
            case ast.BinOp(left, ast.Mod(), right):
                return self._plain(left) % self.value(right)
            case ast.Attribute(inner, name):
                return attribute_of(self.value(inner), name)
            case ast.Subscript(inner, key):
                container = self.value(inner)
                is_plain = isinstance(container, dict | list | tuple | type(os.environ) | type(PurePath().parents))
                return container[self.value(key)] if is_plain else UNKNOWN
            case ast.ListComp(item, [ast.comprehension(ast.Name(name), iterable)]):
                return self._for_each(item, name, self.value(iterable))
            case ast.Call():
                return self._call(node)
        return UNKNOWN

    def _plain(self, node: ast.expr) -> Any:
        """The value, unless its operators could run a library's code."""
        value = self.value(node)
        return value if isinstance(value, PLAIN_VALUE) else UNKNOWN

    def _for_each(self, item: ast.expr, name: str, iterable: Any) -> list[Any]:
        """The values of `[item for name in iterable]`."""
        is_plain = isinstance(iterable, list | tuple | set | dict | range)
        values = []
        self.variables = self.variables.new_child()
        for element in islice(iterable, MAX_ITEMS) if is_plain else [UNKNOWN]:
            self.variables[name] = element
            values.append(self.value(item))
        self.variables = self.variables.parents
        return values

    def _call(self, node: ast.Call) -> Any:
        """The result of a call, if its function is one of strings or paths that has no side effect."""
        if isinstance(node.func, ast.Attribute):
            owner = self.value(node.func.value)
            is_plain = isinstance(owner, str | PurePath | dict | type(os.environ)) and owner is not UNKNOWN
            if is_plain and node.func.attr in (PURE_PATH_METHODS if isinstance(owner, PurePath) else PURE_METHODS):
                return self._apply(getattr(owner, node.func.attr), node)
        function = self.value(node.func)
        is_path_class = isinstance(function, type) and issubclass(function, PurePath)
        is_path_function = inspect.isfunction(function) and function.__module__ == os.path.__name__
        if is_path_class or is_path_function or any(function is pure for pure in (str, os.fspath, os.getenv)):
            return self._apply(function, node)
        return UNKNOWN

    def _apply(self, function: Any, node: ast.Call) -> Any:
        def argument(inner: ast.expr) -> Any:
            value = self.value(inner)
            return value if isinstance(value, PLAIN_VALUE | tuple | list | None) else UNKNOWN

        keywords = {keyword.arg: argument(keyword.value) for keyword in node.keywords if keyword.arg}
        return function(*map(argument, node.args), **keywords)


def attribute_of(owner: Any, name: str) -> Any:
    """The attribute, unless getting it would run a library's code."""
    return getattr(owner, name) if isinstance(owner, PurePath) else inspect.getattr_static(owner, name)


def path_candidates(value: Any, depth: int = 3) -> Iterator[str | os.PathLike]:
    """The strings and paths in a value that could name a file, with those that an SQL statement quotes."""
    if isinstance(value, bytes) and len(value) <= MAX_PATH_LENGTH:
        value = os.fsdecode(value)
    if isinstance(value, os.PathLike):
        yield value
    elif isinstance(value, str):
        if SQL.match(value):
            yield from (single or double for single, double in re.findall(r"'([^'\n\0]+)'|\"([^\"\n\0]+)\"", value))
        elif 0 < len(value) <= MAX_PATH_LENGTH and value.isprintable():
            yield value
    elif depth and isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        # A long list is mostly a document's words or tokens, so it is searched only if its first item is like a path.
        if len(items) <= 16 or looks_like_path(next(iter(items))):
            for item in islice(items, MAX_ITEMS):
                yield from path_candidates(item, depth - 1)


def looks_like_path(value: Any) -> bool:
    """Whether the value is a path object, or a string with a folder or a suffix. A bare word is not."""
    if isinstance(value, str):
        return len(value) <= MAX_PATH_LENGTH and bool(re.search(r"[\w*.]/|/[\w*]|[\w*]\.\w{1,12}\Z", value))
    return isinstance(value, os.PathLike)
