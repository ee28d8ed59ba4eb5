"""The `fim` step: rearranging a document's tokens for fill-in-the-middle training."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.text_steps import Fim

CHARACTERS_AROUND_CUT = 24
MAX_DRAWS = 100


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
    left, whole = codec.encode([before, before + after])
    (right,) = codec.encode_continuations([after])
    return codec.decode(left + right) == codec.decode(whole)


def draw_cut(text: str, rng: random.Random, tokenizer: Tokenizer) -> int:
    """A random clean cut, as an index into the text. It is the text's end if many draws find none."""
    draws = (rng.randint(0, len(text)) for _ in range(MAX_DRAWS))
    return next((cut for cut in draws if is_clean_cut(text, cut, tokenizer)), len(text))


def sentinel_ids(config: Fim, tokenizer: Tokenizer) -> list[int]:
    """The token ids of the prefix, middle and suffix sentinels."""
    ids = []
    for token in config.tokens:
        if (token_id := tokenizer.codec.token_id(token)) is None:
            raise MidtrainError(
                f"fim: the tokenizer has no token {token!r}. "
                "Set 'tokens' to three that it has, for the prefix, the middle and the suffix."
            )
        ids.append(token_id)
    return ids


class FillInTheMiddle(Transform[Fim]):
    """Cuts a text into prefix, middle and suffix, and sets the document's tokens with the middle last.

    The text stays whole, for dedup and decontamination.
    """

    config_type = Fim

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        config = self.config
        sentinels = sentinel_ids(config, tokenizer)
        # Sentinels that the tokenizer takes for ordinary words. Where a text quotes one, it must not become that id.
        unreserved = [token for token in config.tokens if token not in tokenizer.codec.controls]
        if unreserved:
            tokenizer = Tokenizer(tokenizer.file, controls=config.tokens)

        def rearrange(document: Document) -> DocumentOrDrop:
            rng = document.rng("fim")
            text = document.text
            if rng.random() >= config.share:
                if any(token in text for token in unreserved):
                    return replace(document, ids=np.array(tokenizer.encode_documents([text])[0]))
                return document
            start, end = sorted(draw_cut(text, rng, tokenizer) for _ in range(2))
            # Only the prefix starts a text, so only it gets the space that some tokenizers put first.
            pieces = tokenizer.codec.encode([text[:start]])
            pieces += tokenizer.codec.encode_continuations([text[start:end], text[end:]])
            prefix, middle, suffix = ([sentinel, *ids] for sentinel, ids in zip(sentinels, pieces, strict=True))
            context = suffix + prefix if rng.random() < config.suffix_first else prefix + suffix
            return replace(document, ids=np.array([*tokenizer.opening, *context, *middle, tokenizer.eod]))

        return each_document(rearrange, items)
