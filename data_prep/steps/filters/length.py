"""The `length` step."""

from collections.abc import Iterable, Iterator

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.steps.tokens import tokenized
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.filters import Length


class LengthFilter(Transform[Length]):
    """Keeps documents of more than `min` and up to `max` tokens, so that ranges which share an edge share none."""

    config_type = Length

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_document(self._select, tokenized(items, tokenizer))

    def _select(self, document: Document) -> DocumentOrDrop:
        length = len(document.tokens)
        if self.config.min < length <= (self.config.max or length):
            return document
        return document.dropped("length", f"{length} tokens")
