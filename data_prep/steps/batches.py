"""`BatchTransform`, for steps whose work is compiled code that costs least on many documents at once."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.steps.tokens import in_batches
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.base import SourceStep


def each_batch(
    function: Callable[[list[Document]], Iterable[DocumentOrDrop]], items: Iterable[DocumentOrDrop]
) -> Iterator[DocumentOrDrop]:
    """Lazily applies a function that gives one result for each of a list of documents. Drops keep their places."""
    for batch in in_batches(items):
        documents = [item for item in batch if isinstance(item, Document)]
        results = iter(function(documents) if documents else ())
        yield from (next(results) if isinstance(item, Document) else item for item in batch)


def readable(read: Callable[[Document], object], items: Iterable[DocumentOrDrop]) -> Iterator[DocumentOrDrop]:
    """The items, with a drop for each document whose fields `read` finds bad. A batch would fail as a whole for one."""

    def checked(document: Document) -> Document:
        read(document)
        return document

    return each_document(checked, items)


class BatchTransform[Config: SourceStep](Transform[Config]):
    """A step that takes a list of documents at a time. No document's result may depend on the others in its list."""

    @abstractmethod
    def process_batch(self, documents: list[Document]) -> Iterable[DocumentOrDrop]:
        """For each of the documents, in order: itself, changed or not, or `document.dropped(reason, evidence)`."""

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_batch(self.process_batch, items)
