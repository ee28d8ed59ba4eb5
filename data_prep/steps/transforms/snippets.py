"""The `snippets` step: excerpts from all over a long document, for a prompt that has no room for all of it."""

from dataclasses import replace
from itertools import pairwise

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from data_prep.steps.transforms.word_index import WordIndex, is_content_word
from recipes.schema.steps.transforms import Snippets

COMMON_WORD_INTERVAL = 200
"""A word that is one in so many of a text's words is common in the language, and not the text's topic."""


class SnippetFinder(DocumentTransform[Snippets]):
    """Sets the field `term` to a word that recurs all over the document, and `snippets` to excerpts around it."""

    config_type = Snippets

    def process(self, document: Document) -> DocumentOrDrop:
        index = WordIndex(document.text)

        def merit(word: str) -> tuple[bool, int, int, str]:
            occurrences = index.counts[word]
            is_topical = occurrences < index.size / COMMON_WORD_INTERVAL
            return is_topical, min(len(word), 9), occurrences, word

        frequent = (word for word, count in index.counts.items() if count >= self.config.count)
        best_first = sorted(filter(is_content_word, frequent), key=merit, reverse=True)
        term = next((word for word in best_first if self._fits(index.positions(word))), None)
        if term is None:
            return document.dropped("no_snippets", f"no word stands in {self.config.count} places that lie apart")
        excerpts = (index.excerpt(position, self.config.around) for position in self._spread(index.positions(term)))
        snippets = "\n".join(f"- {excerpt}" for excerpt in excerpts)
        return replace(document, fields=document.fields | {"term": term, "snippets": snippets})

    def _spread(self, positions: list[int]) -> list[int]:
        """`count` of the positions, taken evenly from the first to the last."""
        count = self.config.count
        return [positions[number * (len(positions) - 1) // (count - 1)] for number in range(count)]

    def _fits(self, positions: list[int]) -> bool:
        """Whether a word at these positions gives `count` excerpts that do not overlap."""
        return all(later - earlier > 2 * self.config.around for earlier, later in pairwise(self._spread(positions)))
