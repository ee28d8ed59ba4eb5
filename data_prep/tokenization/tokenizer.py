"""The tokenizer of a recipe. It is read from its own file, not by AutoTokenizer, whose splitting rules may differ.

A document's ids are the tokenizer's prefix (usually BOS or nothing), those of its text, and the end-of-document token,
here called EOD.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, trainers

from data_prep.tokenization.codec import Codec
from data_prep.tokenization.fast_tokenizer import FastEncoder
from data_prep.tokenization.json_codec import JsonCodec
from data_prep.tokenization.sentencepiece_codec import SentencePieceCodec
from data_prep.tokenization.tokenizer_settings import CONVERTED, named_tokens, read_added_tokens, read_settings
from midtrain_common.errors import MidtrainError, suggest
from midtrain_common.files import Json, digest, file_stamps

FILE_NAMES = ("tokenizer.json", "tokenizer.model")
CHAT_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
"""Where transformers keeps the default chat template, and named ones such as `tool_use`."""
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *CHAT_TEMPLATES)
TURN_ENDS = "turn_end_tokens"
"""A key of our own in the tokenizer_config.json of a model that was tuned to chat: the tokens that end its turns."""
MAX_UNKNOWN_SHARE = 0.2
TRAINED_EOD = "<|endoftext|>"
"""The EOD of a tokenizer that a recipe trains, unless it names another."""
SAMPLE_TEXTS = ("In 2024, 12345.678 + 90 = x", "a\n\n\nb \n\tc", "def f():\n        return 1\n", "It's 中文 Ⅷ naïve")
"""Texts for comparing two tokenizers. Loaders have been known to disagree on them."""
NOT_EXPORTED = re.compile(r"auto_map|backend|\w*(file|dir|folder|path)")
"""The keys of settings that name code, or paths on the machine where the tokenizer was saved."""


@dataclass(frozen=True)
class TokenizerFile:
    """All that a worker process needs to load a `Tokenizer`."""

    path: Path
    """A tokenizer.json or a SentencePiece model."""
    eod: str | None = None
    """The EOD token, if the recipe names one."""
    model_eod: int | None = None
    """The base's `eos_token_id`, which is EOD if neither the recipe nor the tokenizer names one."""
    fast: bool = True
    """Whether a faster library than Hugging Face's may be used."""
    special_tokens: tuple[str, ...] = ()
    """The control tokens whose strings get their ids, for a source that names any."""
    chat_template: str | None = None
    """The text of the chat template that the recipe names, if it names one."""

    def paths(self) -> list[Path]:
        """The file, and those beside it that have its settings."""
        beside_it = (path for pattern in SETTINGS_FILES for path in self.path.parent.glob(pattern))
        return [self.path, *sorted(filter(Path.is_file, beside_it))]


def find_tokenizer(location: Path) -> Path | None:
    """The tokenizer file that `location` is, or that it holds.

    Of a folder with both kinds it is tokenizer.json, unless an export converted that from the tokenizer.model.
    """
    paths = [path for path in (location, *(location / name for name in FILE_NAMES)) if path.is_file()]
    if len(paths) > 1 and CONVERTED in read_settings(location):
        return paths[-1]
    return paths[0] if paths else None


def load_codec(path: Path, settings: Json) -> Codec:
    listed_tokens = read_added_tokens(path.parent, settings)
    codec_class = JsonCodec if path.suffix.lower() == ".json" else SentencePieceCodec
    try:
        return codec_class(path, listed_tokens)
    except Exception as error:  # tokenizers raises the bare type.
        raise MidtrainError(f"{path} is no tokenizer.json or SentencePiece model: {error}") from None


