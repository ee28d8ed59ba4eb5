"""The prompts that ask for tool calls: plain text after a few examples, or a conversation in the chat template."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from data_prep.read.documents import Document
from data_prep.read.tool_call_items import ToolCallItem, make_item
from data_prep.steps.tokens import shared_length
from data_prep.steps.transforms.chat import join_texts
from data_prep.steps.transforms.flatten_chat import ChatRecord
from data_prep.steps.transforms.structured import as_json
from data_prep.tokenization.chat_format import BadChat, ChatFormat, chat_format
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.tool_call_rules import normalized
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest
from recipes.schema.steps.transforms import FlattenChat

SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
"""JSON Schema's name for each type that BFCL names as Python does. Training data has the former."""
NEXT_EXAMPLE = '\n[{"name"'
"""How the list of tools starts with which a base model would begin an example of its own."""
TOOLS_INSTRUCTION = (
    "You can call the functions below. If any suit the request that follows them, reply with nothing but a JSON list "
    'of calls, in the form [{"name": ..., "arguments": {...}}]. If none does, say so.'
)
EXAMPLE_RECORD = {
    "question": "Hello.",
    "function": {
        "name": "wave",
        "description": "Waves a hand.",
        "parameters": {"type": "dict", "properties": {"times": {"type": "integer", "description": "How often."}}},
    },
    "ground_truth": [{"wave": {"times": [2]}}],
}
"""An item to try a chat template with."""


def in_json_schema(value: Any) -> Any:
    """Returns a tool's definition, or a part of it, with JSON Schema's names for its types."""
    if not isinstance(value, dict):
        return value
    return {
        key: SCHEMA_TYPES.get(inner, inner) if key == "type" and isinstance(inner, str) else in_json_schema(inner)
        for key, inner in value.items()
    }


def tools_of(item: ToolCallItem) -> list[Json]:
    """Returns the item's tools, each with its name first."""
    return [{"name": tool["name"]} | in_json_schema(tool) for tool in item.tools]


def right_reply(item: ToolCallItem) -> Json:
    """Returns the assistant's message that makes the item's right calls."""
    # Mistral's templates want an id of nine characters.
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": call._asdict()}
        for number, call in enumerate(item.right_calls())
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def flattened(item: ToolCallItem, with_reply: bool) -> str:
    """Returns the text that `flatten_chat` makes of an item: its tools, its messages, and perhaps its right calls."""
    fields = {"tools": tools_of(item), "messages": [*item.messages, *([right_reply(item)] if with_reply else [])]}
    return ChatRecord(Document(item.id, item.id, "", fields), FlattenChat()).text()


def gives_away(example: ToolCallItem, item: ToolCallItem) -> bool:
    """Whether an example has the item's request or one of its tools. BFCL asks one thing in several categories."""
    shares_a_tool = not {tool["name"] for tool in example.tools}.isdisjoint(tool["name"] for tool in item.tools)
    return shares_a_tool or normalized(example.request) == normalized(item.request)


