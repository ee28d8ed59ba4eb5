"""Text to ids and back, by a SentencePiece model and the added tokens that are listed beside it."""

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken

from data_prep.tokenization.json_codec import opening_template, piece_size
from data_prep.tokenization.tokenizer_settings import CONVERTED, added_tokens_as_json, is_marker
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, file_digest

# The kinds of piece in a SentencePiece model.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
MOST_ADDED_IDS = 1 << 20


def load(model: Any) -> SentencePieceProcessor:
    return SentencePieceProcessor(model_proto=model.SerializeToString())


class SentencePieceCodec:
    def __init__(self, path: Path, added: Mapping[int, AddedToken]) -> None:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        self.path, self.model = path, ModelProto.FromString(path.read_bytes())
        self.listed_special = {token.content for token in added.values() if token.special}
        self.stored_size = len(self.model.pieces)
        self.added = self._add_pieces(added)
        self.vocabulary = load(self.model)
        self.size = self.vocabulary.get_piece_size()
        self.unknown = self.vocabulary.unk_id()
        self.own_eod = self.vocabulary.eos_id() if self.vocabulary.eos_id() >= 0 else None

    def _add_pieces(self, added: Mapping[int, AddedToken]) -> dict[int, AddedToken]:
        """Added tokens become user-defined pieces, which are kept whole and get no space after them."""
        pieces, new = self.model.pieces, {}
        known = {piece.piece for piece in pieces}
        for token_id, token in sorted(added.items()):
            if (spelling := token.content.replace(" ", "▁")) in known:
                continue
            if not 0 <= token_id < self.stored_size + MOST_ADDED_IDS:
                raise ValueError(f"its added token {token.content!r} has the id {token_id:,}")
            while len(pieces) <= token_id:
                pieces.add(piece=f"<|unused_id_{len(pieces)}|>", type=UNUSED)
            # Inside the model's own range, only a placeholder can be given a new name.
            if pieces[token_id].type in (CONTROL, USER_DEFINED, UNUSED):
                pieces[token_id].piece, pieces[token_id].type = spelling, USER_DEFINED
                known.add(spelling)
                new[token_id] = token
        return new

    def token_id(self, token: str) -> int | None:
        token_id = self.vocabulary.piece_to_id(token)
        return token_id if self.vocabulary.id_to_piece(token_id) == token else None

    def token(self, token_id: int) -> str | None:
        return self.vocabulary.id_to_piece(token_id) if token_id < self.size else None

    def opening(self, settings: Json) -> list[int]:
        if not settings.get("add_bos_token"):
            return []
        own = self.vocabulary.bos_id()
        if (bos := own if own >= 0 else self.token_id(settings.get("bos_token", ""))) is None:
            raise MidtrainError(f"tokenizer: add_bos_token is set beside {self.path}, which has no BOS token.")
        return [bos]

    def reserve(self, eod: str, named: Collection[str]) -> None:
        """Settles which tokens are control tokens, which no text gives. It comes before any encoding."""
        self.flagged = {eod, *named, *self.listed_special}
        self.controls: dict[str, int] = {}
        self.unflagged: list[int] = []
        for token_id, piece in enumerate(self.model.pieces):
            is_flagged = piece.piece in self.flagged and len(piece.piece) > 1
            if piece.type in (CONTROL, UNKNOWN):
                self.controls[piece.piece] = token_id
                self.flagged.add(piece.piece)
            elif (piece.type == USER_DEFINED and (is_flagged or is_marker(piece.piece))) or (
                piece.type == NORMAL and is_flagged and is_marker(piece.piece)
            ):
                self.controls[piece.piece] = token_id
                self.unflagged.append(token_id)

    def _ordinary_added(self) -> dict[int, AddedToken]:
        return {token_id: token for token_id, token in self.added.items() if token_id not in self.unflagged}

    def departures(self) -> list[Any]:
        """Where the ids differ from those that the file alone gives."""
        ordinary = [[token_id, token.content] for token_id, token in self._ordinary_added().items()]
        return [*(token_id for token_id in self.unflagged if token_id < self.stored_size), *ordinary]

    def _encoding_model(self) -> Any:
        model = copy.deepcopy(self.model)
        for token_id in self.unflagged:
            model.pieces[token_id].type = CONTROL
        return model

    @cached_property
    def _encoder(self) -> SentencePieceProcessor:
        return load(self._encoding_model()) if self.unflagged else self.vocabulary

    @cached_property
    def _continuation_encoder(self) -> SentencePieceProcessor:
        model = self._encoding_model()
        model.normalizer_spec.add_dummy_prefix = False
        return load(model)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encoder.encode(list(texts), num_threads=1)

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """For pieces that follow other text."""
        return self._continuation_encoder.encode(list(texts), num_threads=1)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(list(ids)) if len(ids) else ""

    def token_sizes(self) -> list[int]:
        """The UTF-8 bytes of each id inside a text."""
        return [piece_size(piece.piece) for piece in self.model.pieces]

    def content(self) -> str:
        return file_digest(self.path)

    def _control_tokens(self) -> dict[int, AddedToken]:
        return {
            token_id: AddedToken(token, special=token in self.flagged, normalized=False)
            for token, token_id in self.controls.items()
        }

    def export_settings(self) -> Json:
        """Ordinary added tokens are not listed for transformers, which would put a space after each."""
        return {
            "unk_token": self.token(self.unknown),
            "added_tokens_decoder": added_tokens_as_json(self._control_tokens()),
            CONVERTED: added_tokens_as_json(self._ordinary_added()),
        }

    def export_files(self, opening: Mapping[str, int]) -> dict[str, bytes]:
        """Servers get a tokenizer.json: each class that reads a bare model has splitting rules of its own."""
        from transformers.convert_slow_tokenizer import SpmConverter

        model = self._encoding_model()
        if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM:
            vocab: Any = [(piece.piece, piece.score) for piece in model.pieces]
        else:
            vocab = {piece.piece: token_id for token_id, piece in enumerate(model.pieces)}
        converted = SpmConverter.build_tokenizer_from_spm_proto(model, vocab)
        converted.add_tokens(list(self._control_tokens().values()))
        definition = json.loads(converted.to_str()) | {"post_processor": opening_template(opening)}
        return {
            "tokenizer.json": json.dumps(definition, ensure_ascii=False).encode(),
            "tokenizer.model": self.path.read_bytes(),
        }
