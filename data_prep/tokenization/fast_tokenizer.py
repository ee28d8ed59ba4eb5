"""Byte-level BPE by the `fastokens` library, checked against Hugging Face's `tokenizers`, which is the reference."""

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
"""A common pair of pre-tokenizers: single digits are split off, and then GPT-2's pattern splits the rest."""
MERGED_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
"""The same splits in one pattern, which is three times as fast. Spaces before a digit end their piece."""
TRIAL_TEXTS = (
    "In 2024,  12345.678\n\n9 + Ⅷ²",
    "\t's  x\r\n \n",
    "It's 中文。 naïve e\u0301 😀\x04\u00a0\u2028",
    "<|endoftext|> <s>",
)
"""fastokens is used only for a tokenizer with which it gives the reference's ids for all of these."""
SAMPLE_CHARACTERS = 400
DISPUTED_SPACE = "\u180e"
"""The Mongolian vowel separator. The two libraries disagree on whether it is white space."""
Encode = Callable[[Sequence[str]], list[list[int]]]


def with_merged_pattern(definition: Json) -> Json:
    """The content of a tokenizer.json, with MERGED_PATTERN in place of DIGITS_THEN_GPT2 if it has those."""
    if definition["pre_tokenizer"].get("pretokenizers") != DIGITS_THEN_GPT2:
        return definition
    split = {"type": "Split", "pattern": {"Regex": MERGED_PATTERN}, "behavior": "Isolated", "invert": False}
    byte_level = DIGITS_THEN_GPT2[1] | {"use_regex": False}
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]}}


class FastEncoder:
    """A `fastokens.Tokenizer`, with the `reference` function whose ids it must give."""

    def __init__(self, tokenizer: Any, reference: Encode) -> None:
        self.tokenizer = tokenizer
        self.reference = reference

    @staticmethod
    def load(text: str, reference: Encode) -> "FastEncoder | None":
        """The encoder of a tokenizer.json's text, or None if fastokens cannot load it or gives other ids."""
        definition = json.loads(text)
        if definition["model"]["type"] != "BPE" or "ByteLevel" not in json.dumps(definition["pre_tokenizer"]):
            return None
        with_added = [f"a {token['content']}b{token['content']} c" for token in definition["added_tokens"][:256]]
        try:
            tokenizer = fastokens.Tokenizer.from_json_str(json.dumps(with_merged_pattern(definition)))
            encoder = FastEncoder(tokenizer, reference)
            return None if encoder._first_disagreement([*TRIAL_TEXTS, *with_added]) else encoder
        except ValueError:
            return None

    def _encode_unchecked(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """`encode` without the check of a sample. A text that fastokens is known to get wrong goes to the reference."""
        # fastokens raises for a text with a byte that the vocabulary lacks, which the reference passes over.
        with suppress(ValueError):
            if not any(DISPUTED_SPACE in text for text in texts):
                ids, offsets = self.tokenizer.encode_batch_flat(list(texts), split_special_tokens=True)
                return np.frombuffer(ids, "<i4"), np.frombuffer(offsets, "<i8")
        if len(texts) > 1:
            ids_by_text = [self._encode_unchecked([text])[0] for text in texts]
        else:
            ids_by_text = [np.array(ids, "<i4") for ids in self.reference(texts)]
        return np.concatenate(ids_by_text), np.cumsum([0, *map(len, ids_by_text)])

    def _first_disagreement(self, texts: Sequence[str]) -> str | None:
        """The first of the texts for which the two libraries give different ids."""
        ids, offsets = self._encode_unchecked(texts)
        encodings = zip(texts, np.split(ids, offsets[1:-1]), self.reference(texts), strict=True)
        return next((text for text, fast_ids, reference_ids in encodings if fast_ids.tolist() != reference_ids), None)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts end to end [tokens], and where each text's start, with the total last [texts + 1].

        Pieces of three of the texts are encoded by the reference too, and a difference raises.
        """
        sample = [texts[0], texts[-1], next((text for text in texts if not text.isascii()), "")]
        if disputed := self._first_disagreement([text[len(text) // 2 :][:SAMPLE_CHARACTERS] for text in sample]):
            raise MidtrainError(
                f"the fast tokenizer splits {disputed!r} otherwise than Hugging Face's. Set tokenizer.fast to false, "
                "and please report this."
            )
        return self._encode_unchecked(texts)
