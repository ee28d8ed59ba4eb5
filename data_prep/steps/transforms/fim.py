"""The `fim` step: fill-in-the-middle."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.text_steps import Fim

CHARACTERS_AROUND_CUT = 24
MOST_DRAWS = 100


def is_clean_cut(text: str, cut: int, tokenizer: Tokenizer) -> bool:
    """Whether the tokens of the two sides, encoded apart, spell what they do when encoded as one text.

    They do not where a normalizer would strip or merge spaces at the cut, or join a letter and its accent.
    """
    codec = tokenizer.codec
    # The letters around the sample keep its own ends from being treated as a text's.
    after = f"{text[cut : cut + CHARACTERS_AROUND_CUT]} a"
    if cut == 0:
        return codec.encode([after]) == codec.encode_continuations([after])
    before = f"a {text[max(cut - CHARACTERS_AROUND_CUT, 0) : cut]}"
    (left, whole), (right,) = codec.encode([before, before + after]), codec.encode_continuations([after])
    return codec.decode(left + right) == codec.decode(whole)


def draw_cut(text: str, rng: random.Random, tokenizer: Tokenizer) -> int:
    draws = (rng.randint(0, len(text)) for _ in range(MOST_DRAWS))
    return next((cut for cut in draws if is_clean_cut(text, cut, tokenizer)), len(text))


def sentinel_ids(rule: Fim, tokenizer: Tokenizer) -> list[int]:
    ids = []
    for token in rule.tokens:
        if (token_id := tokenizer.codec.token_id(token)) is None:
            raise MidtrainError(
                f"fim: the tokenizer has no token {token!r}. "
                "Set 'tokens' to three that it has, for the prefix, the middle and the suffix."
            )
        ids.append(token_id)
    return ids


def fill_in_the_middle(items: Iterable[DocumentOrDrop], rule: Fim, tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    """Only the tokens change. The text stays whole, for dedup and decontamination."""
    sentinels = sentinel_ids(rule, tokenizer)
    # Nothing but this step may show that the sentinels are control tokens.
    unreserved = [token for token in rule.tokens if token not in tokenizer.codec.controls]
    if unreserved:
        tokenizer = Tokenizer(tokenizer.file, controls=rule.tokens)

    def rearrange(document: Document) -> DocumentOrDrop:
        rng, text = document.chance("fim"), document.text
        if rng.random() >= rule.share:
            if any(token in text for token in unreserved):
                return replace(document, ids=np.array(tokenizer.encode_documents([text])[0]))
            return document
        start, end = sorted(draw_cut(text, rng, tokenizer) for _ in range(2))
        # Only the prefix starts a text, so only it gets the space that some tokenizers put first.
        pieces = tokenizer.codec.encode([text[:start]]) + tokenizer.codec.encode_continuations(
            [text[start:end], text[end:]]
        )
        prefix, middle, suffix = ([sentinel, *ids] for sentinel, ids in zip(sentinels, pieces, strict=True))
        given = suffix + prefix if rng.random() < rule.suffix_first else prefix + suffix
        return replace(document, ids=np.array([*tokenizer.opening, *given, *middle, tokenizer.eod]))

    return each_document(rearrange, items)
