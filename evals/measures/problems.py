"""The problems of `pass_at_k`."""

import uuid
from itertools import islice

from data_prep.answers.finding import final_answer
from data_prep.read.documents import Document, read_documents
from data_prep.sandbox.instrumented_tests import runs_a_test
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.benchmarks import PassAtK


def problem_in(document: Document, settings: PassAtK) -> Json:
    """One that no answer could pass, or that every answer would, is refused."""
    if settings.reference:
        if not final_answer(reference := document.fill(settings.reference) or ""):
            raise MidtrainError(f"{document.place}: its reference has no final answer.")
        return {"prompt": document.text, "reference": reference}
    if not runs_a_test(tests := document.fill(settings.tests) or ""):
        raise MidtrainError(f"{document.place}: its tests assert nothing, or define a checker and never call it.")
    before, _, after = (document.noting(completion=(mark := uuid.uuid4().hex)).fill(settings.code) or "").partition(
        mark
    )
    return {"prompt": document.text, "tests": tests, "before": before, "after": after}


def read_problems(settings: PassAtK, limit: int | None) -> list[Json]:
    documents = islice(read_documents(settings.files, settings.prompt), limit)
    if not (problems := [problem_in(document, settings) for document in documents]):
        raise MidtrainError(f"{', '.join(settings.files)} holds no problems.")
    return problems
