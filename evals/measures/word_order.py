"""Shuffling the words of evaluation items, to measure how much of a model's loss depends on word order.

The shuffled items have exactly the tokens of the originals, so that both losses are over the same token frequencies.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.texts import Texts
from evals.stats.word_salad import UNSPACED_LETTERS

Word = tuple[int, ...]
"""The token ids of a word and of the white space before it."""
Line = tuple[Word, ...]

UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_LETTERS}\u3000-\u303f\uff00-\uffef]")
"""A letter or punctuation mark of a script without spaces, such as Chinese. Each counts as a word."""
REPLACEMENT_CHARACTER = "\ufffd"
"""What a decoder gives for an incomplete UTF-8 sequence."""
MAX_TOKENS_PER_CHARACTER = 4


class WordSplitter:
    """Cuts token ids into lines and words, so that those can be moved with no token changed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.codec = tokenizer.codec
        (self.prefix_ids,) = self.codec.encode(["a"])
        self.decode = cache(self._decode)

    def _decode(self, ids: Word) -> str:
        """Returns the text of tokens as it reads after other text. At a text's start, decoders drop or add a space."""
        prefix = self.codec.decode(self.prefix_ids)
        return self.codec.decode([*self.prefix_ids, *ids])[len(prefix) :]

    def _starts_unspaced_character(self, ids: Sequence[int], position: int) -> bool:
        for count in range(1, MAX_TOKENS_PER_CHARACTER + 1):
            text = self.decode(tuple(ids[position : position + count]))
            if not text.startswith(REPLACEMENT_CHARACTER):
                return bool(UNSPACED_CHARACTER.match(text))
        return False

    def lines(self, ids: Sequence[int]) -> list[Line]:
        """Returns the tokens grouped into words, and those into lines. A word with a line break in it opens a line."""
        token_texts = [self.decode((token,)) for token in ids]

        def starts_word(position: int) -> bool:
            if position == 0:
                return True
            if token_texts[position - 1].isspace():
                return False
            return token_texts[position][:1].isspace() or self._starts_unspaced_character(ids, position)

        word_starts = [position for position in range(len(ids)) if starts_word(position)]
        lines: list[list[Word]] = []
        for start, end in pairwise([*word_starts, len(ids)]):
            if not lines or any("\n" in text for text in token_texts[start:end]):
                lines.append([])
            lines[-1].append(tuple(ids[start:end]))
        return [tuple(line) for line in lines]


def with_words_shuffled(texts: Texts, tokenizer: Tokenizer) -> Texts:
    """Returns the same tokens, with the words of each line in a random order that is the same on every call.

    Prompts, each line's first word and the end-of-document token stay in place, so that layout alone earns nothing.
    """
    splitter = WordSplitter(tokenizer)
    rng = random.Random(0)
    documents = []
    for document, prompt_length in zip(texts.documents, texts.prompts, strict=True):
        start = max(prompt_length, len(tokenizer.opening))
        words = []
        for first_word, *other_words in splitter.lines(document[start:-1].tolist()):
            words += [first_word, *rng.sample(other_words, len(other_words))]
        shuffled = document.copy()
        shuffled[start:-1] = [token for word in words for token in word]
        documents.append(shuffled)
    return replace(texts, documents=documents)


def share_moved(texts: Texts, shuffled_texts: Texts) -> float:
    """Returns the share of the scored positions at which shuffling changed the token."""
    pairs = zip(texts.documents, shuffled_texts.documents, strict=True)
    changed = sum(np.count_nonzero(before != after) for before, after in pairs)
    scored = sum(map(len, texts.documents)) - sum(texts.prompts)
    return changed / max(scored, 1)
