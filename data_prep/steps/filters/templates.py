"""The `templates` step: thinning out documents that were filled in from one form, such as weather reports."""

from collections import Counter
from collections.abc import Hashable, Mapping

import xxhash

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from recipes.schema.steps.filters import Templates


def template_hash(text: str) -> int:
    """The hash of the text without its numbers and capitalized words."""
    from data_prep.steps.scan_kernels import character_classes, codes_of, template_of

    return xxhash.xxh3_64_intdigest(template_of(codes_of(text), character_classes()).data)


class TemplatesFilter(DocumentTransform[Templates]):
    """Counts the documents of each template, and then keeps a random `max_documents` or so of each."""

    config_type = Templates
    surveys = True

    @property
    def min_survey_count(self) -> int:
        return self.config.max_documents + 1

    def survey(self, document: Document) -> Mapping[Hashable, int]:
        return {template_hash(document.text): 1}

    def finish_survey(self, counts: Counter[int]) -> None:
        limit = self.config.max_documents
        self.kept_shares = {template: limit / count for template, count in counts.items() if count > limit}

    def process(self, document: Document) -> DocumentOrDrop:
        share = self.kept_shares.get(template_hash(document.text)) if self.kept_shares else None
        if share is None or document.rng("template").random() < share:
            return document
        return document.dropped("template", f"{share:.1%} of the documents of its template are kept")
