"""Adapting an export's tokenizer files, so that each release of transformers gives the ids of training."""

import json
from pathlib import Path
from typing import Any

from midtrain_common.files import read_foreign_json

GENERIC_MODULE = "tokenization_generic"
GENERIC_SOURCE = '''"""transformers' generic tokenizer, which takes tokenizer.json as it is."""

from transformers import PreTrainedTokenizerFast


class GenericTokenizer(PreTrainedTokenizerFast):
    pass
'''


def adapt_tokenizer_config(folder: Path, max_length: int) -> None:
    """Rewrites the settings in an export's tokenizer_config.json that would make a reader give other ids, or fail."""
    path = folder / "tokenizer_config.json"
    given = read_foreign_json(path)
    settings = dict(given)
    # `truncation=True` would cut at the old context length.
    if settings.get("model_max_length", max_length) < max_length:
        settings["model_max_length"] = max_length
    # transformers 5 saves a list under this key, where transformers 4 fails on all but a mapping.
    if isinstance(settings.get("extra_special_tokens"), list):
        tokens = [*settings.get("additional_special_tokens", []), *settings.pop("extra_special_tokens")]
        settings["additional_special_tokens"] = list(dict.fromkeys(tokens))
    # transformers 4 overwrites the pre-tokenizer's flag with this setting, which is off by default.
    if (definition := folder / "tokenizer.json").is_file():
        adds_space = (read_foreign_json(definition).get("pre_tokenizer") or {}).get("add_prefix_space")
        if adds_space is not None and adds_space != settings.get("add_prefix_space", False):
            settings["add_prefix_space"] = adds_space
    if settings != given:
        path.write_text(json.dumps(settings, indent=2) + "\n")


def keep_tokenizer_generic(folder: Path) -> None:
    """Stops transformers 5 from giving an export its family's tokenizer class, if that splits text in another way.

    For some families it passes over `tokenizer_class`, unless there is an `auto_map`. It runs the code that the map
    names only under `trust_remote_code`.
    """
    if not (folder / "tokenizer.json").is_file() or is_read_as_saved(folder):
        return
    (folder / f"{GENERIC_MODULE}.py").write_text(GENERIC_SOURCE)
    path = folder / "tokenizer_config.json"
    auto_map = {"AutoTokenizer": [None, f"{GENERIC_MODULE}.GenericTokenizer"]}
    path.write_text(json.dumps(read_foreign_json(path) | {"auto_map": auto_map}, indent=2) + "\n")


def is_read_as_saved(folder: Path) -> bool:
    """Whether `AutoTokenizer` builds the rules and the added tokens that the folder's tokenizer.json has."""
    import tokenizers
    from transformers import AutoTokenizer

    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    try:
        built = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    except Exception:  # A class that expects another kind of vocabulary can raise anything.
        return False
    return splitting_rules(built) == splitting_rules(saved)


def splitting_rules(tokenizer: Any) -> list[Any]:
    """Returns what, besides the vocabulary, decides the ids of a `tokenizers.Tokenizer`."""
    definition = json.loads(tokenizer.to_str(), object_hook=lambda section: section | {"trim_offsets": None})
    model = [definition["model"].get(key) or None for key in ("type", "byte_fallback", "ignore_merges")]
    return [definition["normalizer"], definition["pre_tokenizer"], model, tokenizer.get_vocab_size()]
