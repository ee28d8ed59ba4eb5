"""Making the documents of a source of preference pairs. `data_prep/shards/pairs.py` says how one is stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from data_prep.read.documents import EXCHANGES, Document, DocumentOrDrop, each_document
from data_prep.shards.pairs import REJECTED_START
from data_prep.steps.tokens import count_prompt_tokens, in_batches
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import Source

PAIR_REVISION = 1
"""Raise it when the same records come to give other documents."""
BETWEEN_HALVES = "\n\n"


def pair_settings(source: Source) -> list[object]:
    """Returns what decides a source's pairs besides its `prompt`, its steps and the tokenizer."""
    return [source.chosen, source.rejected, source.max_length, PAIR_REVISION]


@dataclass(frozen=True)
class PairReader:
    """The step before a source's own, which gives each pair the text that is filtered, compared and searched.

    The text has the prompt twice, so that a search for a question with its answer finds either response.
    """

    source: Source

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_document(self.read, items)

    def read(self, document: Document) -> DocumentOrDrop:
        texts = {key: document.fill(getattr(self.source, key)) or "" for key in ("prompt", "chosen", "rejected")}
        prompt, chosen, rejected = texts.values()
        first_half = prompt + chosen + BETWEEN_HALVES
        document = document.with_text(first_half + prompt + rejected)
        if blank := [key for key, text in texts.items() if not text]:
            return document.dropped("empty", f"'{blank[0]}' is null or blank")
        question = [0, len(prompt)]
        answers = [len(prompt), len(prompt + chosen)], [len(first_half + prompt), len(document.text)]
        return document.with_notes(**{EXCHANGES: [question + answer for answer in answers]})


def with_halves(document: Document, source: Source, halves: list[np.ndarray], prompt_length: int) -> DocumentOrDrop:
    """Returns the document with the ids of both halves, or drops it if DPO could not learn from it as it is."""
    chosen, rejected = halves
    if not prompt_length:
        return document.dropped("empty", "the tokenizer gives its prompt no token of its own")
    # The token that ends a response is no content.
    if min(map(len, halves)) <= prompt_length + 1:
        return document.dropped("empty", "the tokenizer makes no token of a response")
    if np.array_equal(chosen, rejected):
        return document.dropped("same_responses", "chosen and rejected have the same tokens")
    if source.max_length and (length := max(map(len, halves))) > source.max_length:
        evidence = f"its prompt and its longer response have {length:,} tokens, and max_length is {source.max_length:,}"
        return document.dropped("too_long", evidence)
    notes = document.notes | {"prompt_tokens": prompt_length, REJECTED_START: len(chosen)}
    return replace(document, ids=np.concatenate(halves), notes=notes)


def tokenized_text_pair(document: Document, source: Source, tokenizer: Tokenizer) -> DocumentOrDrop:
    """Tokenizes the prompt with each response as one text. Both responses start where either joins the prompt."""
    texts = [
        f"{document.fill(source.prompt)}{document.fill(response)}" for response in (source.chosen, source.rejected)
    ]
    halves = tokenizer.encode_corpus(list(map(tokenizer.without_framing, texts)))
    alone = [replace(document, text=text, ids=ids) for text, ids in zip(texts, halves, strict=True)]
    return with_halves(document, source, halves, min(count_prompt_tokens(alone, source.prompt, tokenizer)))


def tokenized_pairs(
    items: Iterable[DocumentOrDrop], source: Source, tokenizer: Tokenizer
) -> Iterator[list[DocumentOrDrop]]:
    """Returns the items in batches, each pair with its ids and the notes that divide them."""

    def tokenize(document: Document) -> DocumentOrDrop:
        if document.text != PairReader(source).read(document).text:
            raise MidtrainError(
                f"{document.place}: a step changed its text, and a pair is made of its fields. Take that step out."
            )
        return tokenized_text_pair(document, source, tokenizer)

    return in_batches(each_document(tokenize, items))
