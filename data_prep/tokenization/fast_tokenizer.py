"""Byte-level BPE by a fast library, with the ids of Hugging Face's `tokenizers`, which is the reference.

Each library splits text by its own version of Unicode's tables. So the first time that a character comes up, both
split it in several contexts, and if they disagree, every text with that character goes to the reference.
"""

import json
import random
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from data_prep.tokenization.fast_libraries import LIBRARIES, Definition, FastEncode, Library
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

TRIAL_TEXTS = (
    "In 2024,  12345.678\n\n9 + Ⅷ²",
    "\t's  x\r\n \n",
    "It's 中文。 naïve e\u0301 😀\x04\u00a0\u2028",
    "<|endoftext|> <s>",
)
"""A library is used only for a tokenizer with which it gives the reference's ids for all of these."""
SAMPLE_CHARACTERS = 128
NEIGHBOURS = "aA1!'ĠĊ"
"""One character of each class that splitting rules tell apart. The last two are how space and newline are spelled."""
CONTEXTS = "a{0}a 1{0}1!{0}! {0}Aa\n{0}\na'{0}a  {0}  "
MIXED_PIECES = (*"aA1!/' \t\r\n", "1111", "  ", "'s", "'LL")
UNTRIED, AGREED, DISPUTED = range(3)
Encode = Callable[[Sequence[str]], list[list[int]]]


def boundary_definition(pre_tokenizer: Json) -> Definition:
    """A tokenizer that merges any byte with one of `NEIGHBOURS`, so that its ids show where a text was split."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = (pair for byte in alphabet for neighbour in NEIGHBOURS for pair in ((neighbour, byte), (byte, neighbour)))
    merges = list(dict.fromkeys(pairs))
    vocab = {token: token_id for token_id, token in enumerate([*alphabet, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {"version": "1.0", "added_tokens": [], "normalizer": None, "pre_tokenizer": pre_tokenizer, "model": model}


def is_settled_letter(character: str) -> bool:
    """Whether it has been a letter without case since 2002. Trying each Chinese or Korean character would be slow."""
    return unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character) == "Lo"


def may_normalize_otherwise(character: str) -> bool:
    """Whether two versions of Unicode may compose or reorder it otherwise. None does so to a new symbol or number."""
    return unicodedata.ucd_3_2_0.category(character) == "Cn" and unicodedata.category(character)[0] not in "SPN"


def non_ascii_code_points(texts: Sequence[str]) -> np.ndarray:
    content = np.frombuffer(b"".join([text.encode() for text in texts if not text.isascii()]), np.uint8)
    return np.frombuffer(content[content > 127].tobytes().decode().encode("utf-32-le"), "<u4")


class CharacterTrials:
    """Knows the characters that a library treats otherwise than the reference, under one tokenizer's rules."""

    def __init__(self, library: Library, definition: Definition) -> None:
        boundaries = boundary_definition(definition["pre_tokenizer"])
        self._reference = tokenizers.Tokenizer.from_str(json.dumps(boundaries))
        self._encode = library(boundaries)
        self._normalizes = definition["normalizer"] is not None
        self._verdicts = np.full(0x110000, UNTRIED, np.uint8)

    def is_disputed(self, character: str) -> bool:
        if self._normalizes and may_normalize_otherwise(character):
            return True
        return not is_settled_letter(character) and self.splits_otherwise(character)

    def splits_otherwise(self, character: str) -> bool:
        return not self._splits_alike(CONTEXTS.format(character))

    def _splits_alike(self, text: str) -> bool:
        return self._encode([text])[0].tolist() == self._reference.encode(text).ids

    def splits_ascii_alike(self) -> bool:
        """Whether the two agree on each ASCII character, and on mixtures that show how they read the pattern itself."""
        rng = random.Random(0)
        mixtures = ("".join(rng.choices(MIXED_PIECES, k=20)) for _ in range(200))
        return all(map(self._splits_alike, [*mixtures, *(CONTEXTS.format(chr(code)) for code in range(128))]))

    def any_disputed(self, texts: Sequence[str]) -> bool:
        """Whether the texts hold a disputed character outside ASCII."""
        code_points = non_ascii_code_points(texts)
        doubtful = code_points[self._verdicts.take(code_points) != AGREED]
        if not len(doubtful):
            return False
        for code_point in np.unique(doubtful[self._verdicts[doubtful] == UNTRIED]).tolist():
            self._verdicts[code_point] = DISPUTED if self.is_disputed(chr(code_point)) else AGREED
        return bool((self._verdicts[doubtful] == DISPUTED).any())


class FastEncoder:
    """A library's `encode`, with the `reference` function whose ids it must give."""

    def __init__(self, encode: FastEncode, trials: CharacterTrials, reference: Encode) -> None:
        self.library_encode = encode
        self.trials = trials
        self.reference = reference

    @staticmethod
    def load(
        definition: Definition, reference: Encode, libraries: Sequence[Library] = LIBRARIES
    ) -> "FastEncoder | None":
        """The encoder of the first library that loads the tokenizer and passes the trials, if any does."""
        if definition["model"]["type"] != "BPE" or "ByteLevel" not in json.dumps(definition["pre_tokenizer"]):
            return None
        with_added = [f"a {token['content']}b{token['content']} c" for token in definition["added_tokens"][:256]]
        for library in libraries:
            try:
                encoder = FastEncoder(library(definition), CharacterTrials(library, definition), reference)
            except ValueError:
                continue
            if encoder.trials.splits_ascii_alike() and encoder._first_disagreement([*TRIAL_TEXTS, *with_added]) is None:
                return encoder
        return None

    def _encode_unchecked(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode` without the check of a sample. Halving the batch finds the texts that need the reference."""
        if not self.trials.any_disputed(texts):
            try:
                return self.library_encode(texts)
            except ValueError:
                # The libraries raise for a text with a byte that the vocabulary lacks, which the reference passes over.
                pass
        if len(texts) == 1:
            return [np.array(self.reference(texts)[0], np.uint32)]
        middle = len(texts) // 2
        return self._encode_unchecked(texts[:middle]) + self._encode_unchecked(texts[middle:])

    def _first_disagreement(self, texts: Sequence[str]) -> str | None:
        """The first of the texts for which the two libraries give different ids."""
        encodings = zip(texts, self._encode_unchecked(texts), self.reference(texts), strict=True)
        return next((text for text, fast_ids, reference_ids in encodings if fast_ids.tolist() != reference_ids), None)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each of one or more texts, as uint32.

        A piece of one text is encoded by the reference too, and a difference raises.
        """
        text = next((text for text in texts if not text.isascii()), texts[0])
        sample = text[len(text) // 2 : len(text) // 2 + SAMPLE_CHARACTERS]
        if self._first_disagreement([sample]) is not None:
            raise MidtrainError(
                f"the fast tokenizer splits {sample!r} otherwise than Hugging Face's. Set tokenizer.fast to false, "
                "and please report this."
            )
        return self._encode_unchecked(texts)
