"""`Backend`, the base of the lm-eval models that answer batches."""

from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM

from data_prep.tokenization.tokenizer import Tokenizer
from evals.backends.specs import Batch


class Backend(TemplateLM):
    """An lm-eval model that tokenizes as training does.

    Left to themselves, lm-eval's back ends may drop a tokenizer's BOS, double it, or end a prompt with its EOS.
    """

    training_tokenizer: Tokenizer
    opening: list[int]
    """The ids that go before every prompt, such as a BOS."""
    fixed_batch_size: int | None = None
    """The size of batches, if answers depend on which requests share one. None if the back end batches by itself."""
    max_length: int
    own_context: int
    """The model's `max_position_embeddings`. `max_length` differs if the recipe or an engine sets another limit."""
    max_gen_toks: int

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.training_tokenizer = tokenizer
        self.opening = tokenizer.opening

    @property
    def prefix_token_id(self) -> int:
        return next(iter(self.training_tokenizer.opening), self.training_tokenizer.eod)

    @property
    def max_scored_length(self) -> int:
        """The most tokens of a context with its continuation. The last is predicted, and not read."""
        return self.max_length + 1

    def tok_encode(self, string: Any, add_special_tokens: bool | None = None, **_: Any) -> Any:
        """Returns the ids of a string, or a list of them for a list of strings.

        A measure may give a prompt for generation as a list of ids, such as a chat with its control tokens. It stays as
        it is.
        """
        if string and not isinstance(string, str) and not isinstance(string[0], str):
            return list(string)
        opening = [] if add_special_tokens is False else self.opening
        strings = [string] if isinstance(string, str) else string
        encoded = [[*opening, *ids] for ids in self.training_tokenizer.codec.encode(strings)]
        return encoded[0] if isinstance(string, str) else encoded

    def answer(self, batch: Batch) -> list[Any]:
        """Returns the answer to each request of a batch."""
        # For a rolling likelihood, lm-eval itself adds the first token of the opening, as `prefix_token_id`.
        self.opening = self.training_tokenizer.opening[batch.kind == "loglikelihood_rolling" :]
        try:
            requests = [Instance(batch.kind, {}, tuple(arguments), 0) for arguments in batch.requests]
            return getattr(self, batch.kind)(requests, disable_tqdm=True)
        finally:
            self.opening = self.training_tokenizer.opening
