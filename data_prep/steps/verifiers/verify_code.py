"""The `verify_code` step: Python code must parse, pass lint, and pass its tests in the sandbox."""

import ast
import warnings
from collections.abc import Iterable, Iterator

from pyflakes import checker, messages

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from data_prep.sandbox.instrumented_tests import UNREADABLE, runs_a_test
from data_prep.sandbox.stored_tests import as_source
from data_prep.steps.base import Transform
from data_prep.tokenization.fim_order import BETWEEN_READINGS, in_text_order
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.verifiers import VerifyCode

# The messages of pyflakes that mean an error at run time. The others are matters of style.
LINT_FAULTS = (
    messages.UndefinedName,
    messages.UndefinedLocal,
    messages.UndefinedExport,
    messages.StringDotFormatMissingArgument,
    messages.PercentFormatPositionalCountMismatch,
)


def static_fault(code: str, lint: bool) -> tuple[str, str] | None:
    """The reason and the evidence for dropping code without running it, or None."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(code)
            compile(tree, "code", "exec", dont_inherit=True)
            lint_messages = checker.Checker(tree, "code").messages if lint else []
    except UNREADABLE as error:
        return "syntax", str(error)
    return next((("lint", str(message)) for message in lint_messages if isinstance(message, LINT_FAULTS)), None)


def source_in(document: Document, template: str | None) -> str:
    """The Python source that the template gives, without a byte order mark, which only a file may start with."""
    return (document.fill(template) or "").removeprefix("\ufeff")


def before_infilling(code: str, special_tokens: tuple[str, ...]) -> str:
    """The code in its own order, if it was rearranged for infilling. Of several readings, one that compiles."""
    readings = in_text_order(code, special_tokens).split(BETWEEN_READINGS)
    return next((reading for reading in readings if not static_fault(reading, lint=False)), readings[0])


class CodeVerifier(Transform[VerifyCode]):
    """Drops code that does not compile, fails lint, or does not earn its tests' approval."""

    config_type = VerifyCode

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        config = self.config
        sandbox = Sandbox(Limits(config.time, config.memory, config.output)) if config.tests else None

        def verify(document: Document) -> DocumentOrDrop:
            code = source_in(document, config.code)
            fault = static_fault(code, config.lint)
            if fault and fault[0] == "syntax" and (special_tokens := tokenizer.file.special_tokens):
                code = before_infilling(code, special_tokens)
                fault = static_fault(code, config.lint)
            if fault:
                return document.dropped(*fault)
            if not sandbox:
                return document
            tests = as_source(source_in(document, config.tests))
            if not runs_a_test(tests):
                return document.dropped("no_tests", "its tests assert nothing, or define a checker and never call it")
            fault = fault_under_tests(sandbox, code, tests)
            return document.dropped(*fault) if fault else document

        return each_document(verify, items)
