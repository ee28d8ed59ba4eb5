"""Checking Python code: it parses, it passes lint, and it passes its tests in isolation."""

import ast
import warnings
from collections.abc import Iterable, Iterator

from pyflakes import checker, messages

from data_prep.documents import Document, Item, each_document
from data_prep.sandbox import Limits, Sandbox
from data_prep.tokenizer import Tokenizer
from recipes.source_steps import VerifyCode

# Faults, not matters of taste.
LINT_FAULTS = (
    messages.UndefinedName,
    messages.UndefinedLocal,
    messages.UndefinedExport,
    messages.StringDotFormatMissingArgument,
    messages.PercentFormatPositionalCountMismatch,
)


def static_fault(code: str, lint: bool) -> tuple[str, str] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(tree := ast.parse(code), "code", "exec", dont_inherit=True)
            found = checker.Checker(tree, "code").messages if lint else []
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return "syntax", str(error)
    return next((("lint", str(message)) for message in found if isinstance(message, LINT_FAULTS)), None)


def runs_a_test(tests: str) -> bool:
    """Otherwise any code would pass."""

    def runs(node: ast.stmt) -> bool:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return node.name.startswith("test") and not node.args.args
        if isinstance(node, ast.ClassDef):
            is_suite = node.name.startswith("Test") or "TestCase" in "".join(map(ast.unparse, node.bases))
            return is_suite and any(getattr(member, "name", "").startswith("test") for member in node.body)
        # The solution does not run as __main__, so what stands under that guard is passed over.
        guarded = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        return not guarded and any(isinstance(inner, ast.Assert | ast.Call) for inner in ast.walk(node))

    return static_fault(tests, lint=False) is not None or any(map(runs, ast.parse(tests).body))


def verify_code(items: Iterable[Item], rule: VerifyCode, _tokenizer: Tokenizer) -> Iterator[Item]:
    sandbox = Sandbox(Limits(rule.time, rule.memory, rule.output)) if rule.tests else None

    def judge(document: Document) -> Item:
        code = document.fill(rule.code) or ""
        if fault := static_fault(code, rule.lint):
            return document.dropped(*fault)
        if sandbox:
            if not runs_a_test(tests := document.fill(rule.tests) or ""):
                return document.dropped("no_tests", "its tests are empty, or define a checker and never call it")
            if failure := sandbox.run(code, tests):
                return document.dropped("tests", failure)
        return document

    return each_document(judge, items)
