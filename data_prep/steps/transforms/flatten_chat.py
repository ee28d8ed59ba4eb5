"""The `flatten_chat` step: a chat as plain text, with its messages and the fields beside them that belong to it."""

import functools
import re
from collections.abc import Container, Iterable, Iterator
from itertools import filterfalse, pairwise
from typing import Any

from data_prep.read.documents import REDACTED, Document, DocumentOrDrop, dropped_as_redacted, fill
from data_prep.read.formats.rows import BadRecord
from data_prep.steps.base import DocumentTransform
from data_prep.steps.transforms import chat_formats as formats
from data_prep.steps.transforms.chat import (
    ChatReader,
    filled_keys,
    is_metadata,
    join_texts,
    messages_of,
    parsed_messages,
    parts_in,
    role_of,
    snake_case,
)
from data_prep.steps.transforms.stored_parts import stored_reply, with_stored_parts
from data_prep.steps.transforms.structured import as_text, json_or_none, value_in
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.steps.transforms import FlattenChat

REASONING_KEYS = frozenset(formats.REASONING_KEYS)
PREAMBLE_KEYS = frozenset(formats.RECORD_SYSTEM_KEYS + formats.RECORD_TOOL_KEYS)
CONVERSATION_WORDS = frozenset(
    formats.RECORD_PROMPT_WORDS
    + formats.RECORD_REASONING_WORDS
    + formats.RECORD_REPLY_WORDS
    + formats.RECORD_OTHER_WORDS
)
MIN_PROSE_WORDS = 12
"""A field of any name that holds so many words in one string may be a part of the conversation."""
PROSE_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")
"""Chinese and Japanese have no spaces, so there two characters count as a word."""
ONE_WORD = re.compile(r"[\w./:@#+-]*|\w+://\S+")
"""A word, a number, an id, a path or a URL."""
MIN_PHRASE_WORDS = 6
MIN_REPEATED_WORDS = 4
"""A shorter system prompt is repeated only by a system message, or by a first line of its own."""
CAPITALIZED_WORDS = re.compile(r"(?:(?:[A-Z][a-z]+|\d[\d.:+-]*|&|and|of)(?:,? |\Z))+")
"""Such as "Counting & Probability". Any other few words may be code or a phrase."""
REDUNDANT_IN_NUMBER = re.compile(r"(?<=\d)(?:,|\{,\})(?=\d{3}(?!\d))|(?<=\d)\.0+(?!\d)")


@functools.lru_cache(maxsize=1024)
def head_word(name: str) -> str:
    """The word that says what a field holds: `response` for `model_responses`, `response_2` and `response_text`."""
    words = [word.removesuffix("s") if word != "analysis" else word for word in re.findall("[a-z]+", name)]
    while len(words) > 1 and words[-1] in formats.RECORD_NAME_ENDINGS:
        words.pop()
    return words[-1] if words else ""


def plain_names(words: Iterable[str]) -> list[str]:
    """The names of fields that hold just what a word says. Of `response_a` and `response_b`, the user must choose."""
    return [f"{word}{ending}" for word in words for ending in ("", "_content", "_text")]


def parsed(value: Any) -> Any:
    """The list or object that a value holds as JSON text, or else the value."""
    return json_or_none(value) or value if isinstance(value, str) and value.startswith(("[", "{")) else value


def nested_tools(value: Any) -> Iterator[Any]:
    """Each list of tool definitions inside a field. A list of bare names only describes the record."""
    if isinstance(value := parsed(value), dict):
        for key, inner in filled_keys(value).items():
            if key not in formats.RECORD_TOOL_KEYS:
                yield from nested_tools(inner)
            elif isinstance(tools := parsed(inner), list) and any(isinstance(parsed(tool), dict) for tool in tools):
                yield inner


def texts_in(value: Any) -> Iterator[str]:
    """The strings and numbers anywhere in a value, but for settings such as "on" and a message's metadata."""
    value = parsed(value)
    if isinstance(value, dict):
        for key, inner in filled_keys(value).items():
            if not is_metadata(key) or isinstance(inner, dict):
                yield from texts_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from texts_in(inner)
    elif isinstance(value, str | int | float) and str(value).strip().lower() not in ("", *formats.SETTING_VALUES):
        yield str(value)


def comparable(text: str) -> str:
    """The text with single spaces, and with one spelling for each number: 1000 for 1,000.0, and 2.5 for 2.50."""
    text = re.sub(r"(\.\d*[1-9])0+(?!\d)", r"\1", text)
    return " ".join(REDUNDANT_IN_NUMBER.sub("", text).split())


