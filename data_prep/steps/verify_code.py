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


def verify_code(items: Iterable[Item], rule: VerifyCode, _tokenizer: Tokenizer) -> Iterator[Item]:
    sandbox = Sandbox(Limits(rule.time, rule.memory, rule.output)) if rule.tests else None

    def judge(document: Document) -> Item:
        code = document.fill(rule.code) or ""
        if fault := static_fault(code, rule.lint):
            return document.dropped(*fault)
        if sandbox:
            if not (tests := document.fill(rule.tests)):
                return document.dropped("no_tests", "its tests are empty")
            if failure := sandbox.run(code, tests):
                return document.dropped("tests", failure)
        return document

    return each_document(judge, items)
