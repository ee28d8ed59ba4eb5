"""Telling an object that only wraps a message from one that is data, such as a structured answer.

Logs and exports keep a message in the object that a server sent. Written as JSON, its keys and escapes would be
trained on as if the model had said them. Data may have a `role` or `choices` too, so each test is narrow.
"""

from typing import Any

from data_prep.steps.transforms.chat_formats import CONTENT_KEYS, names
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

MESSAGE_ROLES = names("system developer user assistant model tool")
MESSAGE_KEYS = frozenset(names("content reasoning_content tool_calls function_call"))
"""An object with these, and at most `KEYS_BESIDE_CONTENT` besides, is a message even without a role."""
KEYS_BESIDE_CONTENT = frozenset(names("reasoning thinking refusal"))
CHATGPT_TYPES = names(
    "text code multimodal_text thoughts reasoning_recap execution_output system_error tether_quote"
    " tether_browsing_display user_editable_context image_asset_pointer audio_asset_pointer audio_transcription"
)
APERTUS_KEYS = frozenset(names("text parts blocks tools formatted_tools has_thinking"))
APERTUS_BLOCK_TYPES = names("thoughts tool_calls tool_outputs response")


def is_message(value: Any) -> bool:
    """Whether this is an object with a chat's role, and with a key for what was said."""
    return isinstance(value, dict) and value.get("role") in MESSAGE_ROLES and not CONTENT_KEYS.isdisjoint(value)


def objects_in(value: Any) -> list[Json]:
    """The value if it is a list of objects, and else an empty list."""
    return value if isinstance(value, list) and all(isinstance(inner, dict) for inner in value) else []


def replies_in(response: Any) -> list[Json]:
    """The messages of a server's whole response. Its other keys are ids and settings. Other values have none."""
    match response:
        case {"object": "response", "output": list(items)}:  # OpenAI's responses
            return [{"role": "assistant", "content": items}]
        case {"object": "text_completion", "choices": choices}:
            return [{"role": "assistant", "content": choice.get("text")} for choice in objects_in(choices)]
        case {"choices": choices}:  # OpenAI's chat
            replies = [choice.get("message") for choice in objects_in(choices)]
        case {"candidates": candidates}:  # Gemini
            replies = [candidate.get("content") for candidate in objects_in(candidates)]
        case {"message": message, "done": _} | {"output": {"message": message}, "usage": _}:  # Ollama, Bedrock
            replies = [message]
        case _:
            replies = []
    return objects_in(replies) if all(map(is_message, replies)) else []


def chatgpt_parts(content: Any) -> list[Json]:
    """The parts of a content in ChatGPT's export, or none for any other value."""
    if not isinstance(content, dict) or content.get("content_type") not in CHATGPT_TYPES:
        return []
    thoughts = objects_in(content.get("thoughts"))
    return [*thoughts, content | {"thoughts": None}] if thoughts else [content]


def apertus_parts(content: Json) -> list[Json]:
    """The parts of a content in Apertus' format, or none for any other object."""
    blocks = objects_in(content.get("blocks"))
    has_blocks = bool(blocks) and all(block.get("type") in APERTUS_BLOCK_TYPES for block in blocks)
    is_apertus = has_blocks if "blocks" in content else bool(content.keys() & {"has_thinking", "formatted_tools"})
    if not is_apertus or content.keys() - APERTUS_KEYS:
        return []
    # `formatted_tools` is `tools` once more, as the chat template writes them.
    tools = content.get("tools") or content.get("formatted_tools")
    parts = [{"text": content.get("text"), "parts": content.get("parts"), "tools": tools}]
    new_names = {"calls": "tool_calls", "outputs": "tool_results"}
    return parts + [{new_names.get(key, key): value for key, value in block.items()} for block in blocks]


def unwrapped(value: Json, place: str) -> list[Json]:
    """The messages or parts that an object wraps, given its keys that hold something. Data wraps none."""
    keys = value.keys() - KEYS_BESIDE_CONTENT
    if is_message(value) or (keys and keys <= MESSAGE_KEYS):
        return [value]
    replies = replies_in(value)
    if len(replies) > 1:
        raise MidtrainError(
            f"{place}: a server's response holds {len(replies)} replies to one prompt. Save each in a row of its own."
        )
    return replies or chatgpt_parts(value) or apertus_parts(value)
