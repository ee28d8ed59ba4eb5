"""Conversations as tokens: the chat template applied by transformers, and where the assistant's turns lie.

A turn is what the model would write: it starts where the generation prompt ends, and ends with the template's end
token. It is found by rendering, so a template needs no `{% generation %}` marks, and may rewrite earlier turns.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_prep.tokenization.chat_encoder import QUOTED, ChatEncoder, Span, any_of, with_tokens_quoted
from data_prep.tokenization.chat_template import template_of
from data_prep.tokenization.json_codec import HIDDEN
from data_prep.tokenization.tokenizer import CHAT_TEMPLATES, TURN_ENDS, Tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, remove_folder

Messages = Sequence[Json]
"""Messages as transformers takes them: `role`, `content`, and an assistant's `reasoning_content` and `tool_calls`."""
Tools = Sequence[Json] | None
MARK = "\ufdd1"
"""A noncharacter that shows where a message ends in a rendered text."""
RESERVED = re.compile(f"[{QUOTED}{MARK}{HIDDEN}]")
NOT_COMPARED = re.compile(r"\\[nrtbf]|[\W_]")
"""What a template may change in a text that it keeps: white space, punctuation and JSON's escapes."""
QUESTION = {"role": "user", "content": "x"}
REPLY = {"role": "assistant", "content": "x"}
REMEDY = "Name another template in tokenizer.chat_template."


class BadChat(Exception):
    """A conversation that the template cannot render as it is."""

    def __init__(self, reason: str, evidence: str) -> None:
        super().__init__(reason, evidence)
        self.reason = reason
        self.evidence = evidence

    def __str__(self) -> str:
        return self.evidence


class EncodedChat(NamedTuple):
    ids: np.ndarray
    """The ids that `apply_chat_template` gives the whole conversation, [tokens]."""
    spans: list[Span]
    """For each of `replies`, its first token and the position after its end token."""


class Turn(NamedTuple):
    """Where a reply lies in a rendered text, in characters."""

    header_start: int
    start: int
    end: int


def replies(messages: Messages) -> list[int]:
    """Returns the indexes of the assistant's messages, but for one that opens the conversation and answers nothing."""
    return [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]


def with_mark(message: Json) -> Json:
    """Returns a message with `MARK` at the end of its content, before any white space that a template may trim."""
    content = message["content"]
    end = len(content.rstrip())
    return message | {"content": content[:end] + MARK + content[end:]}


def texts_in(value: Any) -> Iterator[str]:
    """Yields the keys, strings and whole numbers of JSON data."""
    if isinstance(value, dict):
        yield from texts_in([*value, *value.values()])
    elif isinstance(value, list):
        for inner in value:
            yield from texts_in(inner)
    elif type(value) in (str, int):
        yield str(value)


def parts_of(message: Json) -> Iterator[tuple[str, str]]:
    """Yields each text that a message holds, after the words for it in an error."""
    yield f"the {message['role']}'s text", message.get("content") or ""
    yield "the assistant's reasoning", message.get("reasoning_content") or ""
    for call in message.get("tool_calls", ()):
        for text in texts_in([call["function"]["name"], call["function"]["arguments"]]):
            yield "a tool call", text


def refuse_lost(parts: Iterator[tuple[str, str]], rendered: str) -> None:
    for label, text in parts:
        if text.strip() not in rendered and NOT_COMPARED.sub("", text) not in NOT_COMPARED.sub("", rendered):
            shown = text.replace(QUOTED, "")[:60]
            raise BadChat("lost_by_template", f"the chat template leaves out some of {label}, {shown!r}. {REMEDY}")


