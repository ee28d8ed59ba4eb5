"""`Sampler`: a whole copy of the model on each rank, which writes responses at temperature 1."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from data_prep.tokenization.tokenizer import Tokenizer
from megatron_ext.checkpoint.formats.megatron_names import RowRange
from megatron_ext.checkpoint.generation_config import generation_config
from megatron_ext.config.architecture import Architecture
from recipes.schema.rlvr import Rlvr


class Request(NamedTuple):
    """A prompt, and a seed for each response that is wanted."""

    prompt: list[int]
    seeds: list[int]


class Sample(NamedTuple):
    """One response. Its tokens include the one that ended it."""

    tokens: list[int]
    log_probs: list[float]
    """Each token's log-probability under the sampler."""
    is_truncated: bool
    """Whether it reached `max_new_tokens` without an end."""


@dataclass(frozen=True)
class Stops:
    """What ends a response."""

    tokenizer: Tokenizer
    ids: frozenset[int]
    strings: tuple[str, ...]

    @staticmethod
    def of(architecture: Architecture, tokenizer: Tokenizer, ids: Iterable[int], strings: Iterable[str]) -> "Stops":
        """Returns the stops that the model's export names, with these further ones."""
        settings = generation_config(architecture)

        def listed(key: str) -> list:
            value = settings.get(key)
            return [] if value is None else value if isinstance(value, list) else [value]

        all_ids = {tokenizer.eod, *listed("eos_token_id"), *ids}
        known_ids = frozenset(token_id for token_id in all_ids if token_id < tokenizer.size)
        return Stops(tokenizer, known_ids, (*listed("stop_strings"), *strings))

    def have_ended(self, tokens: Sequence[int]) -> bool:
        """Whether the newest token ends the response."""
        if tokens[-1] in self.ids:
            return True
        if not self.strings:
            return False
        # No token is shorter than a byte.
        tail = self._decode(tokens[-max(len(string.encode()) for string in self.strings) :])
        return any(string in tail for string in self.strings)

    def text_of(self, tokens: Sequence[int]) -> str:
        """Returns a response's text, without what ended it."""
        text = self._decode(tokens[:-1] if tokens[-1] in self.ids else tokens)
        return text[: min((text.index(string) for string in self.strings if string in text), default=None)]

    def _decode(self, tokens: Sequence[int]) -> str:
        """Keeps the space that some decoders strip from the start of a text, which may be a program's indentation."""
        codec = self.tokenizer.codec
        prefix = codec.encode(["a"])[0] if self.tokenizer.adds_space else []
        return codec.decode([*prefix, *tokens])[len(codec.decode(prefix)) :]


def without_padding(architecture: Architecture, vocab_size: int) -> Architecture:
    """Returns the model with only the rows that the tokenizer has tokens for, so that no other can be sampled."""
    return architecture.with_config(vocab_size=min(vocab_size, architecture.vocab_size), pad_token_id=None)


@dataclass(frozen=True)
class SamplerSetup:
    """What any kind of sampler is made from."""

    architecture: Architecture
    """Without vocabulary padding."""
    dtype: torch.dtype
    stops: Stops
    design: Rlvr
    seq_len: int
    tokenizer_folder: Path
    scratch: Path
    """A folder that all ranks see, and that the sampler may fill and must delete."""


class Sampler(ABC):
    """All ranks call `load` and `close` together. Each samples by itself, between a `load` and a `release`."""

    def __init__(self, setup: SamplerSetup) -> None:
        self.setup = setup

    @abstractmethod
    def load(self, weights: Iterable[tuple[RowRange, Tensor]]) -> None:
        """Replaces all weights."""

    @abstractmethod
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        """Returns a response for each seed of each request."""

    @abstractmethod
    def release(self) -> None:
        """Gives the GPU memory of the weights and the cache back, for the trainer's activations."""

    def close(self) -> None:  # noqa: B027 (not every sampler has something to end)
        """Ends whatever the sampler has started."""
