"""The codec of a Hugging Face tokenizer.json. A "definition" is the parsed content of such a file."""

import gc
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models

from data_prep.tokenization.codec import Codec, piece_size, prefix_post_processor
from data_prep.tokenization.fast_libraries import token_bytes
from data_prep.tokenization.fast_tokenizer import FastEncoder
from data_prep.tokenization.tokenizer_settings import CONVERTED, added_tokens_as_json, looks_like_control
from midtrain_common.files import Json, digest

HIDDEN = "\U0010ffff"
"""The noncharacter that `hide_from_model` appends to a token."""


def load(text: str) -> tokenizers.Tokenizer:
    """The tokenizer of a tokenizer.json's text. It encodes a quoted special token as ordinary text."""
    tokenizer = tokenizers.Tokenizer.from_str(text)
    # A file saved after fine-tuning may carry both, and would cut or pad every document.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A definition has a list for each merge, and collecting garbage while it is made takes longer than making it."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def definition_of(tokenizer: tokenizers.Tokenizer) -> Json:
    return msgspec.json.decode(tokenizer.to_str())


def with_special_tokens(
    tokenizer: tokenizers.Tokenizer, special: Collection[str], ordinary: Collection[str]
) -> tokenizers.Tokenizer:
    """A tokenizer that shares this one's model, with these tokens made special, and these ordinary added ones."""
    changed = tokenizers.Tokenizer(tokenizer.model)
    changed.normalizer = tokenizer.normalizer
    changed.pre_tokenizer = tokenizer.pre_tokenizer
    changed.encode_special_tokens = True
    # Loading a file gives its added tokens their ids in the same way.
    added = {token["content"]: token for token in added_tokens_as_json(tokenizer.get_added_tokens_decoder()).values()}
    for content in special:
        added[content]["special"] = True
    for content in ordinary:
        added.setdefault(content, {"content": content, "normalized": False})["special"] = False
    changed.add_tokens([AddedToken(**token) for token in added.values()])
    return changed


def id_count(tokenizer: tokenizers.Tokenizer) -> int:
    """The highest id plus 1."""
    count = tokenizer.get_vocab_size(with_added_tokens=False)
    # Listing the vocabulary is slower, and needed only if its ids have gaps.
    if None in map(tokenizer.model.id_to_token, range(count)):
        return max(tokenizer.get_vocab().values()) + 1
    return max(count - 1, *tokenizer.get_added_tokens_decoder(), 0) + 1


def encode_with(tokenizer: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]


