"""lm-eval's back ends, with the tokenizer and the framing of training, and with no prompt cut in silence."""

from functools import partial
from typing import Any

import torch
from lm_eval.api.registry import get_model
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import GenerationConfig

from data_prep.tokenization.tokenizer import Tokenizer
from evals.harness.jobs import HarnessJob
from midtrain_common.errors import MidtrainError


class TokenizerMixin:
    """Left to themselves, the back ends may drop a tokenizer's opening, double it, or end a prompt with its EOS."""

    framing: Tokenizer
    opening: list[int]
    may_truncate = False
    truncated = 0
    max_length: int
    max_gen_toks: int

    def tok_encode(self, string: Any, add_special_tokens: bool | None = None, **_: Any) -> Any:
        opening = [] if add_special_tokens is False else self.opening
        encoded = [
            [*opening, *ids] for ids in self.framing.codec.encode([string] if isinstance(string, str) else string)
        ]
        return encoded[0] if isinstance(string, str) else encoded

    def tok_batch_encode(self, strings: list[str], left_truncate_len: int | None = None, **_: Any) -> Any:
        encoded = [ids[-(left_truncate_len or 0) :] or [self.framing.eod] for ids in self.tok_encode(strings)]
        width = max(map(len, encoded))
        tokens = [[self.framing.eod] * (width - len(ids)) + ids for ids in encoded]
        return torch.tensor(tokens), torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in encoded])

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        """An answer continues its prompt, so it keeps the space that some decoders take off the start of a text."""
        decode = partial(super().tok_decode, skip_special_tokens=skip_special_tokens)  # type: ignore[misc]
        if isinstance(tokens, int) or not self.framing.adds_space:
            return decode(tokens)
        before = self.framing.codec.encode(["a"])[0]
        return decode([*before, *tokens])[len(decode(before)) :]

    def _admit(self, lengths: list[int]) -> None:
        over = [length for length in lengths if length > self.max_length]
        if over and not self.may_truncate:
            raise MidtrainError(
                f"{len(over):,} of {len(lengths):,} prompts do not fit in the model's {self.max_length:,} tokens with "
                f"their answers; the longest needs {max(over):,}. Lower num_fewshot or max_new_tokens, or set "
                "truncate: true on the task."
            )
        self.truncated += len(over)

    def _loglikelihood_tokens(self, requests: list, **named: Any) -> Any:
        # The last token is predicted, and not read. Windows of a rolling likelihood have no key, and always fit.
        self._admit([len(context) + len(answer) - 1 for key, context, answer in requests if key])
        return super()._loglikelihood_tokens(requests, **named)  # type: ignore[misc]

    def loglikelihood_rolling(self, requests: list, **named: Any) -> Any:
        """lm-eval puts the prefix token first by itself."""
        self.opening = self.framing.opening[1:]
        try:
            return super().loglikelihood_rolling(requests, **named)  # type: ignore[misc]
        finally:
            self.opening = self.framing.opening

    def generate_until(self, requests: list, **named: Any) -> Any:
        room = [normalize_gen_kwargs(one.args[1], self.max_gen_toks)["max_gen_toks"] for one in requests]
        if max(room, default=0) >= self.max_length:
            raise MidtrainError(f"answers of {max(room):,} tokens leave no room for a prompt. Lower max_new_tokens.")
        self._admit([len(self.tok_encode(one.args[0])) + own for one, own in zip(requests, room, strict=True)])
        return super().generate_until(requests, **named)  # type: ignore[misc]


def load_model(job: HarnessJob) -> Any:
    tokenizer, harness = Tokenizer(job.tokenizer), job.harness
    arguments: dict[str, Any] = {"dtype": "float32" if job.precision == "fp32" else "bfloat16"}
    if harness.backend == "hf":
        arguments |= {"batch_size": harness.batch_size, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    else:
        arguments |= {"generation_config": "vllm"}
    prefix = (tokenizer.opening or [tokenizer.eod])[0]
    kind = type(
        "Model", (TokenizerMixin, get_model(harness.backend)), {"framing": tokenizer, "opening": tokenizer.opening}
    )
    model = kind(pretrained=str(job.export), prefix_token_id=prefix, **arguments | harness.args)
    if harness.backend == "hf":
        # The export's sampling settings are for serving. A score depends on those of its task alone.
        model.model.generation_config = GenerationConfig.from_model_config(model.model.config)
    return model
