"""Reading chat messages in any common format as plain text, for the `flatten_chat` step."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from data_prep.read.documents import Document
from data_prep.read.formats.rows import BadRecord
from data_prep.steps.transforms import chat_formats as formats
from data_prep.steps.transforms.chat_envelopes import chatgpt_parts, unwrapped
from data_prep.steps.transforms.structured import as_text, json_or_none, list_in, value_in, without_escapes
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.steps.transforms import FlattenChat

TURN_START = re.compile(
    r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}|<start_of_turn>(\w+)\n"
    r"|<\|(system|user|assistant)\|>\n"
)
TURN_END = re.compile(r"<\|(?:im_end|eot_id|endoftext|end)\|>|<end_of_turn>")
SENTENCE_GOES_ON = re.compile(r" \S|[.,;:!?)](?:\s|$)|[。，、；：！？]")
"""The start of a text that continues the one before it: a single space, or closing punctuation."""
PLAIN_ROLES = ("user", "assistant", "system", "tool")
PAIR_ROLES = (*PLAIN_ROLES, "human", "ai", "gpt", "model", "bot", "developer", "function")
SAME_ROLE = {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant"}
# Hermes writes calls, results and tools as JSON between tags.
TAGGED_JSON = re.compile(r"(?<=<tool_call>)[^<]+|(?<=<tool_response>)[^<]+|(?<=<tools>)[^<]+")


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()


def is_empty(value: Any) -> bool:
    """Whether the value holds nothing. That includes NaN, which pandas writes for a missing value."""
    if isinstance(value, str):
        return not value
    return value is None or value in ("", [], {}) or (isinstance(value, float) and math.isnan(value))


def filled_keys(value: Json) -> Json:
    """The keys that hold something, in snake case. Of two that differ only in case, the second gets a number."""
    filled: Json = {}
    for key, inner in value.items():
        if not is_empty(inner):
            name = snake_case(str(key))
            filled[f"{name}_{len(filled)}" if name in filled else name] = inner
    return filled


def type_of(part: Json) -> str:
    """A part's type in snake case, or an empty string."""
    return snake_case(str(part.get("type") or part.get("content_type") or ""))


def role_of(message: Json) -> str:
    """A message's role in lower case, with other formats' names, such as `human`, as `user` and `assistant`.

    Harmony names a tool's message for the tool, as in `functions.search`, which gives `functions`.
    """
    if (role := message.get("role")) in PLAIN_ROLES:
        return str(role)
    role = next((message[key] for key in (*formats.ROLE_KEYS, "type") if key in message), "")
    role = str(role.get("role", "") if isinstance(role, dict) else role).lower().split(".")[0]
    return SAME_ROLE.get(role, role)


def message_in(text: str) -> Json | None:
    """The message that a string holds as JSON text, or None."""
    parsed = json_or_none(text) if text.lstrip().startswith("{") else None
    return parsed if isinstance(parsed, dict) and filled_keys(parsed).keys() & {*formats.ROLE_KEYS, "type"} else None


def pairs_have_roles(messages: list[Any]) -> bool:
    """Whether a chat's pairs are of role and content. In pairs of prompt and reply, a prompt may be "user" too."""
    firsts = [message[0] for message in messages if isinstance(message, list | tuple) and len(message) == 2]
    roles = [first for first in firsts if first in PAIR_ROLES]
    return len(roles) == len(firsts) or len(set(roles)) > 1


def parsed_messages(messages: list[Any]) -> list[Any]:
    """The messages, with an object for each pair of role and content, and for each JSON text if all strings are such.

    Where only some of the strings are JSON objects, someone has written those.
    """
    stored = {text: message_in(text) for text in messages if isinstance(text, str) and text.strip()}
    is_stored = all(stored.values())
    has_roles = pairs_have_roles(messages)
    parsed: list[Any] = []
    for message in messages:
        match message:
            case [role, content] if has_roles and role in PAIR_ROLES:
                parsed.append({"role": role, "content": content})
            case str() if is_stored:
                parsed.append(stored.get(message, message))
            case _:
                parsed.append(message)
    return parsed


