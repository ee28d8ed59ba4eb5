"""`EngineModel`, the back end of inference engines. They get token ids, so their own tokenizers encode nothing."""

from itertools import islice
from typing import Any, Protocol

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from data_prep.tokenization.tokenizer import Tokenizer
from evals.backends.base import Backend
from evals.backends.specs import Batch, ScoredModel
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import PassingFault
from midtrain_common.files import Json
from recipes.schema.base import as_list

NEUTRAL_SAMPLING = {
    "temperature": 0.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
"""All are sent with each request, or a server would fill them in from the model's generation_config.json."""
DEFAULT_NEW_TOKENS = 256
"""lm-eval's, for a task that sets none."""


class Engine(Protocol):
    """vLLM's process, or a server."""

    max_length: int | None

    def score(self, sequences: list[list[int]], counts: list[int]) -> list[tuple[list[float], bool]]:
        """Returns the log-probabilities of each sequence's last `count` tokens, and whether all are the likeliest."""

    def generate(self, prompts: list[list[int]], settings: list[Json]) -> list[tuple[str, str]]:
        """Returns each prompt's continuation, and why it ended. The settings are named as in `vllm.SamplingParams`."""


class EngineModel(Backend):
    """Turns lm-eval's requests into an `Engine`'s."""

    def __init__(self, model: ScoredModel, engine: Engine) -> None:
        super().__init__()
        self.use_tokenizer(Tokenizer(model.tokenizer))
        self.engine = engine
        self.own_context = model.architecture.max_length
        max_length = model.given_max_length or self.own_context
        self.max_length = min(max_length, engine.max_length or max_length)
        self.max_gen_toks = model.harness.args.get("max_gen_toks", DEFAULT_NEW_TOKENS)
        self.stop_ids = sorted({self.eot_token_id, *as_list(model.architecture.config.get("eos_token_id"))} - {None})
        self.seeds: list[int] = []
        """Those of the batch being answered."""

    @property
    def eot_token_id(self) -> int:
        return self.training_tokenizer.eod

    @property
    def max_scored_length(self) -> int:
        """An engine reads the last token too, and must have room to generate one more."""
        return self.max_length - 1

    def answer(self, batch: Batch) -> list[Any]:
        self.seeds = batch.seeds
        return super().answer(batch)

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        sequences = [(context + continuation)[-self.max_scored_length :] for _, context, continuation in requests]
        counts = [len(continuation) for _, _, continuation in requests]
        if not all(0 < count < len(sequence) for count, sequence in zip(counts, sequences, strict=True)):
            raise MidtrainError(f"an answer has no tokens, or fills all of the model's {self.max_length:,}.")
        return [(sum(logprobs), is_greedy) for logprobs, is_greedy in self.engine.score(sequences, counts)]

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        windows_by_text = [
            list(get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_scored_length - 1, 1))
            for (text,) in (request.args for request in requests)
        ]
        windows = [(None, *make_disjoint_window(window)) for of_text in windows_by_text for window in of_text]
        answers = iter(self._loglikelihood_tokens(windows))
        return [sum(logprob for logprob, _ in islice(answers, len(of_text))) for of_text in windows_by_text]

    def _sampling_settings(self, gen_kwargs: Json, seed: int) -> Json:
        given = dict(normalize_gen_kwargs(gen_kwargs, self.max_gen_toks))
        # With `do_sample` false, the temperature is now 0.
        del given["do_sample"]
        stop = [text for text in given.pop("until") if text]
        max_tokens = given.pop("max_gen_toks")
        stop_ids = sorted({*self.stop_ids, *given.pop("stop_token_ids", ())})
        if given.get("num_beams") == 1:
            del given["num_beams"]
        if unknown := given.keys() - NEUTRAL_SAMPLING:
            raise MidtrainError(f"only the 'hf' back end takes the generation setting '{min(unknown)}'.")
        # Unless told to ignore its EOS, vLLM also stops at each token that generation_config.json lists.
        ending = {"max_tokens": max_tokens, "stop": stop, "ignore_eos": True, "stop_token_ids": stop_ids}
        return NEUTRAL_SAMPLING | given | ending | {"seed": seed}

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        prompts = []
        all_settings = []
        for request, seed in zip(requests, self.seeds, strict=True):
            text, gen_kwargs = request.args
            settings = self._sampling_settings(gen_kwargs, seed)
            prompts.append(self.tok_encode(text)[settings["max_tokens"] - self.max_length :] or [self.eot_token_id])
            all_settings.append(settings)
        answers = []
        for (text, reason), settings in zip(self.engine.generate(prompts, all_settings), all_settings, strict=True):
            if reason not in ("stop", "length"):
                raise PassingFault(f"the engine broke an answer off, for the reason {reason!r}.")
            answers.append(postprocess_generated_text(text, settings["stop"], None))
        return answers
