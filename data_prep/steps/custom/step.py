"""A step that the user wrote as a Python function."""

import traceback
from collections.abc import Iterable, Iterator

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.custom.records import InputChanged
from data_prep.steps.custom.source import StepCode
from data_prep.steps.custom.tracing import TracedStep
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.source_steps import Python


def failure(rule: Python, code: StepCode, error: Exception) -> str:
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(code.file)
    ]
    return f"{rule.file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def apply_function(items: Iterable[DocumentOrDrop], rule: Python, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    code = StepCode.of(rule.file)
    running = TracedStep(code, rule.records)
    try:
        function = running.load(rule.options).get(rule.function)
    except InputChanged:
        raise
    except Exception as error:
        raise MidtrainError(failure(rule, code, error)) from None
    if not callable(function):
        raise MidtrainError(f"{rule.file} has no function '{rule.function}'.")

    def call(document: Document) -> DocumentOrDrop:
        try:
            result = running.call(function, document.text, document.fields | document.notes, **rule.options)
        except InputChanged:
            raise
        except Exception as error:
            raise MidtrainError(f"{document.place}: {failure(rule, code, error)}") from None
        if isinstance(result, np.bool_):
            result = bool(result)
        # None is refused: it is what a function returns when its author forgot to.
        if not isinstance(result, str | bool):
            raise MidtrainError(f"{document.place}: {rule.function} returned {result!r:.40}, not text, True or False.")
        if result is False or (result is not True and not result.strip()):
            return document.dropped(rule.function, f"it returned {result!r:.20}")
        return document if result is True else document.with_text(result)

    return each_document(call, items)
