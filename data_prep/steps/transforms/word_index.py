"""Where each word of a text stands, for the steps that ask about a long document."""

import numpy as np
import pyarrow

MIN_CONTENT_LETTERS = 4


def is_content_word(word: str) -> bool:
    """Whether the word is long enough to be no article or pronoun, or is a Han character."""
    return word.isalpha() and (len(word) >= MIN_CONTENT_LETTERS or "\u3400" <= word[0] <= "\u9fff")


class WordIndex:
    """A text's words, and for each word in lower case its positions among them.

    Han characters stand without spaces, so there a word is one character.
    """

    def __init__(self, text: str) -> None:
        from data_prep.steps.scan_kernels import character_classes, codes_of, word_spans

        self.text = text
        self.starts, self.ends, hashes = word_spans(codes_of(text), character_classes())
        self.size = len(hashes)
        """The number of words."""
        # Only one occurrence of each spelling becomes a string.
        spellings = pyarrow.array(hashes).dictionary_encode()
        spelling_ids = spellings.indices.to_numpy()
        examples = np.empty(len(spellings.dictionary), np.int64)
        examples[spelling_ids] = np.arange(self.size)
        spans = zip(self.starts[examples].tolist(), self.ends[examples].tolist(), strict=True)
        self._ids: dict[str, int] = {}
        ids = [self._ids.setdefault(text[start:end].lower(), len(self._ids)) for start, end in spans]
        word_ids = np.array(ids, np.min_scalar_type(len(ids)))[spelling_ids]
        counts = np.bincount(word_ids)
        self.counts: dict[str, int] = dict(zip(self._ids, counts.tolist(), strict=True))
        """How often each word occurs."""
        self._by_word = np.argsort(word_ids, kind="stable")
        self._ends_by_word = np.cumsum(counts)

    def positions(self, word: str) -> list[int]:
        """Which of the text's words are this one, in rising order."""
        end = self._ends_by_word[self._ids[word]]
        return self._by_word[end - self.counts[word] : end].tolist()

    def excerpt(self, position: int, words_around: int) -> str:
        """The text around the word at that position, on one line."""
        start = self.starts[max(position - words_around, 0)]
        end = self.ends[min(position + words_around, self.size - 1)]
        return " ".join(self.text[start:end].split())
