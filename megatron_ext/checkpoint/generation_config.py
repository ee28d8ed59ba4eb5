"""`generation_config.json`, and the token ids that it and `config.json` name."""

from dataclasses import replace
from pathlib import Path

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.config.architecture import Architecture
from midtrain_common.files import Json, read_foreign_json

GENERATION_CONFIG = "generation_config.json"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_generation_config(folder: Path) -> Json:
    """Without `_name_or_path`, the folder that the model was once loaded from."""
    path = folder / GENERATION_CONFIG
    settings = read_foreign_json(path) if path.is_file() else {}
    return {key: value for key, value in settings.items() if key != "_name_or_path"}


def generation_config(architecture: Architecture) -> Json:
    """The base's settings. Token ids that they leave out come from the model's config."""
    config, settings = architecture.config, architecture.generation
    return settings | {key: config[key] for key in TOKEN_KEYS if settings.get(key) is None and key in config}


def including(stop_ids: int | list[int] | None, eod: int) -> int | list[int]:
    if stop_ids is None:
        return eod
    listed = stop_ids if isinstance(stop_ids, list) else [stop_ids]
    return stop_ids if eod in listed else [eod, *listed]


def framed_by(architecture: Architecture, tokenizer_folder: Path | None) -> Architecture:
    """With configs that name the tokens which open and end this tokenizer's documents.

    The model's one end-of-text id gives way to the tokenizer's. Stop tokens that the base lists for generation stay.
    """
    if not tokenizer_folder or not (path := find_tokenizer(tokenizer_folder)):
        return architecture
    tokenizer = Tokenizer(TokenizerFile(path))
    bos = {"bos_token_id": tokenizer.opening[0]} if len(tokenizer.opening) == 1 else {}
    eos = architecture.config.get("eos_token_id")
    eos = including(eos, tokenizer.eod) if isinstance(eos, list) else tokenizer.eod
    stop_ids = architecture.generation.get("eos_token_id")
    stop_ids = eos if stop_ids is None else including(stop_ids, tokenizer.eod)
    return replace(
        architecture,
        config=architecture.config | bos | {"eos_token_id": eos},
        generation=architecture.generation | bos | {"eos_token_id": stop_ids},
    )