def is_part(value: Any) -> bool:
    """Whether this is a part of a message in a known format, and not data that the message holds."""
    if not isinstance(value, dict) or not (part := filled_keys(value)):
        return False
    kind = type_of(part)
    if kind in formats.TEXT_TYPES + formats.ENCRYPTED_TYPES + formats.MEDIA_TYPES:
        return True
    if kind.endswith(formats.CALL_TYPE_ENDINGS + formats.RESULT_TYPE_ENDINGS):
        return True
    return part.keys() <= formats.UNTYPED_PART_KEYS


def is_stored_part(value: Any) -> bool:
    """Whether an item of a JSON text has the form of a part. The text may be an answer, so the test is narrow."""
    if not is_part(value) or not (kind := type_of(part := filled_keys(value))):
        return False
    has_text_key = any(snake_case(key) in (*formats.CONTENT_KEYS, "encrypted_content") for key in value)
    return kind not in formats.TEXT_TYPES or (has_text_key and "name" not in part)


def parts_in(value: Any) -> list[Json] | None:
    """The typed parts that a string holds as a JSON list, or None."""
    parts = json_or_none(value) if isinstance(value, str) and value.startswith("[") else None
    return parts if parts and all(map(is_stored_part, parts)) else None


def take_failure(part: Json) -> bool:
    """Removes the keys by which a call or its result says how it ended, and returns whether it failed."""
    # Under `error` may stand a flag, or else the error's text, which stays.
    marks = {key: part[key] for key in formats.FAILURE_MARKS.keys() & part.keys()}
    flags = {key: value for key, value in marks.items() if key != "error" or isinstance(value, bool)}
    for key in flags:
        del part[key]
    is_flagged = any(str(value).lower() in formats.FAILURE_MARKS[key] for key, value in flags.items())
    return is_flagged or ("error" in part and part["error"] not in formats.NO_VALUE)


def has_null_result(part: Json) -> bool:
    """Whether a tool's message has a key for its result, and each such key is null."""
    results = [part[key] for key in ("content", "value", "output", "result", "response") if key in part]
    return bool(results) and all(result is None for result in results)


def as_failure(texts: Iterable[str]) -> str:
    """The texts of a failed call's result, after a word that says so, unless they begin with it."""
    text = join_texts(texts)
    if re.match(r"\s*error\b", text, re.IGNORECASE):
        return text
    return f"Error: {text}" if text else "Error"


