"""The `sample` step."""

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from recipes.schema.steps.filters import Sample


class SampleFilter(DocumentTransform[Sample]):
    """Gives each document a position in [0, 1) by a hash of its text, and keeps those in [skip, skip + share)."""

    config_type = Sample

    def process(self, document: Document) -> DocumentOrDrop:
        position = document.rng("sample").random()
        if self.config.skip <= position < self.config.skip + self.config.share:
            return document
        return document.dropped("sample", f"at {position:.1%}")
