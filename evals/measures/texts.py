"""`Texts`, the tokenized documents that a loss is measured on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import xxhash

from data_prep.read.documents import read_documents
from data_prep.shards.dataset import TokenizedDataset
from data_prep.steps.tokens import prompt_tokens
from data_prep.tokenization.tokenizer import Tokenizer, refuse_unknown
from midtrain_common.errors import MidtrainError
from recipes.schema.measures import LossSet


@dataclass(frozen=True)
class Texts:
    """Documents as token ids, framed as in training."""

    documents: list[np.ndarray]
    prompts: list[int]
    """For each document, how many of its first tokens are its prompt, whose loss is masked."""
    byte_corrections: Sequence[int] = ()
    """For each document, its `byte_correction`. Empty for held-out documents, of which only the ids are stored."""
    masks: Sequence[np.ndarray] = ()
    """For each conversation, which of its tokens have a loss. Empty for other documents."""

    def first(self, count: int | None) -> "Texts":
        return Texts(self.documents[:count], self.prompts[:count], self.byte_corrections[:count], self.masks[:count])

    @staticmethod
    def held_out(dataset: TokenizedDataset) -> "Texts":
        """Returns a source's held-out documents."""
        return Texts(list(dataset.held_out()), dataset.held_out_prompts(), masks=dataset.held_out_masks())

    @staticmethod
    def read(loss_set: LossSet, limit: int | None, tokenizer: Tokenizer) -> "Texts":
        """Returns the first `limit` documents of a set's files."""
        documents = list(islice(read_documents(loss_set.files, loss_set.template), limit))
        if not documents:
            raise MidtrainError(f"{', '.join(loss_set.files)} holds no text.")
        encoded = [np.asarray(ids) for ids in tokenizer.encode_documents([document.text for document in documents])]
        refuse_unknown(sum(map(tokenizer.count_unknown, encoded)), sum(map(len, encoded)))
        prompt_lengths = []
        corrections = []
        for document, ids in zip(documents, encoded, strict=True):
            prompt = (document.fill(loss_set.prompt) or "") if loss_set.prompt else ""
            prompt_length = prompt_tokens(document, ids, loss_set.prompt, tokenizer)
            prompt_lengths.append(prompt_length)
            corrections.append(byte_correction(document.text, ids, prompt, prompt_length, tokenizer))
        return Texts(encoded, prompt_lengths, corrections)


def bytes_lost(text: str, ids: np.ndarray, tokenizer: Tokenizer) -> int:
    """Returns how many more UTF-8 bytes a text has than its ids spell."""
    return len(text.encode()) - tokenizer.count_bytes(ids, np.ones(len(ids), bool))


def text_of_first_token(text: str, ids: np.ndarray, tokenizer: Tokenizer) -> str:
    """Returns the start of the text that its first id stands for, and at least one character after any white space."""
    indent = len(text) - len(text.lstrip())
    spelled = tokenizer.codec.decode(ids[:1].tolist()).strip()
    length = len(spelled) if text.startswith(spelled, indent) else 0
    return text[: indent + max(length, 1)]


def byte_correction(text: str, ids: np.ndarray, prompt: str, prompt_length: int, tokenizer: Tokenizer) -> int:
    """Returns how many more UTF-8 bytes the scored part of a document has than its ids spell.

    Ids do not always show their text. A Metaspace tokenizer gives " the" and "the" the same ids, a normalizer drops
    spaces or composes characters, and some tokenizers add a space after every added token. Bits per byte compares
    across tokenizers only if it counts the text as it was written.
    """
    # A document's first token is never predicted, so without a BOS the start of the text is not scored either.
    starts_unscored = max(prompt_length, 1) > len(tokenizer.opening)
    if not starts_unscored:
        return bytes_lost(text, ids, tokenizer)
    # The prompt is encoded as a text of its own here, at whose end a tokenizer may strip white space.
    unscored = prompt.rstrip() or text_of_first_token(text, ids, tokenizer)
    (unscored_ids,) = tokenizer.encode_documents([unscored])
    return bytes_lost(text, ids, tokenizer) - bytes_lost(unscored, np.asarray(unscored_ids), tokenizer)


def tokens_digest(documents: Iterable[np.ndarray]) -> str:
    """Returns a digest of the documents' token ids."""
    state = xxhash.xxh3_64()
    for document in documents:
        state.update(document.astype(np.int32).tobytes())
    return state.hexdigest()
