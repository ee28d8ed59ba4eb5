"""The `run_code` step: running a program in the sandbox, for what it prints."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.steps.base import Transform
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.verifiers import RunCode


class CodeRunner(Transform[RunCode]):
    """Sets the field `output` to a program's last printed line, and drops one that fails or prints nothing."""

    config_type = RunCode

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        sandbox = Sandbox(Limits(self.config.time, self.config.memory, self.config.output))

        def run(document: Document) -> DocumentOrDrop:
            outcome = sandbox.outcome(document.fill(self.config.code) or "", "", as_main=True)
            if outcome.failure or not outcome.printed:
                return document.dropped("program", outcome.failure or "it printed nothing")
            return replace(document, fields=document.fields | {"output": outcome.printed.rpartition("\n")[2]})

        return each_document(run, items)
