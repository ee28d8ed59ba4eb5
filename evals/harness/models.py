"""lm-eval's back ends, changed to tokenize as training does, to truncate no prompt silently, and to resume."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.registry import get_model
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import GenerationConfig

from data_prep.tokenization.tokenizer import Tokenizer
from evals.harness.jobs import HarnessJob
from evals.harness.journal import AnswerJournal, request_key
from midtrain_common.errors import MidtrainError


class TokenizerMixin:
    """Makes a back end use training's tokenizer, and refuse or count the prompts that do not fit.

    Left to themselves, the back ends may drop a tokenizer's BOS, double it, or end a prompt with its EOS.
    """

    training_tokenizer: Tokenizer
    opening: list[int]
    """The ids that go before every prompt, such as a BOS."""
    may_truncate = False
    truncated = 0
    """The number of prompts that lost their start."""
    # The back end defines these two.
    max_length: int
    max_gen_toks: int

    def tok_encode(self, string: Any, add_special_tokens: bool | None = None, **_: Any) -> Any:
        """Returns the ids of a string, or a list of them for a list of strings."""
        opening = [] if add_special_tokens is False else self.opening
        strings = [string] if isinstance(string, str) else string
        encoded = [[*opening, *ids] for ids in self.training_tokenizer.codec.encode(strings)]
        return encoded[0] if isinstance(string, str) else encoded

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
        decode = partial(super().tok_decode, skip_special_tokens=skip_special_tokens)  # type: ignore[misc]
        if isinstance(tokens, int) or not self.training_tokenizer.adds_space:
            return decode(tokens)
        prefix = self.training_tokenizer.codec.encode(["a"])[0]
        return decode([*prefix, *tokens])[len(decode(prefix)) :]

    def _refuse_or_count_too_long(self, lengths: list[int]) -> None:
        too_long = [length for length in lengths if length > self.max_length]
        if too_long and not self.may_truncate:
            raise MidtrainError(
                f"{len(too_long):,} of {len(lengths):,} prompts do not fit in the model's {self.max_length:,} tokens "
                f"with their answers; the longest needs {max(too_long):,}. Lower num_fewshot or max_new_tokens, or set "
                "truncate: true on the task."
            )
        self.truncated += len(too_long)

    def _loglikelihood_tokens(self, requests: list, **kwargs: Any) -> Any:
        # The last token is predicted, and not read. Windows of a rolling likelihood have no args, and always fit.
        lengths = [len(context) + len(continuation) - 1 for args, context, continuation in requests if args]
        self._refuse_or_count_too_long(lengths)
        return super()._loglikelihood_tokens(requests, **kwargs)  # type: ignore[misc]

    def loglikelihood_rolling(self, requests: list, **kwargs: Any) -> Any:
        # Here lm-eval itself adds the first token of the opening, as `prefix_token_id`.
        self.opening = self.training_tokenizer.opening[1:]
        try:
            return super().loglikelihood_rolling(requests, **kwargs)  # type: ignore[misc]
        finally:
            self.opening = self.training_tokenizer.opening

    def generate_until(self, requests: list, **kwargs: Any) -> Any:
        lengths = []
        for prompt, gen_kwargs in (request.args for request in requests):
            new_tokens = normalize_gen_kwargs(gen_kwargs, self.max_gen_toks)["max_gen_toks"]
            if new_tokens >= self.max_length:
                raise MidtrainError(
                    f"answers of {new_tokens:,} tokens leave no room for a prompt. Lower max_new_tokens."
                )
            lengths.append(len(self.tok_encode(prompt)) + new_tokens)
        self._refuse_or_count_too_long(lengths)
        return super().generate_until(requests, **kwargs)  # type: ignore[misc]


class JournalMixin:
    """Makes a back end record its answers, and skip the requests that an interrupted attempt has answered."""

    journal: AnswerJournal | None = None
    cache_hook: Any

    @contextmanager
    def journaling(self, path: Path) -> Iterator[None]:
        """While this lasts, answers are taken from the file `path` and added to it."""
        previous_hook = self.cache_hook
        with closing(AnswerJournal(path)) as journal:
            self.journal = journal
            self.cache_hook = journal
            try:
                yield
            finally:
                self.journal = None
                self.cache_hook = previous_hook

    def _loglikelihood_tokens(self, requests: list, **kwargs: Any) -> Any:
        run = partial(super()._loglikelihood_tokens, **kwargs)  # type: ignore[misc]
        if not self.journal:
            return run(requests)
        keys = [request_key("loglikelihood", args) if args else None for args, _, _ in requests]
        return self.journal.answer(requests, keys, run)

    def generate_until(self, requests: list, **kwargs: Any) -> Any:
        generate = partial(super().generate_until, **kwargs)  # type: ignore[misc]
        if not self.journal:
            return generate(requests)

        def run(remaining: list) -> list[str]:
            if len(remaining) < len(requests):
                # With the first attempt's seed, a prompt's remaining samples could repeat its recorded ones.
                torch.manual_seed(len(requests) - len(remaining))
            return generate(remaining)

        # A key omits the generation settings, so a prompt that is asked under several is always answered anew.
        settings_by_prompt = defaultdict(set)
        for prompt, gen_kwargs in (request.args for request in requests):
            settings_by_prompt[prompt].add(repr(gen_kwargs))
        keys = [
            request_key("generate_until", request.args) if len(settings_by_prompt[request.args[0]]) == 1 else None
            for request in requests
        ]
        return self.journal.answer(requests, keys, run)


def load_model(job: HarnessJob) -> Any:
    """Returns the job's export as an lm-eval `LM` with both mixins."""
    tokenizer = Tokenizer(job.tokenizer)
    harness = job.harness
    model_args: dict[str, Any] = {"dtype": "float32" if job.precision == "fp32" else "bfloat16"}
    if harness.backend == "hf":
        model_args |= {"batch_size": harness.batch_size, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    else:
        model_args |= {"generation_config": "vllm"}
    # TokenizerMixin comes first, so that it counts the truncated prompts among the recorded answers too.
    bases = (TokenizerMixin, JournalMixin, get_model(harness.backend))
    model_class = type("Model", bases, {"training_tokenizer": tokenizer, "opening": tokenizer.opening})
    prefix_token_id = tokenizer.opening[0] if tokenizer.opening else tokenizer.eod
    model = model_class(pretrained=str(job.export), prefix_token_id=prefix_token_id, **model_args | harness.args)
    if harness.backend == "hf":
        # The export's sampling settings are for serving. A score depends on those of its task alone.
        model.model.generation_config = GenerationConfig.from_model_config(model.model.config)
    return model
