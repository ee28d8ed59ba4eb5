"""Reading the settings that transformers keeps beside a tokenizer, and telling control tokens by their spelling."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, read_foreign_json

CONVERTED = "converted_from_sentencepiece"
"""A key of our own in an export's tokenizer_config.json. It says that the tokenizer.json was converted from the
tokenizer.model, and holds the added tokens that are no control tokens."""
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# Tokenizers leave many control tokens unflagged: OLMo's <|extra_id_0|>, Qwen's <|fim_prefix|> and <tool_call>.
CONTROL_SPELLING = re.compile(
    r"[▁ ]?(<(?!0x[0-9A-F]{2}>).*[^\W\d].*>|\[\S*[^\W\d]\S+\]|<\|.+\|>"
    # Other brackets around a Latin name, brackets that face outward, and a switch for reasoning.
    r"|[\u2329\u3008⟨◁＜⟦][ -~▁｜]*[A-Za-z][ -~▁｜]*[\u232a\u3009⟩▷＞⟧]"
    r"|[][](?=.*[a-z])(?=.*[~<]).+[][]|/(no_?)?think)\n*"
)
HTML_TAG = re.compile(
    r"</?(a|b|i|u|p|br|hr|em|strong|sub|sup|code|pre|span|div|h[1-6]|ul|ol|li|img|blockquote"
    r"|table|caption|thead|tbody|tfoot|tr|th|td|html|head|title|body)>"
)


def looks_like_control(token: str) -> bool:
    """Whether a token is spelled as control tokens are. HTML's tags are ordinary vocabulary."""
    return bool(CONTROL_SPELLING.fullmatch(token)) and not HTML_TAG.fullmatch(token)


def read_settings(folder: Path) -> Json:
    """A folder's tokenizer_config.json over its special_tokens_map.json, with each special token as a plain string."""
    settings: Json = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (path := folder / name).is_file():
            settings |= {key: value for key, value in read_foreign_json(path).items() if value is not None}
    for key, value in settings.items():
        if key.endswith("_token"):
            settings[key] = token_content(value)
        elif key in TOKEN_LISTS and isinstance(value, list):
            settings[key] = [token_content(token) for token in value]
    return settings


def refuse_two_eos_tokens(folder: Path, remedy: str) -> None:
    """Raises if transformers would take another `eos_token` from a folder than `read_settings` does."""
    paths = [folder / "tokenizer_config.json", folder / "special_tokens_map.json"]
    if not all(path.is_file() for path in paths):
        return
    config, token_map = map(read_foreign_json, paths)
    in_config, in_map = token_content(config.get("eos_token")), token_content(token_map.get("eos_token"))
    if in_config and in_map and in_config != in_map and "added_tokens_decoder" not in config:
        raise MidtrainError(
            f"it is unclear which token ends a document in {folder}: the eos_token is {in_config!r} in "
            f"tokenizer_config.json, and {in_map!r} in special_tokens_map.json, which transformers prefers. {remedy}"
        )


def token_content(token: Any) -> Any:
    """The string of a token that the settings give either as a string or as an object with flags."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(settings: Json) -> set[str]:
    """The tokens that have a role, such as `eos_token`, or are listed as special."""
    tokens = [value for key, value in settings.items() if key.endswith("_token")]
    for key in TOKEN_LISTS:
        listed = settings.get(key, [])
        tokens += map(token_content, listed.values()) if isinstance(listed, dict) else listed
    return {token for token in tokens if isinstance(token, str)}


def read_added_tokens(folder: Path, settings: Json) -> dict[int, AddedToken]:
    """The added tokens that are listed beside a tokenizer, by id.

    As in transformers, `added_tokens_decoder` takes the place of the older added_tokens.json.
    """
    listed = settings.get("added_tokens_decoder")
    if listed is None and (path := folder / "added_tokens.json").is_file():
        listed = {token_id: {"content": content} for content, token_id in read_foreign_json(path).items()}
    try:
        return {
            int(token_id): AddedToken(token["content"], **{flag: token[flag] for flag in TOKEN_FLAGS if flag in token})
            for token_id, token in ((listed or {}) | settings.get(CONVERTED, {})).items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise MidtrainError(f"tokenizer: the added tokens that are listed in {folder} are malformed: {error}") from None


def added_tokens_as_json(tokens: Mapping[int, AddedToken]) -> Json:
    """The tokens in the form of `added_tokens_decoder`."""
    return {
        str(token_id): {key: getattr(token, key) for key in ("content", *TOKEN_FLAGS)}
        for token_id, token in sorted(tokens.items())
    }
