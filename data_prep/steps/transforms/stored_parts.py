"""Telling a message's parts that were stored as JSON text from a message whose writer wrote such JSON.

A table's column has one type, so where some messages hold text, the others' parts are stored as JSON text. But a model
that is asked for content blocks writes the same string. Only the rest of the chat tells which it is.
"""

import re
from typing import Any

from data_prep.steps.transforms import chat_formats as formats
from data_prep.steps.transforms.chat import filled_keys, parts_in, role_of, snake_case, type_of
from data_prep.steps.transforms.chat_envelopes import is_message, replies_in
from data_prep.steps.transforms.structured import json_or_none

SPEAKS_OF_JSON = re.compile(r'json|"type"|\b(?:arrays?|blocks?|parts|payloads?|schemas?)\b', re.IGNORECASE)
PLAIN_TYPES = frozenset(("text", "input_text", "output_text", "message", "json", "logs", *formats.MEDIA_TYPES))
"""An answer may well consist of these. Reasoning, calls and results belong to the conversation itself."""
PROVIDER_KEYS = frozenset(("signature", "thought_signature", "encrypted_content"))
CALL_ID_KEYS = ("tool_use_id", "tool_call_id", "call_id")
PROMPT_ROLES = ("user", *formats.SYSTEM_ROLES)


class Turn:
    """One message, with the parts that its content would be if it were stored JSON text."""

    def __init__(self, message: Any) -> None:
        self.message = message
        keys = message if isinstance(message, dict) else {}
        self.role = role_of(filled_keys(keys))
        self.key = next((key for key in keys if snake_case(key) in formats.TEXT_KEYS and keys[key]), None)
        self.content = keys.get(self.key) if keys else message
        # A call's arguments and a tool's result are read as such.
        is_speech = self.role not in formats.CALL_ROLES + formats.RESULT_ROLES
        self.parts = (is_speech and parts_in(self.content)) or []

    def unpacked(self) -> Any:
        """The message with its parts in place of their text."""
        return self.parts if self.key is None else self.message | {self.key: self.parts}

    def answered_calls(self) -> list[Any]:
        """The ids of the calls whose results it holds."""
        objects = [filled_keys(value) for value in (self.message, *self.parts) if isinstance(value, dict)]
        return [value[key] for value in objects for key in CALL_ID_KEYS if key in value]


def starts_as_list(message: Any) -> bool:
    """Whether the message, or a value of it, is a string that may be a JSON list."""
    values = message.values() if isinstance(message, dict) else [message]
    return any(isinstance(value, str) and value.startswith("[") for value in values)


def is_surely_stored(turns: list[Turn]) -> bool:
    """Whether a JSON text holds what only a provider can write, or a call whose result is in a later message."""
    answered_later: set[str] = set()
    for turn in reversed(turns):
        for part in map(filled_keys, turn.parts):
            ids = {str(part[key]) for key in ("id", *CALL_ID_KEYS) if key in part}
            if part.keys() & PROVIDER_KEYS or ids & answered_later:
                return True
        answered_later.update(map(str, turn.answered_calls()))
    return False


def is_json_a_topic(prompts: list[Turn]) -> bool:
    return any(SPEAKS_OF_JSON.search(str(turn.content)) for turn in prompts if not turn.parts)


def with_stored_parts(messages: list[Any]) -> list[Any]:
    """The messages, with a list of parts for each content that the chat shows to be stored JSON text."""
    if not any(map(starts_as_list, messages)):
        return messages
    turns = [Turn(message) for message in messages]
    prompts = [turn for turn in turns if turn.role in PROMPT_ROLES]
    user_prompts = [turn for turn in prompts if turn.role == "user"]
    # Where a content can be a list, a string is a string.
    if any(isinstance(turn.content, list) for turn in turns):
        return messages
    may_be_asked_for = is_json_a_topic(prompts)
    are_all_stored = is_surely_stored(turns) or (bool(user_prompts) and all(turn.parts for turn in user_prompts))

    def is_stored(turn: Turn) -> bool:
        if are_all_stored:
            return True
        is_plain = all(type_of(filled_keys(part)) in PLAIN_TYPES for part in turn.parts)
        return not may_be_asked_for and (turn.role in PROMPT_ROLES or not is_plain)

    return [turn.unpacked() if turn.parts and is_stored(turn) else turn.message for turn in turns]


def stored_reply(text: str, messages: list[Any]) -> Any:
    """What a field beside the messages stores as JSON text: messages, a whole response or parts. Else the text."""
    value = json_or_none(text) if text.startswith(("[", "{")) else None
    stored: list[Any] = value if isinstance(value, list) else replies_in(value) or [value]
    if stored and all(map(is_message, stored)) and role_of(stored[0]) == "assistant":
        prompts = [turn for turn in map(Turn, messages) if turn.role in PROMPT_ROLES]
        if not is_json_a_topic(prompts):
            return value
    return with_stored_parts([*messages, text])[-1]
