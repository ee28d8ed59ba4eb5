"""Byte-level BPE by fastokens, held to the ids of Hugging Face's tokenizers."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import fastokens
import numpy as np

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

DIGITS_THEN_GPT2 = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
]
# The same cuts in one pattern, which is three times as fast. Spaces before a digit end their piece.
ONE_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
TRIALS = (
    "In 2024,  12345.678\n\n9 + Ⅷ²",
    "\t's  x\r\n \n",
    "It's 中文。 naïve e\u0301 😀\x04\u00a0\u2028",
    "<|endoftext|> <s>",
)
SAMPLE_CHARACTERS = 400
# The two libraries disagree on whether the Mongolian vowel separator is white space.
DISPUTED_SPACE = "\u180e"
Encode = Callable[[Sequence[str]], list[list[int]]]


def with_one_pattern(config: Json) -> Json:
    if config["pre_tokenizer"].get("pretokenizers") != DIGITS_THEN_GPT2:
        return config
    split = {"type": "Split", "pattern": {"Regex": ONE_PATTERN}, "behavior": "Isolated", "invert": False}
    return config | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, DIGITS_THEN_GPT2[1] | {"use_regex": False}]}
    }


class FastEncoder:
    def __init__(self, inner: Any, reference: Encode) -> None:
        self.inner, self.reference = inner, reference

    @staticmethod
    def of(definition: str, reference: Encode) -> "FastEncoder | None":
        """None for a tokenizer that fastokens cannot load, or splits otherwise."""
        config = json.loads(definition)
        if config["model"]["type"] != "BPE" or "ByteLevel" not in json.dumps(config["pre_tokenizer"]):
            return None
        try:
            made = FastEncoder(fastokens.Tokenizer.from_json_str(json.dumps(with_one_pattern(config))), reference)
            added = [f"a {token['content']}b{token['content']} c" for token in config["added_tokens"][:256]]
            return None if made._first_difference([*TRIALS, *added]) else made
        except ValueError:
            return None

    def _flat(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        # fastokens refuses a text with a byte that the vocabulary lacks, which Hugging Face's passes over.
        with suppress(ValueError):
            if not any(DISPUTED_SPACE in text for text in texts):
                ids, edges = self.inner.encode_batch_flat(list(texts), split_special_tokens=True)
                return np.frombuffer(ids, "<i4"), np.frombuffer(edges, "<i8")
        each = [self._flat([text])[0] for text in texts] if len(texts) > 1 else np.array(self.reference(texts), "<i4")
        return np.concatenate(each), np.cumsum([0, *map(len, each)])

    def _first_difference(self, texts: Sequence[str]) -> str | None:
        ids, edges = self._flat(texts)
        pairs = zip(texts, np.split(ids, edges[1:-1]), self.reference(texts), strict=True)
        return next((text for text, ours, theirs in pairs if ours.tolist() != theirs), None)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids, and where each text's start and end. A sample of every batch is checked."""
        sample = [texts[0], texts[-1], next((text for text in texts if not text.isascii()), "")]
        if text := self._first_difference([one[len(one) // 2 :][:SAMPLE_CHARACTERS] for one in sample]):
            raise MidtrainError(
                f"the fast tokenizer splits {text!r} otherwise than Hugging Face's. Set tokenizer.fast to false, and "
                "please report this."
            )
        return self._flat(texts)
