"""The libraries that encode byte-level BPE faster than Hugging Face's `tokenizers`, and what each needs to do so."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from typing import Any

import msgspec
import numpy as np
import psutil
from tokenizers import pre_tokenizers

from data_prep.tokenization.tokenizer_settings import TOKEN_FLAGS
from midtrain_common.files import Json

Definition = dict[str, Any]
"""The content of a tokenizer.json, as `tokenizers` writes it."""
FastEncode = Callable[[Sequence[str]], list[np.ndarray]]
"""Gives each text's ids as uint32. A quoted special token is text."""
Library = Callable[[Definition], FastEncode]
"""Loads a tokenizer, or raises ValueError if the library does not support it."""

DIGITS_THEN_GPT2 = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
]
"""A common pair of pre-tokenizers: single digits are split off, and then GPT-2's pattern splits the rest."""
MERGED_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
"""The same splits in one pattern, which is three times as fast. Spaces before a digit end their piece."""
NO_BYTE = re.compile("[^!-~¡-¬®-Ń]")
"""A character that stands for no byte in a byte-level vocabulary."""
UNPRINTABLE_BYTES = [byte for byte in range(256) if NO_BYTE.match(chr(byte))]
BYTE_BY_STAND_IN = dict(enumerate(UNPRINTABLE_BYTES, 256))
"""A printable byte is spelled as itself, and the others as U+0100 and the characters after it."""
CACHE_BYTES = 72 << 20
"""How far a process may grow before gigatoken is loaded anew. Its cache of words has no bound of its own."""


def token_bytes(token: str) -> bytes:
    """The bytes that a byte-level token stands for. One that is not spelled in bytes stands for its own text."""
    return token.encode() if NO_BYTE.search(token) else token.translate(BYTE_BY_STAND_IN).encode("latin-1")


def with_merged_pattern(definition: Definition) -> Definition:
    """The definition, with MERGED_PATTERN in place of DIGITS_THEN_GPT2 if it has those."""
    if definition["pre_tokenizer"].get("pretokenizers") != DIGITS_THEN_GPT2:
        return definition
    split = {"type": "Split", "pattern": {"Regex": MERGED_PATTERN}, "behavior": "Isolated", "invert": False}
    byte_level = DIGITS_THEN_GPT2[1] | {"use_regex": False}
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]}}


class Fastokens:
    """The `FastEncode` of fastokens, which takes any pattern."""

    def __init__(self, definition: Definition) -> None:
        import fastokens

        self._tokenizer = fastokens.Tokenizer.from_json_str(
            msgspec.json.encode(with_merged_pattern(definition)).decode()
        )

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        id_bytes, offsets = self._tokenizer.encode_batch_flat(list(texts), split_special_tokens=True)
        ids = np.frombuffer(id_bytes, "<u4")
        return [ids[start:end] for start, end in pairwise(np.frombuffer(offsets, "<i8").tolist())]


def splits_by_patterns_alone(pre_tokenizer: Json) -> bool:
    """Whether each match of a pattern is a piece, and nothing else splits a text or adds to it.

    gigatoken reads only the patterns of a pre-tokenizer, and takes the rest for granted.
    """
    *splits, last = pre_tokenizer["pretokenizers"] if pre_tokenizer["type"] == "Sequence" else [pre_tokenizer]
    # Keeping only the matches is the same, with a single pattern that matches all of a text.
    behaviours = [("Isolated", False), ("Removed", True)] if len(splits) == 1 else [("Isolated", False)]
    return (
        last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and last["use_regex"] == (not splits)
        and all(split["type"] == "Split" and "Regex" in split["pattern"] for split in splits)
        and all((split["behavior"], split["invert"]) in behaviours for split in splits)
    )


def may_hide(special: str, ordinary: str) -> bool:
    """Whether a text can hold an ordinary token that starts inside a special one.

    The reference then passes over both, and a library that knows only the ordinary token would not.
    """
    return any(
        special[start:].startswith(ordinary) or ordinary.startswith(special[start:]) for start in range(len(special))
    )


def has_plain_added_tokens(definition: Definition) -> bool:
    """Whether each added token that a text may give is simply looked for in the text as it is."""
    specials = [token["content"] for token in definition["added_tokens"] if token["special"]]
    ordinary = [token for token in definition["added_tokens"] if not token["special"]]
    normalized_flags = {token["normalized"] for token in ordinary}
    return (
        not any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in ordinary)
        and normalized_flags in ([set(), {False}] if definition["normalizer"] else [set(), {False}, {True}])
        and not any(may_hide(special, token["content"]) for special in specials for token in ordinary)
    )