def stands_whole(answer: str, text: str) -> bool:
    """Whether the answer is in the text, and not as a part of a longer number or word: 4 is in "4cm", not in "4.5"."""
    if re.search(r"\d", answer):
        return bool(re.search(rf"(?<!\d)(?<!\d\.){re.escape(answer)}(?!\.?\d)", text))
    return bool(re.search(rf"(?<![A-Za-z]){re.escape(answer)}(?![A-Za-z])", text))


def is_reply(message: Any) -> bool:
    """Whether a message may be the model's: it has no role, or none of a user, a system or a tool."""
    role = role_of(filled_keys(message)) if isinstance(message, dict) else ""
    return role not in ("user", *formats.SYSTEM_ROLES, *formats.RESULT_ROLES)


def fields_beside(document: Document, messages_field: str) -> Json:
    """The record's fields that hold something, but for the messages, by their names in snake case.

    Those under `chat_template_kwargs`, and those beside messages that stand inside a field, are among them.
    """
    messages_field = messages_field.strip("{}")
    path = [messages_field] if messages_field in document.fields else re.findall(r"[^.\[\]]+", messages_field)
    fields: Json = {}
    container: Any = readable_fields(document)
    for key in path:
        if not isinstance(container, dict):
            break
        container = filled_keys(container)
        inner = container.pop(snake_case(key), None)
        fields |= container
        container = inner
    arguments = fields.pop(formats.TEMPLATE_ARGUMENTS, None)
    if isinstance(arguments, str):
        arguments = json_or_none(arguments)
    return filled_keys(arguments) | fields if isinstance(arguments, dict) else fields


def readable_fields(document: Document) -> Json:
    """The record's fields, freed of their file format, without unreadable ones that a chat does not need."""
    values = {}
    for name in document.fields:
        try:
            values[name] = value_in(document, name)
        except MidtrainError:
            if head_word(snake_case(name)) in CONVERSATION_WORDS or snake_case(name) in PREAMBLE_KEYS:
                raise
    return values


