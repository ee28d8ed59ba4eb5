"""Finding a recipe's chat template: the one that it names, or else the tokenizer's own, or else a plain one."""

import datetime
import json
import re
from pathlib import Path

from data_prep.tokenization.tokenizer import CHAT_TEMPLATES, Tokenizer, TokenizerFile
from data_prep.tokenization.tokenizer_settings import read_settings
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest

PLAIN_TEMPLATE = Path(__file__).with_name("plain_chat.jinja")
TODAY = datetime.date(2025, 1, 1)
"""The date that a template gets when it asks for today's. With the real one, each day would give other tokens."""
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
REVISION = 1
"""Raised when the same conversations and template come to give other tokens or masks."""


def template_in(folder: Path) -> str | None:
    """Returns the default chat template of a model's or a tokenizer's folder, if it has one."""
    if (path := folder / CHAT_TEMPLATES[0]).is_file():
        return path.read_text(encoding="utf-8")
    given = read_settings(folder).get("chat_template")
    if isinstance(given, list):
        return next((named["template"] for named in given if named["name"] == "default"), None)
    return given


def read_template(location: Path) -> str:
    """Returns the template that a recipe names: a Jinja file, or that of a folder or its tokenizer_config.json."""
    if not location.exists():
        raise MidtrainError(f"there is no file or folder {location}.")
    if location.is_file() and location.suffix != ".json":
        return location.read_text(encoding="utf-8")
    if not (template := template_in(location if location.is_dir() else location.parent)):
        raise MidtrainError(f"{location} holds no chat template. Name a Jinja file, or a model that was tuned to chat.")
    return template


def template_digest(file: TokenizerFile) -> str:
    """Returns a digest of all that decides how conversations are rendered. It loads no vocabulary."""
    template = file.chat_template or template_in(file.path.parent) or PLAIN_TEMPLATE.read_text()
    named_tokens = {key: value for key, value in read_settings(file.path.parent).items() if key.endswith("_token")}
    return digest([template, named_tokens, REVISION])


def template_of(tokenizer: Tokenizer) -> str:
    """Returns the template as it is trained with and exported."""
    template = tokenizer.file.chat_template
    if not template and (own := template_in(tokenizer.file.path.parent)):
        template = tokenizer.with_given_eos(own)
    if not template:
        template = ("{{- bos_token -}}\n" if tokenizer.opening else "") + PLAIN_TEMPLATE.read_text()
    template = DATE_CALL.sub(lambda call: json.dumps(TODAY.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", template):
        raise MidtrainError("the chat template asks for today's date. Name a copy of it that has a fixed one.")
    return template
