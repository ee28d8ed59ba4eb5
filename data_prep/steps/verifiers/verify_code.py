"""Checking Python code: it parses, it passes lint, and it passes its tests in isolation."""

import ast
import warnings
from collections.abc import Iterable, Iterator

from pyflakes import checker, messages

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from data_prep.sandbox.instrumented_tests import UNREADABLE, runs_a_test
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import VerifyCode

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
    except UNREADABLE as error:
        return "syntax", str(error)
    return next((("lint", str(message)) for message in found if isinstance(message, LINT_FAULTS)), None)


def source_in(document: Document, template: str | None) -> str:
    """Python takes a byte order mark at the start of a file, but not of a string."""
    return (document.fill(template) or "").removeprefix("\ufeff")


def verify_code(items: Iterable[DocumentOrDrop], rule: VerifyCode, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    sandbox = Sandbox(Limits(rule.time, rule.memory, rule.output)) if rule.tests else None

    def judge(document: Document) -> DocumentOrDrop:
        code = source_in(document, rule.code)
        if fault := static_fault(code, rule.lint):
            return document.dropped(*fault)
        if sandbox:
            if not runs_a_test(tests := source_in(document, rule.tests)):
                return document.dropped("no_tests", "its tests assert nothing, or define a checker and never call it")
            if fault := fault_under_tests(sandbox, code, tests):
                return document.dropped(*fault)
        return document

    return each_document(judge, items)
