"""Running a program in isolation, for what it prints."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import RunCode


def run_code(items: Iterable[DocumentOrDrop], rule: RunCode, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    sandbox = Sandbox(Limits(rule.time, rule.memory, rule.output))

    def run(document: Document) -> DocumentOrDrop:
        failure, printed = sandbox.run_for_output(document.fill(rule.code) or "", "", as_main=True)
        if failure or not printed:
            return document.dropped("program", failure or "it printed nothing")
        return replace(document, fields=document.fields | {"output": printed.rpartition("\n")[2]})

    return each_document(run, items)
