"""A tokenizer with its document framing, read straight from its own file."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, trainers

from data_prep.tokenization.fast_tokenizer import FastEncoder
from data_prep.tokenization.json_codec import JsonCodec
from data_prep.tokenization.sentencepiece_codec import SentencePieceCodec
from data_prep.tokenization.tokenizer_settings import CONVERTED, named_tokens, read_added_tokens, read_settings
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest

FILE_NAMES = ("tokenizer.json", "tokenizer.model")
MOST_UNKNOWN = 0.2
TRAINED_EOD = "<|endoftext|>"
# Text on which loaders have been known to disagree.
PROBES = ("In 2024, 12345.678 + 90 = x", "a\n\n\nb \n\tc", "def f():\n        return 1\n", "It's 中文 Ⅷ naïve")
# Settings that name code, or paths on the machine where the tokenizer was saved.
NOT_EXPORTED = ("auto_map", "backend", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file")


@dataclass(frozen=True)
class TokenizerFile:
    """All that a worker process needs to load a tokenizer."""

    path: Path
    eod: str | None = None
    model_eod: int | None = None
    """The base's end-of-text id, for a tokenizer that names none."""
    fast: bool = True


def find_tokenizer(location: Path) -> Path | None:
    """Where a folder has both files, the one that the other was converted from, or else tokenizer.json."""
    found = [path for path in (location, *(location / name for name in FILE_NAMES)) if path.is_file()]
    if len(found) > 1 and CONVERTED in read_settings(location):
        return found[-1]
    return found[0] if found else None


class Tokenizer:
    def __init__(self, file: TokenizerFile, controls: Sequence[str] = ()) -> None:
        """`controls` are control tokens besides those that the tokenizer's files show to be."""
        self.file = file
        self._given_settings = settings = read_settings(file.path.parent)
        added = read_added_tokens(file.path.parent, settings)
        kind = JsonCodec if file.path.suffix.lower() == ".json" else SentencePieceCodec
        try:
            self.codec: JsonCodec | SentencePieceCodec = kind(file.path, added)
        except Exception as error:  # tokenizers raises the bare type.
            raise MidtrainError(f"{file.path} is no tokenizer.json or SentencePiece model: {error}") from None
        self.eod_token, self.eod = self._find_eod()
        self.opening = self.codec.opening(settings)
        self._opening_tokens = {self.codec.token(token_id) or "": token_id for token_id in self.opening}
        self.codec.reserve(self.eod_token, {self.eod_token, *self._opening_tokens, *named_tokens(settings), *controls})
        # Fine-tuning scripts list a pad token past the last embedding row, and no document holds it.
        last = self.codec.size - 1
        is_spare = last >= self.codec.stored_size and self.codec.token(last) == settings.get("pad_token")
        self.size = last if is_spare and last != self.eod else last + 1

    def _find_eod(self) -> tuple[str, int]:
        token = self.file.eod or self._given_settings.get("eos_token")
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
        return FastEncoder.of(self.codec.encoder.to_str(), self.codec.encode)

    def encode_corpus(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same ids as `encode_documents`, by the fastest means that gives them."""
        if not texts or not self._fast:
            return [np.array(ids, np.int32) for ids in self.encode_documents(texts)]
        (ids, edges), frame = self._fast.encode(texts), [*self.opening, self.eod]
        places = np.column_stack([*[edges[:-1]] * len(self.opening), edges[1:]]).ravel()
        framed = np.insert(ids, places, frame * len(texts))
        return [framed[start:end] for start, end in pairwise((edges + len(frame) * np.arange(len(edges))).tolist())]

    def agrees_with(self, other: "Tokenizer", probes: Sequence[str] = PROBES) -> bool:
        """Whether both give ordinary text the same ids. They may differ in control tokens, and one may have more."""
        controls = {*self.codec.controls.values(), *other.codec.controls.values()}
        ordinary = (number for number in range(min(self.size, other.size)) if number not in controls)
        has_same_tokens = all(self.codec.token(number) == other.codec.token(number) for number in ordinary)
        return has_same_tokens and self.codec.encode(probes) == other.codec.encode(probes)

    def count_unknown(self, ids: ArrayLike) -> int:
        """A tokenizer may let one token stand both for the unknown and for a document's end."""
        return 0 if self.codec.unknown in (None, self.eod) else int(np.equal(ids, self.codec.unknown).sum())

    @cached_property
    def _token_sizes(self) -> np.ndarray | None:
        if (listed := self.codec.token_sizes()) is None:
            return None
        sizes = np.array(listed)
        sizes[[self.eod, *self.codec.controls.values()]] = 0
        if self.codec.unknown not in (None, self.eod):
            sizes[self.codec.unknown] = 1
        return sizes

    @cached_property
    def adds_space(self) -> bool:
        """Whether a text gets a space before it, as SentencePiece's dummy prefix is."""
        return self.codec.encode(["a"]) != self.codec.encode_continuations(["a"])

    def count_bytes(self, document: np.ndarray, chosen: np.ndarray) -> int:
        """How many UTF-8 bytes of a document's text the tokens under the mask `chosen` stand for.

        A token counts as it does in its place: with its space, and with its part of a character. Control tokens, and
        the space that some tokenizers put before a text, are no part of the text.
        """
        if self._token_sizes is None:
            ids = document[chosen & ~np.isin(document, [self.eod, *self.codec.controls.values()])]
            return len(self.codec.decode(ids.tolist()).encode())
        sizes = self._token_sizes[document]
        if self.adds_space and len(text_tokens := np.flatnonzero(sizes)):
            sizes[text_tokens[0]] -= 1
        return int(sizes[chosen].sum())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same documents, however their files are laid out."""
        return digest([self.codec.content(), self.opening, self.eod])

    @cached_property
    def revision(self) -> int:
        """0 if the file alone gives the same ids for every text, and otherwise a digest of what makes them differ.

        That is the control tokens which the file does not flag, and ordinary tokens which are listed only beside it.
        The fingerprint leaves both out, because started stages are held to it.
        """
        departures = self.codec.departures()
        return int(digest(departures), 16) if departures else 0

    @cached_property
    def settings(self) -> Json:
        """The tokenizer_config.json of checkpoints and exports."""
        settings = {key: value for key, value in self._given_settings.items() if key not in NOT_EXPORTED}
        settings |= self.codec.export_settings() | {
            # A model's own tokenizer class may rebuild the splitting rules; the generic one takes the file as it is.
            "tokenizer_class": "PreTrainedTokenizerFast",
            # Or transformers 4 returns token_type_ids, which `generate` refuses.
            "model_input_names": ["input_ids", "attention_mask"],
            "bos_token": next(iter(self._opening_tokens), settings.get("bos_token")),
            "eos_token": self.eod_token,
            "add_bos_token": bool(self.opening),
            "add_eos_token": False,
        }
        return {key: value for key, value in settings.items() if value is not None}

    def save(self, folder: Path) -> None:
        """Writes files from which AutoTokenizer gives the ids that start a training document."""
        for name, content in self.codec.export_files(self._opening_tokens).items():
            (folder / name).write_bytes(content)
        if (template := self.file.path.with_name("chat_template.jinja")).is_file():
            shutil.copyfile(template, folder / template.name)
        (folder / "tokenizer_config.json").write_text(json.dumps(self.settings, indent=2) + "\n")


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
