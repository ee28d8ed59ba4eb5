"""A tokenizer with its document framing, read straight from its own file."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, trainers

from data_prep.fast_tokenizer import FastEncoder
from recipes.errors import MidtrainError
from recipes.storage import Json, digest, file_digest, read_foreign_json

FILE_NAMES = ("tokenizer.json", "tokenizer.model")
MOST_UNKNOWN = 0.2
TRAINED_EOD = "<|endoftext|>"
# Text on which loaders have been known to disagree.
PROBES = ("In 2024, 12345.678 + 90 = x", "a\n\n\nb \n\tc", "def f():\n        return 1\n", "It's 中文 Ⅷ naïve")


class JsonCodec:
    def __init__(self, path: Path) -> None:
        self.inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        # A file saved after fine-tuning may carry both, and would cut or pad every document.
        self.inner.no_truncation()
        self.inner.no_padding()
        self.inner.encode_special_tokens = True
        self.size = max(self.inner.get_vocab().values()) + 1
        self.own_eod: int | None = None
        if isinstance(model := self.inner.model, models.Unigram):
            self.unknown = json.loads(self.inner.to_str())["model"].get("unk_id")
        else:
            self.unknown = self.token_id(model.unk_token) if model.unk_token else None

    def token_id(self, token: str) -> int | None:
        return self.inner.token_to_id(token)

    def token(self, number: int) -> str | None:
        return self.inner.id_to_token(number)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [found.ids for found in self.inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(list(ids), skip_special_tokens=False)

    def opening(self, _settings: Json) -> list[int]:
        """What the tokenizer itself puts before a text."""
        framed = self.inner.encode("a")
        added = framed.special_tokens_mask
        return framed.ids[: added.index(0) if 0 in added else 1]

    def keep_plain(self, token: str) -> None:
        """Only special tokens stay plain text inside a document, so an added end-of-document token must be one."""
        if any(
            added.content == token and not added.special for added in self.inner.get_added_tokens_decoder().values()
        ):
            self.inner.add_special_tokens([token])

    def content(self) -> str:
        parts = json.loads(self.inner.to_str())
        return digest([parts[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")])


class SentencePieceCodec:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.inner = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self.size = self.inner.get_piece_size()
        self.unknown = self.inner.unk_id()
        self.own_eod = self.inner.eos_id() if self.inner.eos_id() >= 0 else None

    def token_id(self, token: str) -> int | None:
        number = self.inner.piece_to_id(token)
        return number if self.inner.id_to_piece(number) == token else None

    def token(self, number: int) -> str | None:
        return self.inner.id_to_piece(number) if number < self.size else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.inner.encode(list(texts), num_threads=1)

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(list(ids))

    def opening(self, settings: Json) -> list[int]:
        return [self.inner.bos_id()] if settings.get("add_bos_token") else []

    def keep_plain(self, token: str) -> None:
        """SentencePiece never makes a control token out of text."""

    def content(self) -> str:
        return file_digest(self.path)


@dataclass(frozen=True)
class TokenizerFile:
    """All that a worker process needs to load a tokenizer."""

    path: Path
    eod: str | None = None
    model_eod: int | None = None
    """The base's end-of-text id, for a tokenizer that names none."""
    fast: bool = True


def find_tokenizer(location: Path) -> Path | None:
    return next((path for path in (location, *(location / name for name in FILE_NAMES)) if path.is_file()), None)


class Tokenizer:
    def __init__(self, file: TokenizerFile) -> None:
        self.file = file
        try:
            self.codec = JsonCodec(file.path) if file.path.suffix.lower() == ".json" else SentencePieceCodec(file.path)
        except Exception as error:  # tokenizers raises the bare type.
            raise MidtrainError(f"{file.path} is no tokenizer.json or SentencePiece model: {error}") from None
        self.settings: Json = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (companion := file.path.with_name(name)).is_file():
                self.settings |= {
                    key: value for key, value in read_foreign_json(companion).items() if value is not None
                }
        self.eod_token, self.eod = self._find_eod()
        self.codec.keep_plain(self.eod_token)
        self.opening = self.codec.opening(self.settings)
        self.size = self.codec.size

    def _find_eod(self) -> tuple[str, int]:
        named = self.file.eod or self.settings.get("eos_token")
        token = named.get("content") if isinstance(named, dict) else named
        for number in (self.codec.own_eod, self.file.model_eod):
            if token is None and number is not None:
                token = self.codec.token(number)
        if token is None:
            raise MidtrainError(
                f"tokenizer: {self.file.path} does not say which token ends a document. "
                'Name it: tokenizer: {path: ..., eod: "<|endoftext|>"}.'
            )
        if (found := self.codec.token_id(token)) is None:
            raise MidtrainError(f"tokenizer: the end-of-document token {token!r} is not in {self.file.path}.")
        return token, found

    def encode_documents(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.opening, *ids, self.eod] for ids in self.codec.encode(texts)]

    @cached_property
    def _fast(self) -> FastEncoder | None:
        if not (self.file.fast and isinstance(self.codec, JsonCodec)):
            return None
        return FastEncoder.of(self.codec.inner.to_str(), self.codec.encode)

    def encode_corpus(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same ids as `encode_documents`, by the fastest means that gives them."""
        if not texts or not self._fast:
            return [np.array(ids, np.int32) for ids in self.encode_documents(texts)]
        (ids, edges), frame = self._fast.encode(texts), [*self.opening, self.eod]
        places = np.column_stack([*[edges[:-1]] * len(self.opening), edges[1:]]).ravel()
        framed = np.insert(ids, places, frame * len(texts))
        return [framed[start:end] for start, end in pairwise((edges + len(frame) * np.arange(len(edges))).tolist())]

    def count_unknown(self, ids: ArrayLike) -> int:
        """A tokenizer may let one token stand both for the unknown and for a document's end."""
        return 0 if self.codec.unknown in (None, self.eod) else int(np.equal(ids, self.codec.unknown).sum())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same documents, however their files are laid out."""
        return digest([self.codec.content(), self.opening, self.eod])

    def save(self, folder: Path) -> None:
        is_json = isinstance(self.codec, JsonCodec)
        shutil.copyfile(self.file.path, folder / ("tokenizer.json" if is_json else "tokenizer.model"))
        if (template := self.file.path.with_name("chat_template.jinja")).is_file():
            shutil.copyfile(template, folder / template.name)
        settings = {key: value for key, value in self.settings.items() if key not in ("auto_map", "backend")}
        # A model's own tokenizer class may rebuild the splitting rules; the generic ones take the file as it is.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast" if is_json else "SentencePieceBackend"
        settings["eos_token"] = self.eod_token
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def shared_tokenizer(file: TokenizerFile) -> Tokenizer:
    """For tasks: a worker loads it once, and keeps the words that it has met."""
    return loaded(file, file.path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def loaded(file: TokenizerFile, _version: int) -> Tokenizer:
    return Tokenizer(file)


def refuse_unknown(unknown: int, tokens: int) -> None:
    """A model predicts the unknown token perfectly, so such text would look like a success."""
    if unknown > tokens * MOST_UNKNOWN:
        raise MidtrainError(
            f"{unknown / tokens:.0%} of its tokens are the unknown token. The tokenizer does not fit this text."
        )


def train_tokenizer(texts: Iterable[str], vocab: int, eod: str, folder: Path, specials: Sequence[str] = ()) -> None:
    """Byte-level BPE with single digits, which suit arithmetic."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab, special_tokens=[eod, *specials], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eod}))
