"""The `hf` back end: lm-eval's own, with training's tokenizer, and with batches that fit in the GPU's memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from transformers import GenerationConfig

from data_prep.tokenization.tokenizer import Tokenizer
from evals.backends.base import Backend
from evals.backends.memory import card_bytes, rows_that_fit
from evals.backends.specs import Batch, ScoredModel
from midtrain_common.errors import MidtrainError


class TransformersModel(Backend, HFLM):
    """One copy of an export, whose layers are spread over the visible GPUs if it has several."""

    fixed_batch_size: int

    def __init__(self, model: ScoredModel) -> None:
        self.use_tokenizer(Tokenizer(model.tokenizer))
        self.scored_model = model
        self.own_context = model.architecture.max_length
        self.card = card_bytes()
        self.fixed_batch_size = model.harness.batch_size
        arguments: dict[str, Any] = {"dtype": model.dtype, "device": "cuda" if self.card else "cpu"}
        if self.card and model.gpus > 1:
            arguments["parallelize"] = True
        super().__init__(pretrained=str(model.location), **arguments | model.harness.args)
        # The export's sampling settings are for serving. A score depends on those of its task alone.
        self.model.generation_config = GenerationConfig.from_model_config(self.model.config)

    def answer(self, batch: Batch) -> list[Any]:
        rows = self.fixed_batch_size
        if self.card:
            rows = min(rows, rows_that_fit(self.scored_model, self.card, batch.longest, batch.kind != "generate_until"))
        self.batch_size_per_gpu = rows
        torch.manual_seed(batch.seeds[0])
        try:
            return super().answer(batch)
        except torch.OutOfMemoryError:
            remedy = "Lower lm_eval.batch_size, or raise" if rows > 1 else "Raise"
            raise MidtrainError(
                f"{rows} sequences of {batch.longest:,} tokens do not fit beside the model on "
                f"{self.scored_model.gpus} GPUs. {remedy} lm_eval.gpus."
            ) from None

    def _model_generate(self, *arguments: Any, stop_token_ids: Sequence[int] = (), **settings: Any) -> Any:
        """Takes vLLM's setting `stop_token_ids` too. No stop string can name a control token: decoding drops those."""
        if stop_token_ids:
            settings["eos_token_id"] = [self.training_tokenizer.eod, *stop_token_ids]
        return super()._model_generate(*arguments, **settings)

    def tok_batch_encode(self, strings: list[str], left_truncate_len: int | None = None, **_: Any) -> Any:
        """Returns left-padded input ids and their attention mask, both [batch, longest]."""
        eod = self.training_tokenizer.eod
        encoded = [ids[-(left_truncate_len or 0) :] or [eod] for ids in self.tok_encode(strings)]
        longest = max(map(len, encoded))
        input_ids = [[eod] * (longest - len(ids)) + ids for ids in encoded]
        attention_mask = [[0] * (longest - len(ids)) + [1] * len(ids) for ids in encoded]
        return torch.tensor(input_ids), torch.tensor(attention_mask)

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        """Decodes ids as a continuation: it keeps the space that some decoders strip from the start of a text."""
        decode = partial(super().tok_decode, skip_special_tokens=skip_special_tokens)
        if isinstance(tokens, int) or not self.training_tokenizer.adds_space:
            return decode(tokens)
        prefix = self.training_tokenizer.codec.encode(["a"])[0]
        return decode([*prefix, *tokens])[len(decode(prefix)) :]
