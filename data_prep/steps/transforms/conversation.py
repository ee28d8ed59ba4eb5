"""Reading a record's conversation, in any format that `flatten_chat` knows, as the messages that a template takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from data_prep.read.documents import Document
from data_prep.read.formats.rows import BadRecord
from data_prep.steps.transforms import chat_formats as formats
from data_prep.steps.transforms.chat import (
    ChatReader,
    filled_keys,
    join_texts,
    messages_of,
    parsed_messages,
    role_of,
    type_of,
)
from data_prep.steps.transforms.flatten_chat import fields_beside, parsed
from data_prep.steps.transforms.structured import as_text, json_or_none
from midtrain_common.files import Json
from recipes.schema.steps.transforms import FlattenChat

ROLES = {
    "user": "user",
    **dict.fromkeys(("assistant", "ai", "bot", "reasoning", *formats.CALL_ROLES), "assistant"),
    **dict.fromkeys(formats.SYSTEM_ROLES, "system"),
    **dict.fromkeys((*formats.RESULT_ROLES, "function_call_output"), "tool"),
}
"""A template's role for each of `role_of`."""
REASONING_TYPES = formats.names("thinking reasoning reasoning_text reasoning_summary")
TRAINING_SWITCHES = formats.names("weight loss loss_mask loss_weight train training")
"""The keys by which 0 or false says that an assistant's message is only context."""


@dataclass
class Conversation:
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    untrained: set[int] = field(default_factory=set)
    """The indexes of the assistant's messages that are only context."""


class Reasoning(str):
    """A text that is the assistant's reasoning."""


class Call(str):
    """A tool call, as `name(arguments)`."""

    call: Json


class Result(str):
    """A text that a tool returned."""

    origin: Json
    """Its `name` and `tool_call_id`, if the record has them."""


def as_result(texts: Iterable[str], part: Json) -> Result:
    result = Result(join_texts(texts))
    call_id = next((part[key] for key in ("tool_call_id", "tool_use_id", "call_id") if key in part), None)
    result.origin = {key: value for key, value in {"name": part.get("name"), "tool_call_id": call_id}.items() if value}
    return result


class TurnReader(ChatReader):
    """A `ChatReader` that leaves strings as they are, and whose texts say by their class what they are."""

    OWNER = "messages"
    KEEPS = False

    def __init__(self, ignore: Sequence[str], place: str) -> None:
        super().__init__(FlattenChat.model_construct(ignore=list(ignore)), place)
        self.tools: list[Any] = []
        """The lists of tools that messages have held."""

    def part(self, raw_part: Json, role: str, is_call: bool = False) -> Iterator[str]:
        part = filled_keys(raw_part)
        texts = super().part(raw_part, role, is_call)
        if type_of(part) in self.ignored:
            return
        if role in formats.RESULT_ROLES or type_of(part).endswith(formats.RESULT_TYPE_ENDINGS):
            yield as_result(texts, part)
        elif type_of(part) in REASONING_TYPES or part.get("thought") is True or part.get("channel") == "analysis":
            yield from (text if isinstance(text, Call) else Reasoning(text) for text in texts)
        else:
            yield from texts

    def content(self, value: Any, role: str, in_list: bool = False) -> Iterator[str]:
        return iter([value]) if isinstance(value, str) else super().content(value, role, in_list)

    def result(self, value: Any) -> Iterator[str]:
        is_plain = isinstance(value, str) and not value.startswith('[{"type"')
        yield as_result([value] if is_plain else super().result(value), {})

    def wrapped_results(self, value: Any) -> Iterator[str]:
        return (text if isinstance(text, Result) else as_result([text], {}) for text in super().wrapped_results(value))

    def reasoning(self, values: list[Any]) -> Iterator[str]:
        return map(Reasoning, super().reasoning(values))

    def call(self, name: str, arguments: Any, call_id: Any = None) -> str:
        text = Call(super().call(name, arguments))
        if isinstance(arguments, str) and isinstance(decoded := json_or_none(arguments), dict):
            arguments = decoded
        text.call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        if call_id:
            text.call["id"] = call_id
        return text

    def tool_list(self, tools: Any) -> Iterator[str]:
        self.tools.append(tools)
        return iter(())


def tool_definitions(given: Any, place: str) -> Iterator[Json]:
    """Yields each tool of a list, or of its JSON text, in the form that templates take."""
    tools = parsed(given)
    for tool in map(parsed, tools if isinstance(tools, list) else [tools]):
        if isinstance(tool, dict):
            yield tool if "function" in tool else {"type": "function", "function": tool}
        elif tool not in formats.NO_VALUE:
            raise BadRecord(place, f"a tool must be defined in JSON, and one is {as_text(tool)[:60]!r}.")


def as_messages(role: str, texts: list[str]) -> Iterator[Json]:
    """Yields the messages that one message's texts make. Each result of a tool is a message of its own."""
    results = [{"role": "tool", "content": str(text), **text.origin} for text in texts if isinstance(text, Result)]
    message: Json = {"role": role, "content": join_texts(text for text in texts if type(text) is str)}
    if reasoning := join_texts(text for text in texts if isinstance(text, Reasoning)):
        message["reasoning_content"] = reasoning
    if calls := [text.call for text in texts if isinstance(text, Call)]:
        message["tool_calls"] = calls
    own = [message] if message["content"] or reasoning or calls or not results else []
    # A user's message holds the results of the calls before it, and an assistant's those of its own.
    yield from [*own, *results] if role == "assistant" else [*results, *own]


def continues(earlier: Json, later: Json) -> bool:
    """Whether two messages are one turn of the assistant, which some formats divide into reasoning, text and calls."""
    if not earlier["role"] == later["role"] == "assistant" or "reasoning_content" in later:
        return False
    return not later["content"] or not (earlier["content"] or "tool_calls" in earlier)


def read_conversation(document: Document, messages_field: str, ignore: Sequence[str] = ()) -> Conversation:
    """Returns a record's messages, with the system prompt and the tools that stand beside them.

    `ignore` names keys of a message, types of part and fields that are left out.
    """
    place = document.place
    reader = TurnReader(ignore, place)
    beside = {key: value for key, value in fields_beside(document, messages_field).items() if key not in reader.ignored}
    conversation = Conversation()
    messages = conversation.messages
    for given in parsed_messages(messages_of(document, messages_field)):
        keys = filled_keys(given) if isinstance(given, dict) else {}
        if not (role := ROLES.get(role_of(keys))):
            raise BadRecord(place, f"a message is not by a user, an assistant, a system or a tool: {given!r:.80}.")
        for message in as_messages(role, list(reader.message(given))):
            if messages and continues(messages[-1], message):
                calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
                messages[-1]["content"] += message["content"]
                messages[-1] |= {"tool_calls": calls} if calls else {}
            else:
                messages.append(message)
            if any(keys.get(key) in (0, "false") for key in TRAINING_SWITCHES):
                conversation.untrained.add(len(messages) - 1)
    systems = [beside[key] for key in formats.RECORD_SYSTEM_KEYS if isinstance(beside.get(key), str | list | dict)]
    system = join_texts(reader.content(systems, "system"))
    if system and not any(system.strip() in each["content"] for each in messages if each["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
        conversation.untrained = {index + 1 for index in conversation.untrained}
    lists = [*(beside[key] for key in formats.RECORD_TOOL_KEYS if key in beside), *reader.tools]
    conversation.tools = [tool for tools in lists for tool in tool_definitions(tools, place)] or None
    return conversation
