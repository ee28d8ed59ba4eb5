"""`generation_config.json`, and the token ids that it and `config.json` name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_prep.tokenization.tokenizer import TURN_ENDS, Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.checkpoint.local_paths import without_local_paths
from megatron_ext.config.architecture import Architecture
from midtrain_common.files import Json, read_foreign_json

GENERATION_CONFIG = "generation_config.json"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_generation_config(folder: Path) -> Json:
    """Returns a model's generation settings, if it has any, with no local path. A stop string may look like one."""
    path = folder / GENERATION_CONFIG
    settings = read_foreign_json(path) if path.is_file() else {}
    settings.pop("_name_or_path", None)
    return {key: value if key == "stop_strings" else without_local_paths(value) for key, value in settings.items()}


def generation_config(architecture: Architecture) -> Json:
    """Returns an export's generation settings: the base's, with missing token ids taken from the model's config."""
    config = architecture.config
    settings = architecture.generation
    return settings | {key: config[key] for key in TOKEN_KEYS if settings.get(key) is None and key in config}


def with_eod(stop_ids: int | list[int] | None, eod: int) -> int | list[int]:
    """Returns an `eos_token_id` value that includes `eod`."""
    if stop_ids is None:
        return eod
    listed = stop_ids if isinstance(stop_ids, list) else [stop_ids]
    return stop_ids if eod in listed else [eod, *listed]


def with_eod_allowed(settings: Json, eod: int) -> Json:
    """Returns the generation settings without any ban on `eod`, which a base that never saw it may have."""
    is_ban_by_key: dict[str, Callable[[Any], bool]] = {
        "suppress_tokens": lambda entry: entry == eod,
        "bad_words_ids": lambda entry: entry == [eod],
        "sequence_bias": lambda entry: entry[0] == [eod] and entry[1] < 0,
    }
    return settings | {
        key: [entry for entry in settings[key] if not is_ban(entry)] or None
        for key, is_ban in is_ban_by_key.items()
        if any(map(is_ban, settings.get(key) or []))
    }


def with_tokenizer_ids(architecture: Architecture, tokenizer_folder: Path | None) -> Architecture:
    """Returns the architecture with `bos_token_id` and `eos_token_id` set to the tokenizer's, in both its configs.

    A single `eos_token_id` in the model's config is replaced. A list there, and any generation stop ids, are added to.
    A model that was tuned to chat also stops on the tokens that end its turns.
    """
    if not tokenizer_folder or not (path := find_tokenizer(tokenizer_folder)):
        return architecture
    tokenizer = Tokenizer(TokenizerFile(path))
    bos = {"bos_token_id": tokenizer.opening[0]} if len(tokenizer.opening) == 1 else {}
    eos = architecture.config.get("eos_token_id")
    eos = with_eod(eos, tokenizer.eod) if isinstance(eos, list) else tokenizer.eod
    stop_ids = architecture.generation.get("eos_token_id")
    stop_ids = eos if stop_ids is None else with_eod(stop_ids, tokenizer.eod)
    for token in tokenizer.settings.get(TURN_ENDS, ()):
        stop_ids = with_eod(stop_ids, tokenizer.codec.controls[token])
    return replace(
        architecture,
        config=architecture.config | bos | {"eos_token_id": eos},
        generation=with_eod_allowed(architecture.generation, tokenizer.eod) | bos | {"eos_token_id": stop_ids},
    )