class ChatRecord:
    """One record: its messages, and the fields beside them. Each field that goes into the text leaves `fields`."""

    def __init__(self, document: Document, config: FlattenChat) -> None:
        self.config = config
        self.place = document.place
        self.reader = ChatReader(config, document.place)
        self.stored_messages = parsed_messages(messages_of(document, config.messages))
        self.messages = with_stored_parts(self.stored_messages)
        self.texts_by_message = [list(self.reader.message(message)) for message in self.messages]
        self.message_texts = [text for texts in self.texts_by_message for text in texts]
        self.field_names = {snake_case(name) for name in document.fields} - {*self.reader.ignored}
        self.fields = fields_beside(document, config.messages)
        for name in self.reader.ignored:
            self.fields.pop(name, None)

    def has_blank_reply(self) -> bool:
        """Whether a turn of the model's ends in a blank message, or the field that should hold the reply is blank."""
        for index, (is_models, is_next_models) in enumerate(pairwise([*map(is_reply, self.messages), False])):
            if is_models and not is_next_models and not any(map(str.strip, self._texts_after_reasoning(index))):
                return True
        # A table gives every row the reply's column, also those rows whose messages end in their reply.
        if not self._ends_with_user():
            return False
        names = [name for name in plain_names(formats.RECORD_REPLY_WORDS) if name in self.field_names]
        return bool(names) and not any(join_texts(self._texts_of(self.fields.get(name))) for name in names)

    def _texts_after_reasoning(self, index: int) -> Iterable[str]:
        """The texts of a message without its reasoning. Of a pair of prompt and reply, those of the reply."""
        message = self.messages[index]
        if isinstance(message, dict):
            if REASONING_KEYS.isdisjoint(map(snake_case, message)):
                return self.texts_by_message[index]
            message = {key: value for key, value in filled_keys(message).items() if key not in REASONING_KEYS}
        return self.reader.message(message[-1:] if isinstance(message, list) else message)

    def _ends_with_user(self) -> bool:
        last = self.messages[-1]
        return isinstance(last, dict) and role_of(filled_keys(last)) == "user"

    def text(self) -> str:
        """The whole conversation. Raises for a field that would be lost."""
        chat = join_texts(self.message_texts)
        preamble = self._take_preamble(chat)
        kept_prompts = [name for name in self.reader.kept if head_word(name) in formats.RECORD_PROMPT_WORDS]
        before = self._take(kept_prompts)
        after = self._take([*self._reply_fields(), *self.reader.kept])
        text = join_texts([*preamble, *before, chat, *after])
        self._refuse_lost_fields(text)
        self._refuse_lost_answers(after)
        return text

    def _take(self, names: Iterable[str]) -> list[str]:
        """Removes those fields, and returns their texts."""
        values = [self.fields.pop(name) for name in names if name in self.fields]
        return [text for value in values for text in self._texts_of(value)]

    def _texts_of(self, value: Any) -> Iterator[str]:
        """The texts of a field, which may hold messages of its own."""
        if isinstance(value, str):
            # Whether it is stored JSON text depends on the messages before it.
            value = stored_reply(value, self.stored_messages)
        for item in value if isinstance(value, list) else [value]:
            is_message = isinstance(item, dict) and filled_keys(item).keys() & {*formats.ROLE_KEYS}
            yield from self.reader.message(item) if is_message else self.reader.content(item, "")

    def _reply_fields(self) -> list[str]:
        """If the user has the last word: the fields with the reasoning, and then the first with a reply."""
        if not self._ends_with_user():
            return []

        def named(words: Iterable[str]) -> list[str]:
            return [name for name in plain_names(words) if name in self.fields]

        reasoning = [name for name in named(formats.RECORD_REASONING_WORDS) if any(texts_in(self.fields[name]))]
        return reasoning + named(formats.RECORD_REPLY_WORDS)[:1]

    def _take_preamble(self, chat: str) -> list[str]:
        """Removes the system prompt and the tools, and returns their texts, unless a message repeats them."""
        values = {key: self.fields.pop(key) for key in PREAMBLE_KEYS & self.fields.keys()}
        values = {key: value for key, value in values.items() if isinstance(value, str | list | dict)}
        if not self.config.system:
            return []
        texts: list[str] = []
        for value in (values[key] for key in formats.RECORD_SYSTEM_KEYS if key in values):
            if isinstance(value, dict):
                system_texts = self.reader.message(value)
            else:
                system_texts = self.reader.content(parts_in(value) or value, "system")
            texts += (text for text in system_texts if not self._opens_with(chat, text.strip()))
        tool_lists = [values[key] for key in formats.RECORD_TOOL_KEYS if key in values]
        tool_lists += nested_tools({name: value for name, value in self.fields.items() if name not in self.reader.kept})
        for value in tool_lists:
            is_text_list = isinstance(value, list) and all(isinstance(tool, str) for tool in value)
            tools = "\n".join(map(as_text, value)) if is_text_list else as_text(value)
            # A system message may spell the tools in many ways, but each way has their descriptions. A user who says
            # "Get the weather" has not listed a tool.
            instructions = join_texts([*texts, *self._system_texts()])
            descriptions = re.findall(r'"description": ?"([^"\\]+)', tools) or [tools]
            is_described = all(description in instructions for description in descriptions)
            is_quoted = tools.startswith(("[", "{")) and tools in chat
            if tools not in formats.NO_VALUE and not is_described and not is_quoted:
                texts.append(tools)
        return texts

    def _opens_with(self, chat: str, system: str) -> bool:
        """Whether the chat repeats this system prompt. A user may begin with the same few words by chance."""
        if not chat.lstrip().startswith(system):
            return False
        if join_texts(self._system_texts()).lstrip().startswith(system):
            return True
        rest = chat.lstrip().removeprefix(system)
        if len(PROSE_WORD.findall(system[:1000])) >= MIN_REPEATED_WORDS:
            return not re.match("[A-Za-z0-9]", rest) or not system[-1].isalnum()
        first_text = next(filter(str.strip, self.message_texts), "")
        return first_text.strip().startswith(f"{system}\n")

    def _system_texts(self) -> Iterator[str]:
        for message in self.messages:
            if isinstance(message, dict) and role_of(filled_keys(message)) in formats.SYSTEM_ROLES:
                yield from self.reader.message(message)

    def _refuse_lost_fields(self, text: str) -> None:
        """Raises if a field that may be a part of the conversation, by its name or its value, is not in the text."""
        candidates = [(name, part) for name, value in self.fields.items() for part in self._parts_in(name, value)]
        if not candidates:
            return
        comparable_text = comparable(text)
        position = 0
        for name, part in candidates:
            comparable_part = comparable(part)
            # A field that holds the messages again has them in order, so each is found just after the last.
            if (found := comparable_text.find(comparable_part, position)) >= 0:
                position = found
            elif comparable_part not in comparable_text and not self._is_rendering(name, comparable_part):
                raise self._lost_field_error(name, part, "message")

    def _parts_in(self, name: str, value: Any) -> Iterator[str]:
        """The texts in a field beside the messages that may belong to the conversation, by their key or their form."""
        if name in PREAMBLE_KEYS and not self.config.system:
            return
        if (
            is_named_for(name, CONVERSATION_WORDS)
            or name in formats.RECORD_SYSTEM_KEYS
            or (is_named_for(name, formats.RECORD_MATERIAL_WORDS) and not is_one_word(value))
        ):
            yield from texts_in(value)
        elif isinstance(value := parsed(value), dict):
            taken_tools = list(nested_tools(value))
            for key, inner in filled_keys(value).items():
                if inner not in taken_tools:
                    yield from self._parts_in(key, inner)
        elif is_metadata(name) or is_named_for(name, formats.RECORD_LABEL_WORDS + formats.RECORD_TARGET_WORDS):
            yield from filter(is_prose, texts_in(value))
        else:
            yield from filterfalse(is_label, texts_in(value))

    def _refuse_lost_answers(self, appended: list[str]) -> None:
        """Raises if a field holds a short answer that no reply gives. A question that lists "B" does not answer it."""
        answers = list(short_answers(self.fields, formats.RECORD_REPLY_WORDS))
        targets = list(short_answers(self.fields, formats.RECORD_TARGET_WORDS))
        if not answers and not targets:
            return
        replies = comparable(join_texts([*self._reply_texts(), *appended]))
        if not replies:
            answers += targets
        for name, answer in answers:
            if not stands_whole(comparable(answer), replies):
                raise self._lost_field_error(name, answer, "reply")

    def _reply_texts(self) -> Iterator[str]:
        for message, texts in zip(self.messages, self.texts_by_message, strict=True):
            if not isinstance(message, dict) or role_of(filled_keys(message)) not in ("user", *formats.SYSTEM_ROLES):
                yield from texts

    def _lost_field_error(self, name: str, part: str, searched: str) -> MidtrainError:
        return MidtrainError(
            f"{self.place}: the field '{name}' beside the messages holds {part[:60]!r}, which no {searched} "
            "does. List it under flatten_chat's 'keep' or 'ignore'."
        )

    def _is_rendering(self, name: str, comparable_part: str) -> bool:
        """Whether a field holds just the messages again, as a `text` column with a chat template applied does.

        Reasoning may quote all messages too. A template has prose of its own only before the first turn.
        """
        texts = [comparable(text) for text in self.message_texts]
        if len(texts) < 2 or is_named_for(name, formats.RECORD_REASONING_WORDS):
            return False
        if not all(text in comparable_part for text in texts):
            return False
        system_texts = {*map(comparable, self._system_texts())}
        first_turn = next((text for text in texts if text and text not in system_texts), "")
        rest = comparable_part[comparable_part.find(first_turn) :]
        for text in sorted(filter(None, texts), key=len, reverse=True):
            rest = rest.replace(text, "\n", 1)
        return not any(map(is_prose, rest.split("\n")))


