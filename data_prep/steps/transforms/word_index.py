"""Where each word of a text stands, for the steps that ask about a long document."""

import re

HAN = "\u3400-\u9fff"
WORD = re.compile(rf"[{HAN}]|[^\W{HAN}]+")
"""Han characters stand without spaces, so there a word is one character."""
MIN_CONTENT_LETTERS = 4


def is_content_word(word: str) -> bool:
    """Whether the word is long enough to be no article or pronoun, or is a Han character."""
    return word.isalpha() and (len(word) >= MIN_CONTENT_LETTERS or bool(re.fullmatch(f"[{HAN}]", word)))


class WordIndex:
    """A text's words, and for each word in lower case its positions among them."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.words = list(WORD.finditer(text))
        self.positions: dict[str, list[int]] = {}
        for position, word in enumerate(self.words):
            self.positions.setdefault(word[0].lower(), []).append(position)

    def excerpt(self, position: int, words_around: int) -> str:
        """The text around the word at that position, on one line."""
        first = self.words[max(position - words_around, 0)]
        last = self.words[min(position + words_around, len(self.words) - 1)]
        return " ".join(self.text[first.start() : last.end()].split())
