"""Text to ids and back, by a Hugging Face tokenizer.json."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from data_prep.tokenization.tokenizer_settings import CONVERTED, added_tokens_as_json, is_marker
from midtrain_common.files import Json, digest


def load(definition: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    # A file saved after fine-tuning may carry both, and would cut or pad every document.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def encode_with(tokenizer: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]


def piece_size(piece: str) -> int:
    """The UTF-8 bytes of a token in SentencePiece's spelling, where ▁ is a space and <0x0A> is one byte."""
    return 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(piece.replace("▁", " ").encode())


def hide_from_model(definition: Json, tokens: Collection[str]) -> None:
    """Renames tokens to strings that end in a noncharacter, so that no text spells them and all ids stay."""

    def renamed(token: str) -> str:
        return f"{token}\U0010ffff" if token in tokens else token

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


def without_start_rules(part: Any) -> Any:
    """A normalizer or pre-tokenizer that neither adds nor strips a space at the start of a text."""
    if isinstance(part, list):
        return [kept for kept in map(without_start_rules, part) if kept is not None]
    if not isinstance(part, dict):
        return part
    is_anchored = part.get("type") == "Replace" and part["pattern"].get("Regex", "").startswith(("^", r"\A"))
    if is_anchored or part.get("type") == "Prepend":
        return None
    switched_off = {"add_prefix_space": False, "prepend_scheme": "never", "strip_left": False}
    return {key: switched_off.get(key, without_start_rules(value)) for key, value in part.items()}


def opening_template(opening: Mapping[str, int]) -> Json:
    """The post-processor that puts these tokens before a text, and nothing after it."""

    def framed(sequence: str) -> list[Json]:
        tokens = [{"SpecialToken": {"id": token, "type_id": 0}} for token in opening]
        return [*tokens, {"Sequence": {"id": sequence, "type_id": 0}}]

    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": {token: {"id": token, "ids": [at], "tokens": [token]} for token, at in opening.items()},
    }