def is_named_for(name: str, words: Container[str]) -> bool:
    """Whether a field holds what one of the words names, and not a count of it or a flag."""
    return head_word(name) in words and not name.startswith(("num_", "n_", "is_", "has_"))


def short_answers(fields: Json, words: Container[str]) -> Iterator[tuple[str, str]]:
    """Each value too short to be prose whose key, at any depth, is named for one of the words, with its field."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from ((name, answer) for _, answer in short_answers(filled_keys(value), words))
        elif is_named_for(name, words):
            # A list of objects may be the whole conversation again.
            items = [item for item in value if not isinstance(item, dict)] if isinstance(value, list) else value
            yield from ((name, text) for text in texts_in(items) if not is_prose(text))


def is_one_word(value: Any) -> bool:
    return not isinstance(value, list | dict) and bool(ONE_WORD.fullmatch(str(value)))


def is_label(text: str) -> bool:
    """Whether a text can only describe a record: one word, or a few capitalized ones."""
    text = text.strip()
    is_short = len(PROSE_WORD.findall(text[:1000])) < MIN_PHRASE_WORDS
    return is_short and (is_one_word(text) or bool(CAPITALIZED_WORDS.fullmatch(text)))


def is_prose(text: str) -> bool:
    return len(PROSE_WORD.findall(text[:1000])) >= MIN_PROSE_WORDS


class ChatFlattener(DocumentTransform[FlattenChat]):
    """Makes a document's text from all parts of its conversation, or refuses the source."""

    config_type = FlattenChat

    def process(self, document: Document) -> DocumentOrDrop:
        try:
            record = ChatRecord(document, self.config)
            if not join_texts(record.message_texts):
                return document.dropped("empty", "no message has text")
            if REDACTED in map(str.strip, record.message_texts):
                return dropped_as_redacted(document)
            if record.has_blank_reply():
                return document.dropped("blank_reply", "a reply has no text and no tool call")
            chat = record.text()
        except RecursionError:
            raise BadRecord(document.place, "its messages are nested too deeply.") from None
        # A template's checks of encoding and length apply to this text too.
        text = fill("{chat}", {"chat": chat}, document.place)
        return document.with_text(text) if text else document.dropped("empty", "no message has text")