def hide_from_model(definition: Json, tokens: Collection[str]) -> None:
    """Renames tokens, in place, to strings that end in a noncharacter, so that no text spells them and all ids stay."""

    def renamed(token: str) -> str:
        return token + HIDDEN if token in tokens else token

    model = definition["model"]
    for added in definition["added_tokens"]:
        added["content"] = renamed(added["content"])
    if model["type"] == "Unigram":
        model["vocab"] = [[renamed(token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {renamed(token): token_id for token, token_id in model["vocab"].items()}
    if model["type"] == "BPE":
        prefix = model["continuing_subword_prefix"] or ""
        model["merges"] = [
            [left, right]
            for left, right in model["merges"]
            if not any(token in tokens for token in (left, right, left + right.removeprefix(prefix)))
        ]


def without_start_rules(component: Any) -> Any:
    """The definition of a normalizer or pre-tokenizer, changed to neither add nor strip a space at a text's start."""
    if isinstance(component, list):
        return [kept for kept in map(without_start_rules, component) if kept is not None]
    if not isinstance(component, dict):
        return component
    is_anchored = component.get("type") == "Replace" and component["pattern"].get("Regex", "").startswith(("^", r"\A"))
    if is_anchored or component.get("type") == "Prepend":
        return None
    switched_off = {"add_prefix_space": False, "prepend_scheme": "never", "strip_left": False}
    return {key: switched_off.get(key, without_start_rules(value)) for key, value in component.items()}


class JsonCodec(Codec):
    """A `Codec` by the `tokenizers` library. It holds up to three tokenizers, which are often one object:

    - `stored` is the file as it is;
    - `vocabulary` also has the tokens that are only listed beside the file;
    - `encoder` is that one, changed so that no text gives a control token but the `recognized`.
    """

    def __init__(self, path: Path, listed_tokens: Mapping[int, AddedToken]) -> None:
        self.path = path
        self.stored = load(path.read_text(encoding="utf-8-sig"))
        self.stored_dropout = None
        """The file's BPE dropout. It is switched off, since it gives a text other ids each time."""
        if getattr(self.stored.model, "dropout", None):
            self.stored_dropout = definition_of(self.stored)["model"]["dropout"]
            self.stored.model.dropout = None
        self.stored_size = id_count(self.stored)
        self.listed_special = {token.content for token in listed_tokens.values() if token.special}
        self.vocabulary = self.stored
        self.size = self.stored_size
        # transformers appends the tokens that only the settings list.
        appended = [
            token
            for token_id, token in sorted(listed_tokens.items())
            if token_id >= self.stored_size and self.stored.token_to_id(token.content) is None
        ]
        if appended:
            self.vocabulary = load(self.stored.to_str())
            self.vocabulary.add_tokens(appended)
            self.size = id_count(self.vocabulary)
        model = self.stored.model
        if isinstance(model, models.Unigram):
            self.unknown = definition_of(self.stored)["model"].get("unk_id")
        else:
            self.unknown = self.token_id(model.unk_token) if model.unk_token else None

    def token_id(self, token: str) -> int | None:
        return self.vocabulary.token_to_id(token)

    def token(self, token_id: int) -> str | None:
        return self.vocabulary.id_to_token(token_id)

    def prefix_ids(self, settings: Json) -> list[int]:
        encoding = self.stored.encode("a")
        is_special = encoding.special_tokens_mask
        return encoding.ids[: is_special.index(0) if 0 in is_special else 1]

    def reserve_controls(self, eod: str, named: Collection[str]) -> None:
        # The fingerprint is taken with the end-of-document token flagged as special.
        if any(token.content == eod and not token.special for token in self.stored.get_added_tokens_decoder().values()):
            for tokenizer in (self.stored, self.vocabulary):
                tokenizer.add_special_tokens([eod])
        self.added = self.vocabulary.get_added_tokens_decoder()
        """The added tokens by id, which `tokenizers` splits off a text before its model sees the rest."""
        flagged = {*named, *self.listed_special, *(token.content for token in self.added.values() if token.special)}
        # A token of the model's own vocabulary must be both flagged and spelled like a control token.
        candidates = {token.content for token in self.added.values()} | set(filter(looks_like_control, flagged))
        self.controls = {
            token: token_id
            for token in candidates
            if (token in flagged or looks_like_control(token)) and (token_id := self.token_id(token)) is not None
        }
        self.unflagged = {token.content for token in self.added.values() if not token.special} & self.controls.keys()
        """The control tokens that are added tokens, but not marked as special."""
        self.given_by_model = {
            token for token in self.controls if looks_like_control(token) and self._model_gives(token)
        }
        """The control tokens that a text would get even if they were not split off."""

    def _model_gives(self, token: str) -> bool:
        """Whether the model itself encodes a control token's string to its id, as a Unigram model does with </s>."""
        model = self.stored.model
        if self.controls[token] == self.unknown:
            return isinstance(model, models.Unigram)
        text = f"{token} {token}\n{token}"
        if normalizer := self.stored.normalizer:
            text = normalizer.normalize_str(text)
        pre_tokenizer = self.stored.pre_tokenizer
        words = [word for word, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]
        return any(piece.id == self.controls[token] for word in words for piece in model.tokenize(word))

    def departures(self) -> list[Any]:
        # A word-level model has no other spelling for a quoted token, so no rebuild would recover the text.
        hidden = set() if isinstance(self.stored.model, models.WordLevel) else self.given_by_model
        reserved = [token for token in sorted(self.unflagged | hidden) if self.controls[token] < self.stored_size]
        appended = [
            [token_id, token.content]
            for token_id, token in sorted(self.added.items())
            if token_id >= self.stored_size and token.content not in self.controls
        ]
        return [*reserved, *appended, *(["no dropout"] if self.stored_dropout else [])]

    @cached_property
    def encoder(self) -> tokenizers.Tokenizer:
        flagged = self.vocabulary
        if self.unflagged or self.recognized:
            flagged = with_special_tokens(self.vocabulary, self.unflagged, self.recognized)
        if not (hidden := self.given_by_model.difference(self.recognized)):
            return flagged
        definition = definition_of(flagged)
        hide_from_model(definition, hidden)
        return load(json.dumps(definition))

    @cached_property
    def _continuation_encoder(self) -> tokenizers.Tokenizer:
        definition = definition_of(self.encoder)
        changed = definition | {key: without_start_rules(definition[key]) for key in ("normalizer", "pre_tokenizer")}
        return self.encoder if changed == definition else load(json.dumps(changed))

    def has_start_rules(self) -> bool:
        return self._continuation_encoder is not self.encoder

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return encode_with(self.encoder, texts)

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        return encode_with(self._continuation_encoder, texts)

    @without_garbage_collection()
    def fast_encoder(self) -> FastEncoder | None:
        return FastEncoder.load(definition_of(self.encoder), self.encode)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        """[size]: the `bytes` of each id of a byte-level tokenizer."""
        return np.array([token_bytes(self.token(token_id) or "") for token_id in range(self.size)], object)

    def decode_corpus(self, documents: Iterable[np.ndarray]) -> Iterator[str]:
        if not isinstance(self.vocabulary.decoder, decoders.ByteLevel):
            return super().decode_corpus(documents)
        return (b"".join(self._token_bytes[ids].tolist()).decode(errors="replace") for ids in documents)

    def token_sizes(self) -> list[int] | None:
        definition = definition_of(self.stored)
        components = [definition[key] for key in ("normalizer", "pre_tokenizer", "decoder")]
        components_text = json.dumps(components, ensure_ascii=False)
        is_byte_level = '"ByteLevel"' in components_text
        if not (is_byte_level or "▁" in components_text):
            return None
        tokens = (self.token(token_id) or "" for token_id in range(self.size))
        # A byte-level vocabulary spells each byte as one character, except in its added tokens.
        return [
            len(token) if is_byte_level and token_id not in self.added else piece_size(token)
            for token_id, token in enumerate(tokens)
        ]

    @without_garbage_collection()
    def content_digest(self) -> str:
        definition = definition_of(self.stored)
        if self.stored_dropout:
            # The fingerprints in started stages have it.
            definition["model"]["dropout"] = self.stored_dropout
        return digest([definition[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")])

    def export_settings(self) -> Json:
        # transformers lets these flags override the file's, so they must be the file's own.
        added = added_tokens_as_json(self.added)
        for token in added.values():
            token["special"] |= token["content"] in self.listed_special
        return {"added_tokens_decoder": added, CONVERTED: None}

    def export_files(self, prefix_tokens: Mapping[str, int]) -> dict[str, bytes]:
        text = self.path.read_text(encoding="utf-8-sig")
        definition = json.loads(text)
        changes: Json = {key: None for key in ("truncation", "padding") if definition.get(key)}
        if self.stored_dropout:
            changes["model"] = definition["model"] | {"dropout": None}
        # A prompt that ended in EOS would look to the model like a finished document.
        if self.stored.encode("").ids != self.prefix_ids({}):
            changes["post_processor"] = prefix_post_processor(prefix_tokens)
        if changes:
            text = json.dumps(definition | changes, ensure_ascii=False)
        return {"tokenizer.json": text.encode()}
