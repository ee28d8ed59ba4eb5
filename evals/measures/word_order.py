"""Telling text from word salad, by setting it against the same words in another order.

A model that has not seen a kind of text gains on it from the mere frequencies of its words, and word salad has those.
"""

import random
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.texts import Texts

Word = tuple[int, ...]
"""Its tokens, with the white space before it."""
Line = tuple[Word, ...]
Pairs = Counter[tuple[Word, Word]]

# Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese put no spaces between words, so each character counts as one.
UNSPACED_SCRIPT = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef]")
PART_OF_A_CHARACTER = "\ufffd"

SAMPLED_TOKENS, TOKENS_PER_DOCUMENT, DOCUMENTS_PER_BLOCK = 100_000, 2048, 8
SHUFFLES = 4
SHORT_LINE = 3
"""Words."""
LEAST_REPEATS = 20
"""With fewer repeated pairs of words than this, a sample says nothing about order."""
LEAST_ORDER = 0.01
"""Word salad measures less, unless it is set in fixed sentences, and real text several times as much."""


class WordSplitter:
    """Cuts token ids into lines and words, so that those can be moved with no token changed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.codec, (self.before,) = tokenizer.codec, tokenizer.codec.encode(["a"])
        self.text = cache(self._text)

    def _text(self, ids: Word) -> str:
        """As it reads after other text. A decoder may drop the space before its first token, or add one to the rest."""
        return self.codec.decode([*self.before, *ids])[len(self.codec.decode(self.before)) :]

    def _starts_unspaced_character(self, ids: Sequence[int], at: int) -> bool:
        """A character may be spread over as many as four tokens."""
        texts = (self.text(tuple(ids[at : at + count])) for count in range(1, 5))
        return bool(UNSPACED_SCRIPT.match(next((one for one in texts if not one.startswith(PART_OF_A_CHARACTER)), "")))

    def lines(self, ids: Sequence[int]) -> list[Line]:
        """A word with a line break in it opens a line."""
        texts = [self.text((token,)) for token in ids]
        starts = [
            at
            for at, text in enumerate(texts)
            if at == 0
            or (not texts[at - 1].isspace() and (text[:1].isspace() or self._starts_unspaced_character(ids, at)))
        ]
        lines: list[list[Word]] = []
        for start, end in pairwise([*starts, len(ids)]):
            if not lines or any("\n" in text for text in texts[start:end]):
                lines.append([])
            lines[-1].append(tuple(ids[start:end]))
        return list(map(tuple, lines))


def shuffled(words: Line, rng: random.Random) -> list[Word]:
    return rng.sample(words, len(words))


def with_words_shuffled(texts: Texts, tokenizer: Tokenizer) -> Texts:
    """The same tokens, with the words of each line in a random order.

    Prompts, each line's first word and the document's end stay in place, so that layout alone earns nothing.
    """
    splitter, rng, documents = WordSplitter(tokenizer), random.Random(0), []
    for document, prompt in zip(texts.documents, texts.prompts, strict=True):
        start, moved = max(prompt, len(tokenizer.opening)), document.copy()
        lines = splitter.lines(document[start:-1].tolist())
        moved[start:-1] = [token for line in lines for word in (line[0], *shuffled(line[1:], rng)) for token in word]
        documents.append(moved)
    return replace(texts, documents=documents)


def share_moved(texts: Texts, shuffled_texts: Texts) -> float:
    """Of the scored tokens, those that shuffling changed."""
    pairs = list(zip(texts.documents, shuffled_texts.documents, strict=True))
    scored = sum(map(len, texts.documents)) - sum(texts.prompts)
    return sum(np.count_nonzero(before != after) for before, after in pairs) / max(scored, 1)


def sample_documents(corpus: TokenizedDataset) -> Iterator[list[int]]:
    """The middles of training documents from all over the source, until there are SAMPLED_TOKENS."""
    rng, blocks, tokens = np.random.default_rng(0), len(corpus.block_tokens), 0
    # A source of few documents gives more of each.
    most = max(TOKENS_PER_DOCUMENT, SAMPLED_TOKENS // max(blocks, 1))
    for block in rng.permutation(blocks):
        found = corpus.documents_in(np.array([block]))
        for row in rng.permutation(len(found.number))[:DOCUMENTS_PER_BLOCK]:
            # Without the end-of-document token.
            length = int(found.length[row]) - 1
            size = min(length, most)
            yield corpus.read(int(found.number[row]), int(found.start[row]) + (length - size) // 2, size).tolist()
            if (tokens := tokens + size) >= SAMPLED_TOKENS:
                return


def count_pairs(lines: Iterable[Sequence[Word]]) -> Pairs:
    return Counter(pair for line in lines for pair in pairwise(line))


def divergence(one: Pairs, other: Pairs) -> float:
    """The two-sample chi-square, less what chance gives, for each pair counted."""
    both = one + other
    return sum((one[pair] - other[pair]) ** 2 / count - 1 for pair, count in both.items()) / both.total()


def long_lines(lines: list[Line]) -> list[Line]:
    """Those with words to shuffle. A document that has none, as with one word on each line, is taken for one line."""
    whole = tuple(word for line in lines for word in line)
    return [line for line in lines if len(line) > SHORT_LINE] or ([whole] if len(whole) > SHORT_LINE else [])


def order_in(documents: Iterable[Sequence[int]], tokenizer: Tokenizer) -> float | None:
    """How much shuffling each line changes which words are neighbours: 0 for word salad, and 1 at the most.

    None if too few pairs of words recur to tell.
    """
    splitter, rng = WordSplitter(tokenizer), random.Random(0)
    # A line that stands many times would look like order, whatever is in it.
    lines = dict.fromkeys(line[1:] for ids in documents for line in long_lines(splitter.lines(ids)))
    as_written = count_pairs(lines)
    if as_written.total() - len(as_written) < LEAST_REPEATS:
        return None
    shuffles = [count_pairs(shuffled(line, rng) for line in lines) for _ in range(SHUFFLES)]
    return statistics.fmean(divergence(as_written, one) - divergence(other, one) for one, other in pairwise(shuffles))


def is_salad(corpus: TokenizedDataset, tokenizer: Tokenizer) -> bool:
    """Whether a source's words stand in no order, as after shuffling its words, its tokens or its characters."""
    order = order_in(sample_documents(corpus), tokenizer)
    return order is not None and order < LEAST_ORDER
