"""Tokenizing a stream of documents in batches, and counting the tokens of a document's prompt."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError

BATCH_CHARACTERS = 1 << 19
ITEM_CHARACTERS = 100
"""What any item adds to its batch's size, so that a batch of drops or tiny documents is bounded too."""
Ids = Sequence[int] | np.ndarray


def in_batches(items: Iterable[DocumentOrDrop]) -> Iterator[list[DocumentOrDrop]]:
    """The items in order, in lists of about BATCH_CHARACTERS of text. The last list may be empty."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += ITEM_CHARACTERS + (len(item.text) if isinstance(item, Document) else 0)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch


def tokenized(items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    """The items, with token ids on every document. One that has only its BOS and EOD tokens is dropped."""
    for batch in in_batches(items):
        texts = [item.text for item in batch if isinstance(item, Document) and item.ids is None]
        encoded = iter(tokenizer.encode_corpus(texts))
        for item in batch:
            if not isinstance(item, Document) or item.ids is not None:
                yield item
            elif len(ids := next(encoded)) > len(tokenizer.opening) + 1:
                # Not by dataclasses.replace, which is slower, and every document of every source passes here.
                yield Document(item.id, item.place, item.text, item.fields, ids, item.notes, item.copies)
            else:
                yield item.dropped("empty", "the tokenizer makes no token of it")


def prompt_tokens(document: Document, ids: Ids, template: str | None, tokenizer: Tokenizer) -> int:
    """How many of the document's first `ids` are its prompt. A token that runs on into the response is not counted."""
    if not template:
        return 0
    prompt = document.fill(template) or ""
    if not document.text.startswith(prompt):
        raise MidtrainError(f"{document.place}: a step changed its prompt, so the prompt's end is unknown.")
    count = shared_length([*tokenizer.opening, *tokenizer.codec.encode([prompt])[0]], ids)
    # White space at the end of a text may be stripped, or split otherwise than before a word.
    if prompt[-1:].isspace() and not tokenizer.codec.decode([int(token) for token in ids[count : count + 1]]).strip():
        before_word = tokenizer.codec.encode([f"{prompt}a"])[0][:-1]
        return max(count, shared_length([*tokenizer.opening, *before_word], ids))
    return count


def shared_length(first: Ids, second: Ids) -> int:
    """The length of the common prefix of two token sequences."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((position for position, (left, right) in pairs if left != right), min(len(first), len(second)))
