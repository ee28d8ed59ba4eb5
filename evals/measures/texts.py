"""The documents that a loss is measured on."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from data_prep.read.documents import read_documents
from data_prep.shards.dataset import TokenizedDataset
from data_prep.steps.tokens import prompt_tokens
from data_prep.tokenization.tokenizer import Tokenizer, refuse_unknown
from midtrain_common.errors import MidtrainError
from recipes.schema.evals import LossSet


@dataclass(frozen=True)
class Texts:
    documents: list[np.ndarray]
    prompts: list[int]
    """How many of each one's first tokens are given, and not scored."""

    def first(self, count: int | None) -> "Texts":
        return Texts(self.documents[:count], self.prompts[:count])

    @staticmethod
    def held_out(corpus: TokenizedDataset) -> "Texts":
        return Texts(list(corpus.held_out()), corpus.held_out_prompts())

    @staticmethod
    def read(item: LossSet, limit: int | None, tokenizer: Tokenizer) -> "Texts":
        if not (found := list(islice(read_documents(item.files, item.template), limit))):
            raise MidtrainError(f"{', '.join(item.files)} holds no text.")
        encoded = tokenizer.encode_documents([document.text for document in found])
        refuse_unknown(sum(map(tokenizer.count_unknown, encoded)), sum(map(len, encoded)))
        prompts = [prompt_tokens(one, ids, item.prompt, tokenizer) for one, ids in zip(found, encoded, strict=True)]
        return Texts(list(map(np.asarray, encoded)), prompts)