class ChatFormat:
    """The recipe's chat template with its tokenizer. All probes render their conversations and prompts through it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.template = template_of(tokenizer)
        self._encoder = ChatEncoder(tokenizer)
        self._named_tokens = {
            key: token for key, token in tokenizer.settings.items() if key.endswith("_token") and isinstance(token, str)
        }
        try:
            self.end_tokens = self._find_end_tokens()
            """The control tokens with which the template ends an assistant's turn."""
            framing = self._render([QUESTION])
        except BadChat as error:
            raise MidtrainError(error.evidence) from None
        self._end_token = any_of(self.end_tokens)
        controls = tokenizer.codec.controls.keys()
        # Such as <think> and <tool_call>, which datasets write into the assistant's text.
        written_by_model = {token for token in controls if token in self.template and token not in framing}
        self._quoted_by_assistant = any_of(controls - (written_by_model - self._encoder.flagged - {*self.end_tokens}))

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which sampling a turn stops."""
        controls = self.tokenizer.codec.controls
        return list(dict.fromkeys([*(controls[token] for token in self.end_tokens), self.tokenizer.eod]))

    def prompt_ids(self, messages: Messages, tools: Tools = None) -> list[int]:
        """Returns the ids after which a model writes its reply to these messages. It may raise `BadChat`."""
        messages, tools = self._quoted(messages, tools)
        text = self._render(messages, tools, add_generation_prompt=True)
        self._refuse_lost_context(messages, tools, text)
        return self._encoder.encode(text)[0].tolist()

    def encode(self, messages: Messages, tools: Tools = None) -> EncodedChat:
        """Returns a conversation's ids and its assistant's turns. It may raise `BadChat`."""
        messages, tools = self._quoted(messages, tools)
        text = self._render(messages, tools)
        turns = dict(zip(replies(messages), self._find_turns(messages, tools, text), strict=True))
        context = text
        for index, turn in reversed(turns.items()):
            # The generation prompt may hold the start of the reply, as it does with <think>.
            refuse_lost(parts_of(messages[index]), text[turn.header_start : turn.end])
            context = context[: turn.start] + context[turn.end :]
        self._refuse_lost_context([each for index, each in enumerate(messages) if index not in turns], tools, context)
        return EncodedChat(*self._encoder.encode(text, [(turn.start, turn.end) for turn in turns.values()]))

    def _quoted(self, messages: Messages, tools: Tools) -> tuple[list[Json], Tools]:
        if any(map(RESERVED.search, texts_in([list(messages), list(tools or ())]))):
            raise BadChat("noncharacter", "it holds a Unicode noncharacter, which is no text.")
        controls = self._encoder.controls
        quoted = [
            with_tokens_quoted(message, self._quoted_by_assistant if message["role"] == "assistant" else controls)
            for message in messages
        ]
        return quoted, with_tokens_quoted(list(tools), controls) if tools else None

    def _render(self, messages: Messages, tools: Tools = None, add_generation_prompt: bool = False) -> str:
        # Imported here, since it takes a second, and most sources hold no conversations.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            (text,), _ = render_jinja_template(
                [messages], tools, None, self.template, False, False, add_generation_prompt, **self._named_tokens
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadChat("refused_by_template", f"the chat template fails: {error}. {REMEDY}") from None
        if "\\ufdd0" in text and "\\ufdd0" not in "".join(texts_in(list(messages))):
            raise BadChat("refused_by_template", f"the chat template escapes a control token that it quotes. {REMEDY}")
        return text

    def _find_end_tokens(self) -> list[str]:
        """Returns the token after a last reply, after an earlier one, and after a tool call."""
        tokens = []
        for later in ([], [QUESTION]):
            rest = self._render([QUESTION, with_mark(REPLY), *later]).partition(MARK)[2].lstrip()
            if not (token := self._encoder.controls.match(rest)):
                found = f"{rest.split()[0]!r}, which is no control token of this tokenizer" if rest else "nothing"
                raise MidtrainError(
                    f"the chat template ends the assistant's turn with {found}, so no model could learn to stop. "
                    f"{REMEDY}"
                )
            tokens.append(token[0])
        call = {"id": "a" * 9, "type": "function", "function": {"name": MARK, "arguments": {}}}
        try:
            rest = self._render([QUESTION, REPLY | {"content": "", "tool_calls": [call]}]).partition(MARK)[2]
        except BadChat:
            rest = ""
        if not any_of(tokens).search(rest):
            tokens += self._encoder.controls.findall(rest)[-1:]
        return list(dict.fromkeys(tokens))

    def _find_turns(self, messages: Messages, tools: Tools, text: str) -> list[Turn]:
        """Returns the characters of each reply in the rendered `text`."""
        indexes = replies(messages)
        if any(messages[index - 1]["role"] == "assistant" for index in indexes):
            raise BadChat("unclear_turns", "two of the assistant's messages follow each other. Join them.")
        marked = [with_mark(message) if index + 1 in indexes else message for index, message in enumerate(messages)]
        before_first, *stretches = self._render(marked, tools).split(MARK)
        if len(stretches) != len(indexes) or before_first + "".join(stretches) != text:
            self._refuse_lost_context([messages[index - 1] for index in indexes], None, text)
            raise BadChat("unclear_turns", f"the chat template rewrites or leaves out a message. {REMEDY}")
        turns = []
        position = len(before_first)
        for index, stretch in zip(indexes, stretches, strict=True):
            start = self._length_of_header(marked[:index], tools, stretch)
            if not (end_token := self._end_token.search(stretch, start)):
                raise BadChat("unclear_turns", f"the chat template gives message {index + 1} no end token. {REMEDY}")
            turns.append(Turn(position, position + start, position + end_token.end()))
            position += len(stretch)
        return turns

    def _length_of_header(self, marked: Messages, tools: Tools, stretch: str) -> int:
        """Returns how much of `stretch`, the text after these messages, the model is given to go on from."""
        header = self._render(marked, tools, add_generation_prompt=True).rpartition(MARK)[2]
        if stretch.startswith(header):
            return len(header)
        # The generation prompt has more than an earlier turn gets, such as <think>.
        of_earlier_turn = self._render([*marked, REPLY, QUESTION], tools).rpartition(MARK)[2]
        length = len(commonprefix([header, stretch, of_earlier_turn]))  # noqa: RUF071, since these are no paths.
        divided = (token for token in self._encoder.controls.finditer(stretch) if token.start() < length < token.end())
        length = next((token.start() for token in divided), length)
        if self._end_token.search(header, length):
            raise BadChat("unclear_turns", f"the chat template writes a prompt otherwise once it has a reply. {REMEDY}")
        return length

    def _refuse_lost_context(self, messages: Messages, tools: Tools, rendered: str) -> None:
        for message in messages:
            refuse_lost(parts_of(message), rendered)
        for tool in tools or ():
            function = tool.get("function", tool)
            refuse_lost((("the tools", str(function.get(key) or "")) for key in ("name", "description")), rendered)

    @property
    def export_digest(self) -> str:
        """A digest that changes with any of the files that `save` writes."""
        return digest([self.tokenizer.export_digest, self.template, self.end_tokens])

    def save(self, folder: Path) -> None:
        """Writes the tokenizer's files, with this template as their only one."""
        self.tokenizer.save(folder)
        remove_folder((folder / CHAT_TEMPLATES[1]).parent)
        (folder / CHAT_TEMPLATES[0]).write_text(self.template, encoding="utf-8")
        settings = {key: value for key, value in self.tokenizer.settings.items() if key != "chat_template"}
        settings[TURN_ENDS] = self.end_tokens
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


@lru_cache(maxsize=2)
def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """Returns the tokenizer's `ChatFormat`, which a process makes once."""
    return ChatFormat(tokenizer)
