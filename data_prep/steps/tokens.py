"""Tokenizing a stream of documents, and selecting by length."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.source_steps import Length

BATCH_CHARACTERS = 1 << 19
Ids = Sequence[int] | np.ndarray


def in_batches(items: Iterable[DocumentOrDrop]) -> Iterator[list[DocumentOrDrop]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += 100 + (len(item.text) if isinstance(item, Document) else 0)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def tokenized(items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    for batch in in_batches(items):
        encoded = iter(
            tokenizer.encode_corpus([one.text for one in batch if isinstance(one, Document) and one.ids is None])
        )
        for item in batch:
            if not isinstance(item, Document) or item.ids is not None:
                yield item
            elif len(ids := next(encoded)) > len(tokenizer.opening) + 1:
                yield Document(item.id, item.place, item.text, item.fields, ids, item.notes, item.copies)
            else:
                yield item.dropped("empty", "the tokenizer makes no token of it")


def select_by_length(items: Iterable[DocumentOrDrop], rule: Length, tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    """Above `min` and up to `max`, so that buckets which share an edge share no document."""
    for item in tokenized(items, tokenizer):
        if isinstance(item, Document) and not rule.min < (count := len(item.tokens)) <= (rule.max or count):
            yield item.dropped("length", f"{count} tokens")
        else:
            yield item


def prompt_tokens(document: Document, ids: Ids, template: str | None, tokenizer: Tokenizer) -> int:
    """How many of the document's first tokens are its prompt. One that runs on into the response is not."""
    if not template:
        return 0
    if not document.text.startswith(prompt := document.fill(template) or ""):
        raise MidtrainError(f"{document.place}: a step changed its prompt, so the prompt's end is unknown.")
    count = shared_length([*tokenizer.opening, *tokenizer.codec.encode([prompt])[0]], ids)
    # White space at the end of a text may be stripped, or split otherwise than before a word.
    if prompt[-1:].isspace() and not tokenizer.codec.decode([int(token) for token in ids[count : count + 1]]).strip():
        before_word = tokenizer.codec.encode([f"{prompt}a"])[0][:-1]
        return max(count, shared_length([*tokenizer.opening, *before_word], ids))
    return count


def shared_length(first: Ids, second: Ids) -> int:
    """How many tokens two sequences have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