def for_gigatoken(definition: Definition) -> Definition:
    """The definition, changed so that gigatoken reads it as the reference does. Raises ValueError if none will do."""
    model = definition["model"]
    unread_keys = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    if any(map(model.get, unread_keys)) or not splits_by_patterns_alone(definition["pre_tokenizer"]):
        raise ValueError(f"gigatoken would not follow {json.dumps(definition['pre_tokenizer'])} or the model's options")
    if not has_plain_added_tokens(definition):
        raise ValueError("gigatoken would match the added tokens otherwise")
    vocab = model["vocab"]
    # The reference's model never gives a token that is not spelled in bytes. gigatoken would take it for its UTF-8.
    if NO_BYTE.search("".join(vocab)):
        vocab = {token: token_id for token, token_id in vocab.items() if not NO_BYTE.search(token)}
    ordinary = [token for token in definition["added_tokens"] if not token["special"]]
    return definition | {"added_tokens": ordinary, "model": model | {"vocab": vocab}}


class Gigatoken:
    """The `FastEncode` of gigatoken, which is the fastest, and knows only the patterns of common tokenizers."""

    def __init__(self, definition: Definition) -> None:
        self._json = msgspec.json.encode(for_gigatoken(definition))
        self._load()

    def _load(self) -> None:
        import gigatoken

        self._tokenizer: Any = None
        try:
            self._tokenizer = gigatoken.Tokenizer.from_json(self._json).backend
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        self._memory_limit = psutil.Process().memory_info().rss + CACHE_BYTES
        self._unwatched_characters = 0

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._unwatched_characters > CACHE_BYTES >> 7:
            self._unwatched_characters = 0
            if psutil.Process().memory_info().rss > self._memory_limit:
                self._load()
        self._unwatched_characters += sum(map(len, texts))
        # Not by encode_batch, which imports awkward and pandas, and holds a second cache.
        return list(map(self._tokenizer.encode, texts))


class GigatokenWithDigits:
    """The `FastEncode` of gigatoken for DIGITS_THEN_GPT2, which it does not know.

    An added token splits a text just as `Digits` does, so each numeric character becomes one. Outside ASCII it gets
    a spare id, which is then replaced by the model's tokens for it. So does a byte that the vocabulary lacks, since
    gigatoken needs all 256, but a text with such a byte raises ValueError.
    """

    def __init__(self, definition: Definition) -> None:
        has_ordinary_added = not all(token["special"] for token in definition["added_tokens"])
        is_supported = definition["pre_tokenizer"].get("pretokenizers") == DIGITS_THEN_GPT2
        if not is_supported or has_ordinary_added or definition["normalizer"]:
            raise ValueError("digits cannot be added tokens of this tokenizer")
        vocab = definition["model"]["vocab"]
        self._first_spare = max(vocab.values()) + 1
        lacking_bytes = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - vocab.keys())
        spare_ids = count(self._first_spare)
        model = definition["model"] | {"vocab": vocab | {byte: next(spare_ids) for byte in lacking_bytes}}
        gpt2 = definition | {"pre_tokenizer": DIGITS_THEN_GPT2[1], "added_tokens": [], "model": model}
        # Planes 2 and above have no numbers.
        numerics = [each for each in map(chr, range(0x20000)) if unicodedata.category(each)[0] == "N"]
        self._spellings: dict[int, np.ndarray] = {}
        added = []
        for character, ids in zip(numerics, Gigatoken(gpt2)(numerics), strict=True):
            if character.isascii() and ids.tolist() == [vocab.get(character)]:
                token_id = vocab[character]
            else:
                token_id = next(spare_ids)
                self._spellings[token_id] = ids
            added.append({"id": token_id, "content": character, **dict.fromkeys(TOKEN_FLAGS, False)})
        self._encode = Gigatoken(gpt2 | {"added_tokens": added})

    def _spelled_out(self, ids: np.ndarray) -> np.ndarray:
        places = (ids >= self._first_spare).nonzero()[0].tolist()
        if not places:
            return ids
        pieces = [ids[: places[0]]]
        for place, end in pairwise([*places, len(ids)]):
            pieces += [self._spellings.get(ids[place], ids[place : place + 1]), ids[place + 1 : end]]
        ids = np.concatenate(pieces)
        if ids.max() >= self._first_spare:
            raise ValueError("the vocabulary lacks a byte of the text")
        return ids

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        return list(map(self._spelled_out, self._encode(texts)))


LIBRARIES: tuple[Library, ...] = (Gigatoken, GigatokenWithDigits, Fastokens)
"""The fastest first."""
