"""Checks midtrain's source against the torch, Megatron and Transformer Engine that are installed. It needs no GPU.

It imports every module, looks up each name that the source takes from those libraries, and binds the arguments of each
call to the signature. midtrain calls Transformer Engine only through Megatron's subclasses, so they are checked too.
"""

import ast
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from midtrain_common.installation import OWN_PACKAGES, ROOT

LIBRARIES = ("torch", "megatron", "transformer_engine")
MEGATRONS_SUBCLASSES = "megatron.core.extensions.transformer_engine"
UNKNOWN = object()
"""The value of an expression that only running the code would give."""


def is_of_library(value: object) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] in LIBRARIES


def signature_fault(signature: inspect.Signature, call: ast.Call, takes_self: bool) -> str | None:
    """Why a function would not take the call's arguments, or None if it would."""
    positional = [None] * (takes_self + sum(not isinstance(argument, ast.Starred) for argument in call.args))
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    unpacks = len(positional) + len(keywords) < takes_self + len(call.args) + len(call.keywords)
    try:
        (signature.bind_partial if unpacks else signature.bind)(*positional, **keywords)
    except TypeError as error:
        return str(error)
    return None


class CallChecker(ast.NodeVisitor):
    """Walks one module's source, and collects what the installed libraries would refuse."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.names: ChainMap[str, object] = ChainMap(dict(vars(module)))
        self.owner: object = UNKNOWN
        """The class whose methods are being walked."""
        self.faults: list[str] = []
        self.num_checked = 0

    def run(self) -> "CallChecker":
        self.visit(ast.parse(inspect.getsource(self.module)))
        return self

    def report(self, node: ast.expr | ast.stmt, fault: str) -> None:
        self.faults.append(f"{self.module.__name__}, line {node.lineno}: {fault}")

    def value_of(self, node: ast.expr) -> object:
        """What a name, or a chain of attributes that starts in a library, stands for."""
        if isinstance(node, ast.Name):
            return self.names.get(node.id, UNKNOWN)
        if isinstance(node, ast.Attribute) and is_of_library(owner := self.value_of(node.value)):
            return getattr(owner, node.attr, UNKNOWN)
        return UNKNOWN

    def inherited_method(self, node: ast.expr) -> object:
        """The function that `super().NAME` or `self.NAME` stands for."""
        if not isinstance(node, ast.Attribute) or not isinstance(self.owner, type):
            return UNKNOWN
        classes = {"self": self.owner.__mro__, "super()": self.owner.__mro__[1:]}.get(ast.unparse(node.value), ())
        method = next((vars(base)[node.attr] for base in classes if node.attr in vars(base)), None)
        return method if inspect.isfunction(method) else UNKNOWN

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer, self.owner = self.owner, self.names.get(node.name, UNKNOWN)
        self.generic_visit(node)
        self.owner = outer

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        parts = list(ast.walk(node))
        local = [part.arg for part in parts if isinstance(part, ast.arg)]
        local += [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
        self.names = self.names.new_child(dict.fromkeys(local, UNKNOWN))
        self.generic_visit(node)
        self.names = self.names.parents

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        """Runs an import from a library, which may stand in a function that has not been called."""
        modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        library = modules[0].partition(".")[0]
        # Transformer Engine is optional, and midtrain imports it only where it is installed.
        if library in LIBRARIES and find_spec(library):
            try:
                exec(ast.unparse(node), {}, self.names)
            except ImportError as error:
                self.report(node, str(error))

    visit_ImportFrom = visit_Import

    def visit_Attribute(self, node: ast.Attribute) -> None:
        owner = self.value_of(node.value)
        if isinstance(node.ctx, ast.Load) and is_of_library(owner) and not hasattr(owner, node.attr):
            self.report(node, f"there is no {ast.unparse(node)}")
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        method = self.inherited_method(node.func)
        function = self.value_of(node.func) if method is UNKNOWN else method
        # A class of ours may leave its constructor to a library's.
        if is_of_library(function) or (isinstance(function, type) and any(map(is_of_library, function.__mro__))):
            self.check(function, node, takes_self=method is not UNKNOWN)
        self.generic_visit(node)

    def check(self, function: object, call: ast.Call, takes_self: bool) -> None:
        try:
            signature = inspect.signature(function)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            # It is written in C++, and install.sh checks it against torch's type stubs.
            return
        self.num_checked += 1
        if fault := signature_fault(signature, call, takes_self):
            self.report(call, f"{ast.unparse(call.func)}: {fault}")


class SubclassChecker(CallChecker):
    """Checks only the calls that Megatron's classes make to their bases in Transformer Engine.

    Megatron's other calls stand under conditions on the version, which the source alone does not settle.
    """

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        pass

    visit_ImportFrom = visit_Import

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        method = self.inherited_method(node.func)
        if is_of_library(method) and method.__module__.startswith("transformer_engine."):
            self.check(method, node, takes_self=True)
        self.generic_visit(node)


def own_modules() -> Iterator[ModuleType]:
    """Imports all of midtrain's modules."""
    # It patches Megatron, which must come before any other import of that.
    import_module("megatron_ext.model")
    for package in OWN_PACKAGES:
        for path in sorted((ROOT / package).rglob("*.py")):
            if not path.name.startswith("__") and path.with_name("__init__.py").is_file():
                yield import_module(".".join(Path(path.parent, path.stem).relative_to(ROOT).parts))


def checkers() -> Iterator[CallChecker]:
    yield from map(CallChecker, own_modules())
    if find_spec("transformer_engine"):
        # Both the package and Megatron pass over an error in this import, and training would fail only later.
        import_module("transformer_engine.pytorch")
        yield SubclassChecker(import_module(MEGATRONS_SUBCLASSES))


def main() -> None:
    results = [checker.run() for checker in checkers()]
    if faults := [fault for result in results for fault in result.faults]:
        sys.exit("\n".join(["The installed libraries do not take these calls:", *faults]))
    print(f"Checked {sum(result.num_checked for result in results)} calls in {len(results)} modules.")


if __name__ == "__main__":
    main()