class Tokenizer:
    """Encodes whole documents. Its `codec` encodes and decodes bare text."""

    def __init__(self, file: TokenizerFile, controls: Sequence[str] = ()) -> None:
        """`controls` are tokens that no text may give, besides those that the tokenizer's files show to be such."""
        self.file = file
        self._given_settings = read_settings(file.path.parent)
        self.codec = load_codec(file.path, self._given_settings)
        self.eod_token, self.eod = self._find_eod()
        self.opening = self.codec.prefix_ids(self._given_settings)
        """The ids before each document's text."""
        self._prefix_tokens = {self.codec.token(token_id) or "": token_id for token_id in self.opening}
        named = {self.eod_token, *self._prefix_tokens, *named_tokens(self._given_settings), *controls}
        self.codec.reserve_controls(self.eod_token, named)
        self.size = self._vocab_size()
        """How many embedding rows a model needs."""
        self.check_special_tokens(file.special_tokens)
        self.codec.recognized = file.special_tokens

    def check_special_tokens(self, tokens: Iterable[str]) -> None:
        """Raises unless each is a control token that a model has an embedding for."""
        controls = [token for token, token_id in self.codec.controls.items() if token_id < self.size]
        for token in tokens:
            if token not in controls:
                known = self.codec.token_id(token) is not None
                kind = "no control token of" if known else "not in"
                raise MidtrainError(
                    f"special_tokens: {token!r} is {kind} the tokenizer. {suggest(token, sorted(controls))}"
                )

    def _find_eod(self) -> tuple[str, int]:
        """EOD's string and id: the recipe's choice, or else the settings' EOS, the file's, or the base's."""
        token = self.file.eod or self._given_settings.get("eos_token")
        for fallback_id in (self.codec.eos_in_file, self.file.model_eod):
            if token is None and fallback_id is not None:
                token = self.codec.token(fallback_id)
        if token is None:
            raise MidtrainError(
                f"tokenizer: {self.file.path} does not say which token ends a document. "
                'Name it: tokenizer: {path: ..., eod: "<|endoftext|>"}.'
            )
        token_id = self.codec.token_id(token)
        if token_id is None:
            raise MidtrainError(f"tokenizer: the end-of-document token {token!r} is not in {self.file.path}.")
        return token, token_id

    def _vocab_size(self) -> int:
        # Fine-tuning scripts list a pad token past the last embedding row, and no document holds it.
        last_id = self.codec.size - 1
        is_appended = last_id >= self.codec.stored_size
        is_pad = self.codec.token(last_id) == self._given_settings.get("pad_token")
        return last_id if is_appended and is_pad and last_id != self.eod else last_id + 1

    def without_opening(self, text: str) -> str:
        """The text without a BOS at its start, if that is a named control token. Encoding adds one."""
        for token in self._prefix_tokens:
            if token in self.file.special_tokens:
                text = text.removeprefix(token)
        return text

    def without_framing(self, text: str) -> str:
        """The same, and also without a named EOD at its end."""
        if not self.file.special_tokens:
            return text
        while self.eod_token in self.file.special_tokens and text.rstrip().endswith(self.eod_token):
            text = text.rstrip().removesuffix(self.eod_token)
        return self.without_opening(text)

    def encode_documents(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text as a document, with the prefix and EOD."""
        return [[*self.opening, *ids, self.eod] for ids in self.codec.encode(texts)]

    @cached_property
    def _fast_encoder(self) -> FastEncoder | None:
        return self.codec.fast_encoder() if self.file.fast else None

    def encode_corpus(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same ids as `encode_documents`, as int32 arrays, by the fastest means that gives them."""
        if not texts or not self._fast_encoder:
            return [np.array(ids, np.int32) for ids in self.encode_documents(texts)]
        encoded = self._fast_encoder.encode(texts)
        # One call joins all texts, with an EOD and the next prefix between each two.
        pieces = [np.array([self.eod, *self.opening], np.uint32)] * (2 * len(texts) + 1)
        pieces[1::2] = encoded
        ids = np.concatenate(pieces).view(np.int32)
        framing = len(self.opening) + 1
        offsets = accumulate([len(text_ids) + framing for text_ids in encoded], initial=1)
        return [ids[start:end] for start, end in pairwise(offsets)]

    def encode_corpus_continuations(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same ids as `codec.encode_continuations`, as int32 arrays, by the fastest means that gives them."""
        if not texts or not self._fast_encoder or self.codec.has_start_rules():
            return [np.array(ids, np.int32) for ids in self.codec.encode_continuations(texts)]
        return [ids.view(np.int32) for ids in self._fast_encoder.encode(texts)]

    def agrees_with(self, other: "Tokenizer", texts: Sequence[str] = SAMPLE_TEXTS) -> bool:
        """Whether both give ordinary text the same ids. They may differ in control tokens, and one may have more."""
        control_ids = {*self.codec.controls.values(), *other.codec.controls.values()}
        ordinary_ids = (token_id for token_id in range(min(self.size, other.size)) if token_id not in control_ids)
        has_same_tokens = all(self.codec.token(token_id) == other.codec.token(token_id) for token_id in ordinary_ids)
        return has_same_tokens and self.codec.encode(texts) == other.codec.encode(texts)

    def appends_same_tokens(self, other: "Tokenizer") -> bool:
        """Whether the tokens listed beside two files of one fingerprint agree. One may have more control tokens."""
        for token_id in range(min(self.codec.stored_size, other.codec.stored_size), max(self.size, other.size)):
            having = [tokenizer.codec for tokenizer in (self, other) if token_id < tokenizer.size]
            first, *second = (codec.token(token_id) for codec in having)
            if first not in (second or having[0].controls):
                return False
        return True

    @property
    def _has_unknown_token(self) -> bool:
        # A tokenizer may let one token stand both for the unknown and for a document's end.
        return self.codec.unknown not in (None, self.eod)

    def count_unknown(self, ids: ArrayLike) -> int:
        """How many of the ids are the unknown token."""
        return int(np.sum(np.asarray(ids) == self.codec.unknown)) if self._has_unknown_token else 0

    @cached_property
    def _token_sizes(self) -> np.ndarray | None:
        """[vocab]: `Codec.token_sizes`, with no bytes for a control token and one for the unknown token."""
        listed_sizes = self.codec.token_sizes()
        if listed_sizes is None:
            return None
        sizes = np.array(listed_sizes)
        sizes[[self.eod, *self.codec.controls.values()]] = 0
        if self._has_unknown_token:
            sizes[self.codec.unknown] = 1
        return sizes

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, such as SentencePiece's dummy prefix."""
        return self.codec.encode(["a"]) != self.codec.encode_continuations(["a"])

    def count_bytes(self, document: np.ndarray, mask: np.ndarray) -> int:
        """How many UTF-8 bytes of text those ids of a `document` [tokens] stand for that `mask` [tokens] selects.

        A token counts as it does in its place: with its space, and with its part of a character. Control tokens, and
        the space that some tokenizers put before a text, are no part of the text.
        """
        if self._token_sizes is None:
            ids = document[mask & ~np.isin(document, [self.eod, *self.codec.controls.values()])]
            return len(self.codec.decode(ids.tolist()).encode())
        sizes = self._token_sizes[document]
        if self.adds_space and len(text_positions := np.flatnonzero(sizes)):
            sizes[text_positions[0]] -= 1
        return int(sizes[mask].sum())

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for tokenizers that give the same documents, however their files are laid out."""
        return digest([self.codec.content_digest(), self.opening, self.eod])

    @cached_property
    def revision(self) -> int:
        """0 if the file alone gives the same ids for every text, and otherwise a digest of what makes them differ.

        That is the control tokens which the file does not flag, and ordinary tokens which are listed only beside it.
        They go into a build's key, and not into the fingerprint, since a change of that refuses started stages.
        """
        departures = self.codec.departures()
        return int(digest(departures), 16) if departures else 0

    @cached_property
    def appended_digest(self) -> str:
        """A digest of the ordinary tokens that are listed only beside the file, or "" if there are none."""
        listed = ((token_id, self.codec.token(token_id)) for token_id in range(self.codec.stored_size, self.size))
        ordinary = [[token_id, token] for token_id, token in listed if token and token not in self.codec.controls]
        return digest(ordinary) if ordinary else ""

    @cached_property
    def settings(self) -> Json:
        """The tokenizer_config.json of checkpoints and exports."""
        settings = {key: value for key, value in self._given_settings.items() if not NOT_EXPORTED.fullmatch(key)}
        settings |= self.codec.export_settings() | {
            # A model's own tokenizer class may rebuild the splitting rules; the generic one takes the file as it is.
            "tokenizer_class": "PreTrainedTokenizerFast",
            # Without this, transformers 4 returns token_type_ids, which `generate` refuses.
            "model_input_names": ["input_ids", "attention_mask"],
            "bos_token": next(iter(self._prefix_tokens), settings.get("bos_token")),
            "eos_token": self.eod_token,
            "add_bos_token": bool(self.opening),
            "add_eos_token": False,
        }
        match settings.get("chat_template"):
            case str(template):
                settings["chat_template"] = self.with_given_eos(template)
            case list(templates):
                settings["chat_template"] = [
                    named | {"template": self.with_given_eos(named["template"])} for named in templates
                ]
        return {key: value for key, value in settings.items() if value is not None}

    def with_given_eos(self, template: str) -> str:
        """A chat template that ends turns as it did, although an export's `eos_token` is EOD."""
        eos = self._given_settings.get("eos_token")
        if eos in (None, self.eod_token) or "eos_token" not in template:
            return template
        # Jinja would drop a newline that directly follows the statement.
        return "{% set eos_token = " + json.dumps(eos, ensure_ascii=False) + ' %}{{ "" }}' + template

    @cached_property
    def chat_templates(self) -> dict[str, bytes]:
        """The content of each chat template's file, by its path within the tokenizer's folder."""
        folder = self.file.path.parent
        paths = sorted(path for pattern in CHAT_TEMPLATES for path in folder.glob(pattern))
        return {
            str(path.relative_to(folder)): self.with_given_eos(path.read_bytes().decode()).encode() for path in paths
        }

    @cached_property
    def export_digest(self) -> str:
        """A digest that changes with any of the files that `save` writes."""
        templates = [[name, content.hex()] for name, content in self.chat_templates.items()]
        return digest([self.fingerprint, self.settings, *templates])

    def save(self, folder: Path) -> None:
        """Writes files from which AutoTokenizer gives the ids that start a training document."""
        for name, content in (self.codec.export_files(self._prefix_tokens) | self.chat_templates).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        (folder / "tokenizer_config.json").write_text(json.dumps(self.settings, indent=2) + "\n")


def shared_tokenizer(file: TokenizerFile, controls: Sequence[str] = ()) -> Tokenizer:
    """The file's tokenizer, which a process loads once for all of its tasks, and whose cache of words so stays warm."""
    return _load_cached(file, tuple(controls), digest(file_stamps(map(str, file.paths()))))


@lru_cache(maxsize=3)
def _load_cached(file: TokenizerFile, controls: tuple[str, ...], _version: str) -> Tokenizer:
    return Tokenizer(file, controls)


def refuse_unknown(num_unknown: int, num_tokens: int) -> None:
    """Raises if too many of a text's tokens are the unknown token. Its loss would be low, and look like a success."""
    if num_unknown > num_tokens * MAX_UNKNOWN_SHARE:
        raise MidtrainError(
            f"{num_unknown / num_tokens:.0%} of its tokens are the unknown token. The tokenizer does not fit this text."
        )


def train_tokenizer(texts: Iterable[str], vocab: int, eod: str, folder: Path, specials: Sequence[str] = ()) -> None:
    """Trains a byte-level BPE of `vocab` tokens, and saves it in `folder`. Digits stay single, for arithmetic."""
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