class JsonCodec:
    own_eod: int | None = None

    def __init__(self, path: Path, added: Mapping[int, AddedToken]) -> None:
        self.path = path
        self.stored = self.vocabulary = load(path.read_text(encoding="utf-8-sig"))
        self.stored_size = self.size = max(self.stored.get_vocab().values()) + 1
        self.listed_special = {token.content for token in added.values() if token.special}
        # transformers appends the tokens that only the settings list.
        appended = [
            token for at, token in sorted(added.items()) if at >= self.size and self.token_id(token.content) is None
        ]
        if appended:
            self.vocabulary = load(self.stored.to_str())
            self.vocabulary.add_tokens(appended)
            self.size = max(self.vocabulary.get_vocab().values()) + 1
        if isinstance(model := self.stored.model, models.Unigram):
            self.unknown = json.loads(self.stored.to_str())["model"].get("unk_id")
        else:
            self.unknown = self.token_id(model.unk_token) if model.unk_token else None

    def token_id(self, token: str) -> int | None:
        return self.vocabulary.token_to_id(token)

    def token(self, token_id: int) -> str | None:
        return self.vocabulary.id_to_token(token_id)

    def opening(self, _settings: Json) -> list[int]:
        """What the tokenizer itself puts before a text."""
        framed = self.stored.encode("a")
        added = framed.special_tokens_mask
        return framed.ids[: added.index(0) if 0 in added else 1]

    def reserve(self, eod: str, named: Collection[str]) -> None:
        """Settles which tokens are control tokens, which no text gives. It comes before any encoding."""
        # The fingerprint is taken with the end-of-document token flagged as special.
        if any(one.content == eod and not one.special for one in self.stored.get_added_tokens_decoder().values()):
            for tokenizer in (self.stored, self.vocabulary):
                tokenizer.add_special_tokens([eod])
        self.added = self.vocabulary.get_added_tokens_decoder()
        flagged = {*named, *self.listed_special, *(one.content for one in self.added.values() if one.special)}
        candidates = {one.content for one in self.added.values()} | {one for one in flagged if is_marker(one)}
        self.controls = {
            token: token_id
            for token in candidates
            if (token in flagged or is_marker(token)) and (token_id := self.token_id(token)) is not None
        }
        self.unflagged = {one.content for one in self.added.values() if not one.special} & self.controls.keys()
        self.spelled_by_model = {token for token in self.controls if is_marker(token) and self._model_spells(token)}

    def _model_spells(self, token: str) -> bool:
        """Whether the model gives a token that is not split off first, as a Unigram model does with its </s>."""
        model, normalizer, splitter = self.stored.model, self.stored.normalizer, self.stored.pre_tokenizer
        if self.controls[token] == self.unknown:
            return isinstance(model, models.Unigram)
        text = f"{token} {token}\n{token}"
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return any(found.id == self.controls[token] for word in words for found in model.tokenize(word))

    def departures(self) -> list[Any]:
        """Where the ids differ from those that the file alone gives."""
        appended = [[at, one.content] for at, one in sorted(self.added.items()) if at >= self.stored_size]
        # A word-level model has no other spelling for a quoted token, so no rebuild would recover the text.
        hidden = set() if isinstance(self.stored.model, models.WordLevel) else self.spelled_by_model
        reserved = [token for token in sorted(self.unflagged | hidden) if self.controls[token] < self.stored_size]
        return [*reserved, *(pair for pair in appended if pair[1] not in self.controls)]

    @cached_property
    def encoder(self) -> tokenizers.Tokenizer:
        if not (self.unflagged or self.spelled_by_model):
            return self.vocabulary
        definition = json.loads(self.vocabulary.to_str())
        for added in definition["added_tokens"]:
            added["special"] |= added["content"] in self.unflagged
        if self.spelled_by_model:
            hide_from_model(definition, self.spelled_by_model)
        return load(json.dumps(definition))

    @cached_property
    def _continuation_encoder(self) -> tokenizers.Tokenizer:
        definition = json.loads(self.encoder.to_str())
        changed = definition | {key: without_start_rules(definition[key]) for key in ("normalizer", "pre_tokenizer")}
        return self.encoder if changed == definition else load(json.dumps(changed))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return encode_with(self.encoder, texts)

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """For pieces that follow other text."""
        return encode_with(self._continuation_encoder, texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(list(ids), skip_special_tokens=False)

    def token_sizes(self) -> list[int] | None:
        """The UTF-8 bytes of each id inside a text. None where spaces belong to no token, as in a word-level model."""
        definition = json.loads(self.stored.to_str())
        rules = json.dumps([definition[key] for key in ("normalizer", "pre_tokenizer", "decoder")], ensure_ascii=False)
        is_byte_level = '"ByteLevel"' in rules
        if not (is_byte_level or "▁" in rules):
            return None
        tokens = (self.token(token_id) or "" for token_id in range(self.size))
        return [
            len(token) if is_byte_level and token_id not in self.added else piece_size(token)
            for token_id, token in enumerate(tokens)
        ]

    def content(self) -> str:
        parts = json.loads(self.stored.to_str())
        return digest([parts[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")])

    def export_settings(self) -> Json:
        """transformers lets these flags override the file's, so they are the file's own."""
        added = added_tokens_as_json(self.added)
        for token in added.values():
            token["special"] |= token["content"] in self.listed_special
        return {"added_tokens_decoder": added, CONVERTED: None}

    def export_files(self, opening: Mapping[str, int]) -> dict[str, bytes]:
        text = self.path.read_text(encoding="utf-8-sig")
        definition = json.loads(text)
        changes: Json = {key: None for key in ("truncation", "padding") if definition.get(key)}
        # A prompt that ended in EOS would look to the model like a finished document.
        if self.stored.encode("").ids != self.opening({}):
            changes["post_processor"] = opening_template(opening)
        return {"tokenizer.json": (json.dumps(definition | changes, ensure_ascii=False) if changes else text).encode()}
