"""Making the documents of a source of problems."""

from collections.abc import Iterable, Iterator

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.read.formats.rows import BadRecord
from data_prep.sandbox.instrumented_tests import runs_a_test
from data_prep.sandbox.stored_tests import as_source
from data_prep.shards.problems import PROBLEM, ProblemNote
from data_prep.steps.verifiers.verify_answers import whole_answer
from data_prep.tokenization.chat_format import BadChat, chat_format
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import Source


def encode_prompt(prompt: str, place: str, is_chat: bool, tokenizer: Tokenizer) -> list[int]:
    """Returns the ids after which the model writes its response."""
    if not is_chat:
        return tokenizer.encode_documents([tokenizer.without_opening(prompt)])[0][:-1]
    try:
        return chat_format(tokenizer).prompt_ids([{"role": "user", "content": prompt}])
    except BadChat as error:
        raise BadRecord(place, error.evidence) from None


def as_problems(items: Iterable[DocumentOrDrop], source: Source, tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    """Gives each document its ids and its note. The prompt is tokenized alone, as it is when the model answers it."""

    def as_problem(document: Document) -> DocumentOrDrop:
        prompt = document.fill(source.prompt)
        reference = whole_answer(document, source.reference) if source.reference else document.fill(source.tests)
        if not prompt or not reference:
            return document.dropped("empty", "its prompt or its reference is blank")
        if document.text != document.fill(source.template):
            raise MidtrainError(f"{document.place}: a step changed its text, and a problem is made of its fields.")
        if source.tests and not runs_a_test(reference := as_source(reference)):
            return document.dropped("no_tests", "its tests assert nothing, or define a checker and never call it")
        if not (prompt_ids := encode_prompt(prompt, document.place, source.is_chat, tokenizer)):
            return document.dropped("empty", "the tokenizer makes no token of its prompt")
        (reference_ids,) = tokenizer.codec.encode_continuations([reference])
        ids = np.array([*prompt_ids, *reference_ids, tokenizer.eod], np.int32)
        note = ProblemNote(prompt=prompt, reference=reference, has_tests=bool(source.tests))
        notes = document.notes | {"prompt_tokens": len(prompt_ids), PROBLEM: note}
        return Document(document.id, document.place, document.text, document.fields, ids, notes, document.copies)

    return each_document(as_problem, items)