def names_its_tool(value: Any) -> bool:
    """Whether this is one or more calls with their names, and not the arguments of a call."""
    value = json_or_none(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        return isinstance(value, list)
    keys = {snake_case(key) for key in value}
    return "function" in keys or bool(keys & {*formats.NAME_KEYS} and keys & {*formats.ARGUMENT_KEYS})


def is_result_part(value: Any) -> bool:
    """Whether this is a part of a tool's message. A tool's own data may have a `type` too, so the test is narrow."""
    if not is_part(value):
        return False
    part = filled_keys(value)
    kind = type_of(part)
    keys = part.keys() - {"type", "cache_control"}
    if kind in formats.MEDIA_TYPES:
        return bool(keys & {"source", "image_url", "input_audio", "data"})
    if kind.endswith(formats.RESULT_TYPE_ENDINGS):
        return bool(keys & {"tool_use_id", "tool_call_id"})
    return len(keys) == 1 and keys <= {"text", "value", "json", "logs", *formats.WRAPPED_RESULT_KEYS}


def is_metadata(key: str) -> bool:
    """Whether a key describes a message, and is no part of what was said."""
    return key in formats.METADATA_KEYS or key.endswith(("_id", "_ids"))


def without_tagged_escapes(text: str) -> str:
    """The text, with characters for the `\\u` escapes of JSON that stands between Hermes' tags."""
    return TAGGED_JSON.sub(lambda match: without_escapes(match[0]), text) if "\\u" in text else text


def without_template(text: str, role: str) -> str:
    """A message's text without the header and end token that a chat template left. A token that it quotes stays."""
    if "<" not in text:
        return text
    start = TURN_START.match(text)
    is_wrapped = bool(start and role_of({"role": start[start.lastindex or 0]}) == role)
    if start and is_wrapped and not TURN_START.search(text, start.end()):
        text = text[start.end() :]
    elif TURN_START.search(text):
        return text
    ends = list(TURN_END.finditer(text))
    if ends and not text[ends[-1].end() :].strip():
        body = text[: ends[-1].start()]
        if is_wrapped or (len(ends) == 1 and body[-1:].strip()):
            return body
    return text


class ChatReader:
    """Turns one document's messages into texts. Whatever holds content is either yielded or refused.

    `place` names the record in an error.
    """

    OWNER = "flatten_chat"
    """The recipe's key that an error names."""
    KEEPS = True
    """Whether that has `keep`, besides `ignore`."""

    def __init__(self, config: FlattenChat, place: str) -> None:
        self.config = config
        self.place = place
        self.kept = [snake_case(name) for name in config.keep]
        self.ignored = [snake_case(name) for name in config.ignore]
        self.reads_plain_keys = {"role", "content"}.isdisjoint(self.kept + self.ignored)

    def message(self, message: Any) -> Iterator[str]:
        """The texts of one of `parsed_messages`."""
        if not isinstance(message, dict):
            yield from self.content(message, "")
            return
        filled = filled_keys(message)
        role = role_of(filled)
        if role in formats.SYSTEM_ROLES and not self.config.system:
            return
        # Most messages are a role and a text, and need not be searched for every key that `part` knows.
        is_plain = filled.keys() == {"role", "content"} and filled["role"] in ("user", "assistant", "system")
        if is_plain and self.reads_plain_keys:
            yield from self.content(filled["content"], role)
        else:
            yield from self.part(message, role)

    def part(self, raw_part: Json, role: str, is_call: bool = False) -> Iterator[str]:
        """The texts of a message or of one of its parts, since formats differ in which of the two holds a key.

        Each known key is removed from `part` as it is read, and any that remains is refused.
        """
        part = {key: value for key, value in filled_keys(raw_part).items() if key not in self.ignored}
        kind = type_of(part)
        if kind in self.ignored or kind in formats.ENCRYPTED_TYPES:
            return
        if kind in formats.MEDIA_TYPES:
            raise MidtrainError(
                f"{self.place}: a message has a part of type '{kind}', which is no text. To train on the rest, "
                f"set {self.OWNER}'s ignore: [{kind}]."
            )
        if kind.endswith(formats.RESULT_TYPE_ENDINGS):
            role = "tool"
        if role in formats.RESULT_ROLES:
            # A search that found nothing has a result all the same.
            part |= {key: raw_part[key] for key in ("content", "output", "result") if raw_part.get(key) in ([], {})}
        names_call = isinstance(part.get("function"), dict) or ("name" in part and part.keys() & {"arguments", "args"})
        is_call = is_call or bool(names_call) or kind.endswith(formats.CALL_TYPE_ENDINGS)
        call = self.take_call(part) if is_call else None
        part |= {key: parts for key in formats.LIST_KEYS & part.keys() if (parts := parts_in(part[key]))}
        # Some servers give the same reasoning under two keys.
        reasoning = [part.pop(key) for key in formats.REASONING_KEYS if key in part]
        if reasoning:
            yield from self.reasoning(reasoning)
        if call:
            yield call
        if (is_call or role in formats.RESULT_ROLES) and take_failure(part):
            yield as_failure(self.rest_of_part(part, role))
        elif role in formats.RESULT_ROLES and not is_call and has_null_result(raw_part):
            # Parquet also gives null to a key that only other messages have.
            yield from list(self.rest_of_part(part, role)) or ["null"]
        else:
            yield from self.rest_of_part(part, role)

    def reasoning(self, values: list[Any]) -> Iterator[str]:
        """The distinct texts under a part's keys for reasoning."""
        return iter(dict.fromkeys(self.content([value for value in values if not isinstance(value, bool)], "")))

    def call(self, name: str, arguments: Any, call_id: Any = None) -> str:
        """The text of a tool call."""
        return f"{name}({as_text(arguments)})"

    def tool_list(self, tools: Any) -> Iterator[str]:
        yield as_text(tools)

    def rest_of_part(self, part: Json, role: str) -> Iterator[str]:
        """The texts of a part from which its reasoning and its own call have been removed."""
        for key in formats.TEXT_KEYS:
            if key in part:
                yield from self.body(part.pop(key), role, part)
        if isinstance(part.get("executable_code"), dict):
            yield from self.part(part.pop("executable_code"), "")
        for key in formats.TOOL_LIST_KEYS:
            if key in part and (tools := part.pop(key)) and self.config.system:
                yield from self.tool_list(tools)
        yield from self.calls([part.pop(key) for key in formats.CALL_KEYS if key in part])
        for key in formats.RESULT_KEYS:
            if key in part:
                yield from self.result(part.pop(key))
        for key in formats.WRAPPED_RESULT_KEYS:
            if key in part:
                yield from self.wrapped_results(part.pop(key))
        for key in self.kept:
            if key in part:
                yield as_text(part.pop(key))
        self.refuse_unknown_keys(part)

    def body(self, value: Any, role: str, message: Json) -> Iterator[str]:
        """The texts under `content` or a like key. The role says whether that is text, a call or a result."""
        recipient = message.get("recipient")
        if role in formats.RESULT_ROLES and "author" in message and chatgpt_parts(value):
            yield from self.content(value, "")
        elif role in formats.RESULT_ROLES:
            yield from self.result(value)
        elif role in formats.CALL_ROLES and "name" in message and not names_its_tool(value):
            yield self.call(message["name"], value)
        elif role in formats.CALL_ROLES:
            yield from self.calls(value)
        elif role == "assistant" and isinstance(recipient, str) and recipient not in ("all", "user", "assistant"):
            yield self.call(recipient.removeprefix("functions."), "".join(self.content(value, "")))
        elif isinstance(tool := message.get("metadata"), str) and str(value).startswith(formats.CHATGLM_CALL):
            yield f"{tool}\n{value}"
        else:
            yield from self.content(value, role)

    def content(self, value: Any, role: str, in_list: bool = False) -> Iterator[str]:
        """The texts of a message's content: a string, a list of parts, one part, or data, which is written as JSON."""
        if isinstance(value, str):
            yield without_tagged_escapes(without_template(value, role))
        elif isinstance(value, list):
            for inner in self.with_sentences_joined(value):
                yield from self.content(inner, role, in_list=True)
        elif isinstance(value, dict):
            if is_part(value) or self.is_other_part(filled_keys(value), in_list):
                yield from self.part(value, role)
            elif wrapped := unwrapped(filled_keys(value), self.place):
                for inner in wrapped:
                    yield from self.message(inner) if "role" in inner else self.part(inner, role)
            elif filled_keys(value):
                yield as_text(value)
        elif not is_empty(value):
            yield as_text(value)

    def with_sentences_joined(self, parts: list[Any]) -> list[Any]:
        """The parts, with each run of text parts that split one sentence as one. A reply with citations comes so."""
        joined: list[Any] = []
        for part in parts:
            before = self.plain_text(joined[-1]) if joined else None
            text = self.plain_text(part)
            if before and text and (before.endswith(" ") or SENTENCE_GOES_ON.match(text)):
                joined[-1] = {"type": "text", "text": before + text}
            else:
                joined.append(part)
        return joined

    def plain_text(self, value: Any) -> str | None:
        """The text of a part of type `text` that holds nothing else to keep or refuse, and else None."""
        if not isinstance(value, dict) or type_of(part := filled_keys(value)) != "text":
            return None
        others = part.keys() - {"type", "text", *self.ignored}
        is_plain = all(is_metadata(key) and key not in self.kept for key in others)
        return part["text"] if is_plain and isinstance(part.get("text"), str) else None

    def is_other_part(self, value: Json, in_list: bool) -> bool:
        """Whether an object of no known type is a part all the same, and not data such as a structured answer."""
        if type_of(value) in self.ignored or (in_list and value.keys() & formats.MEDIA_KEYS):
            return True
        if in_list and value.keys() & {"type", "text"}:
            return bool(value.keys() & formats.CONTENT_KEYS)
        # OpenAI's assistants wrap each text once more.
        return value.keys() <= {"value", "annotations"} and isinstance(value.get("value"), str)

    def calls(self, value: Any) -> Iterator[str]:
        """Each tool call in the value, as `name(arguments)`."""
        if isinstance(value, list):
            for inner in value:
                yield from self.calls(inner)
        elif isinstance(value, dict):
            if filled_keys(value):
                yield from self.part(value, "", is_call=True)
        elif isinstance(value, str) and isinstance(parsed := json_or_none(value), dict | list):
            yield from self.calls(parsed)
        elif isinstance(value, str) and value.startswith(("[{'", "{'")):
            raise BadRecord(self.place, "a tool call is written as Python prints it. Save it as JSON.")
        elif not is_empty(value) and value not in formats.NO_VALUE:
            yield as_text(value)

    def take_call(self, part: Json) -> str | None:
        """Removes a call's name and arguments from the part, and returns them as `name(arguments)`."""
        for wrapper in ("function", "custom"):
            function = part.get(wrapper)
            if isinstance(function, str):
                function = json_or_none(function) or {"name": function}
            if isinstance(function, dict):
                del part[wrapper]
                part |= {key: value for key, value in filled_keys(function).items() if key not in self.ignored}
        name = next((part.pop(key) for key in formats.NAME_KEYS if key in part), None)
        key = next((key for key in formats.ARGUMENT_KEYS if key in part), None)
        if name is None and key is None:
            return None
        return self.call(name or type_of(part), part.pop(key) if key else {}, part.get("call_id") or part.get("id"))

    def result(self, value: Any) -> Iterator[str]:
        """The texts of a tool's result: those of its parts if it has any, and else the value as text or JSON."""
        parts = json_or_none(value) if isinstance(value, str) and value.startswith('[{"type"') else value
        parts = parts if isinstance(parts, list) else [parts]
        if parts and all(map(is_result_part, parts)) and (isinstance(value, list) or type_of(parts[0])):
            for part in parts:
                yield from self.part(part, "tool")
        else:
            yield without_tagged_escapes(as_text(value))

    def wrapped_results(self, value: Any) -> Iterator[str]:
        """The texts of results that each stand in an object beside the tool's name or the call's id."""
        for result in value if isinstance(value, list) else [value]:
            keys = filled_keys(result).keys() if isinstance(result, dict) else set()
            others = keys - formats.CONTENT_KEYS - formats.FAILURE_MARKS.keys()
            if keys & formats.CONTENT_KEYS and all(map(is_metadata, others)):
                yield from self.part(result, "tool")
            elif not is_empty(result):
                yield as_text(result)

    def refuse_unknown_keys(self, rest: Json) -> None:
        """Raises if one of the keys that were not read may hold content."""
        for key, value in rest.items():
            inner = filled_keys(value) if isinstance(value, dict) else None
            is_flag_or_empty = isinstance(value, bool) or inner == {}
            hides_content = bool(inner and inner.keys() & formats.CONTENT_KEYS) and key != "logprobs"
            if hides_content or not (is_metadata(key) or is_flag_or_empty):
                settings = "the step's 'keep' or 'ignore'" if self.KEEPS else f"{self.OWNER}.ignore"
                raise MidtrainError(
                    f"{self.place}: {self.OWNER} does not know a message's '{key}', which holds "
                    f"{as_text(value)[:60]!r}. List it under {settings}."
                )


def messages_of(document: Document, name: str) -> list[Any]:
    """The messages in the field. Hugging Face's datasets may store a list of objects as an object of lists."""
    columns = value_in(document, name) if isinstance(document.fields.get(name), dict) else None
    if (
        columns
        and all(isinstance(column, list) for column in columns.values())
        and len({*map(len, columns.values())}) == 1
    ):
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return list_in(document, name)


def join_texts(texts: Iterable[str]) -> str:
    """The texts that are not blank, with a blank line between them."""
    return "\n\n".join(text for text in texts if text.strip())