@dataclass(frozen=True)
class PlainPrompts:
    """Prompts for a base model."""

    items: Sequence[ToolCallItem]
    """All items of the files, which the examples are drawn from."""
    num_examples: int

    @cached_property
    def _with_calls(self) -> list[ToolCallItem]:
        return [item for item in self.items if item.expected]

    def examples_for(self, item: ToolCallItem) -> list[ToolCallItem]:
        """Returns other items, drawn by the item's id. There are fewer than asked for only if no more are fit."""
        rng = random.Random(digest(item.id))
        remaining = list(self._with_calls)
        examples: list[ToolCallItem] = []
        while remaining and len(examples) < self.num_examples:
            if not gives_away(example := remaining.pop(rng.randrange(len(remaining))), item):
                examples.append(example)
        return examples

    def refuse_too_few_examples(self, items: Sequence[ToolCallItem]) -> None:
        for item in items:
            if (found := len(self.examples_for(item))) < self.num_examples:
                raise MidtrainError(
                    f"only {found} other items can be examples for '{item.id}', since an example must have calls, "
                    "and neither its request nor one of its tools. Lower num_fewshot."
                )

    def _text(self, item: ToolCallItem, with_reply: bool) -> str:
        examples = [flattened(example, with_reply=True) for example in self.examples_for(item)]
        return join_texts([*examples, flattened(item, with_reply)])

    def prompt_ids(self, item: ToolCallItem, tokenizer: Tokenizer) -> list[int]:
        """Returns the ids up to the first word of a reply.

        Many tokenizers spell a blank line differently at the end of a text, so a word is put there and taken off again.
        """
        text = self._text(item, with_reply=False)
        first, second = tokenizer.encode_documents([join_texts([text, word]) for word in ("a", "b")])
        return first[: shared_length(first, second)]

    def answered_ids(self, item: ToolCallItem, tokenizer: Tokenizer) -> tuple[list[int], int]:
        """Returns the ids of the prompt and its right calls, and how many of them are the prompt's."""
        ids = tokenizer.encode_documents([self._text(item, with_reply=True)])[0][:-1]
        return ids, shared_length(self.prompt_ids(item, tokenizer), ids)

    def stop_settings(self, tokenizer: Tokenizer) -> Json:
        """Returns the generation settings that end a reply."""
        return {"until": [NEXT_EXAMPLE]}


class ChatPrompts:
    """Prompts in the recipe's chat template, without examples.

    If the template has no place for tools or calls, the first message lists the tools and asks for calls in JSON.
    """

    def _conversation(self, item: ToolCallItem, tokenizer: Tokenizer) -> tuple[list[Json], list[Json] | None, Json]:
        """Returns the messages, the tools to pass to the template, and the right reply."""
        if takes_tools(chat_format(tokenizer)):
            tools = [{"type": "function", "function": tool} for tool in tools_of(item)]
            return item.messages, tools, right_reply(item)
        first, *later = item.messages
        content = join_texts([TOOLS_INSTRUCTION, as_json(tools_of(item)), first["content"]])
        reply = {"role": "assistant", "content": as_json([call._asdict() for call in item.right_calls()])}
        return [first | {"content": content}, *later], None, reply

    def prompt_ids(self, item: ToolCallItem, tokenizer: Tokenizer) -> list[int]:
        """Returns the ids up to the start of the assistant's turn."""
        messages, tools, _ = self._conversation(item, tokenizer)
        with refusing_bad_chat(item):
            return chat_format(tokenizer).prompt_ids(messages, tools)

    def answered_ids(self, item: ToolCallItem, tokenizer: Tokenizer) -> tuple[list[int], int]:
        """Returns the ids up to the end of a turn with the right calls, and how many of them are the prompt's."""
        messages, tools, reply = self._conversation(item, tokenizer)
        with refusing_bad_chat(item):
            ids, spans = chat_format(tokenizer).encode([*messages, reply], tools)
        start, end = spans[-1]
        return ids[:end].tolist(), start

    def stop_settings(self, tokenizer: Tokenizer) -> Json:
        """Returns the generation settings that end a reply."""
        return {"until": [], "stop_token_ids": chat_format(tokenizer).stop_ids}


def takes_tools(chat: ChatFormat) -> bool:
    """Whether a template writes both a list of tools and a call of one. Many leave them out without a word."""
    item = make_item("example", EXAMPLE_RECORD)
    try:
        chat.encode([*item.messages, right_reply(item)], [{"type": "function", "function": tools_of(item)[0]}])
    except BadChat:
        return False
    return True


@contextmanager
def refusing_bad_chat(item: ToolCallItem) -> Iterator[None]:
    try:
        yield
    except BadChat as error:
        raise MidtrainError(f"'{item.id}': {error.evidence}") from None
