"""Making the documents of a source of preference pairs. `data_prep/shards/pairs.py` says how one is stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from data_prep.parts.conversations import as_plain_text, is_blank
from data_prep.parts.prompts import PROMPT_END
from data_prep.read.documents import EXCHANGES, Document, DocumentOrDrop, each_document, fill, get_field, only_field
from data_prep.read.formats.rows import BadRecord
from data_prep.shards.pairs import REJECTED_START
from data_prep.steps.tokens import count_prompt_tokens, in_batches, shared_length
from data_prep.steps.transforms.chat import messages_of
from data_prep.steps.transforms.conversation import Conversation, read_conversation
from data_prep.tokenization.chat_format import BadChat, chat_format
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import Source

PAIR_REVISION = 2
"""Raise it when the same records come to give other documents."""
BETWEEN_HALVES = "\n\n"


def pair_settings(source: Source) -> list[object]:
    """Returns what decides a source's pairs besides its `prompt`, its steps and the tokenizer."""
    ignored = source.messages.ignore if source.messages else []
    return [source.chosen, source.rejected, source.max_length, ignored, PAIR_REVISION]


def holds_messages(document: Document, template: str) -> bool:
    """Returns whether a template names only one field, and that holds messages and not text."""
    name = only_field(template)
    value = get_field(document.fields | document.notes, name, document.place) if name else None
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def messages_in(document: Document, template: str, role: str) -> list[Any]:
    """Returns the messages that a template names, or else its text as one message by `role`."""
    if holds_messages(document, template):
        return messages_of(document, template.strip("{}"))
    return [{"role": role, "content": text}] if (text := document.fill(template)) else []


def conversations_of(document: Document, source: Source) -> Iterator[Conversation]:
    """Yields the chosen conversation and the rejected one. A response that has a user's message needs no `prompt`."""
    ignore = source.messages.ignore if source.messages else []

    def read(messages: list[Any]) -> Conversation:
        # The record's system prompt and tools stand beside the messages.
        return read_conversation(replace(document, fields=document.fields | {"messages": messages}), "messages", ignore)

    for template in (source.chosen or "", source.rejected or ""):
        if not source.prompt:
            yield read(messages_of(document, template.strip("{}")))
            continue
        response = messages_in(document, template, "assistant")
        own = read(response)
        is_whole = any(message["role"] == "user" for message in own.messages)
        yield own if is_whole else read([*messages_in(document, source.prompt, "user"), *response])


class PairTexts(NamedTuple):
    """What a pair says, without any roles. A text is empty if the pair lacks it."""

    prompt: str
    chosen: str
    rejected: str
    exchanges: list[list[int]]
    """The note `EXCHANGES` of the prompt with the chosen response."""
    have_one_prompt: bool = True


def plain_pair(document: Document, source: Source) -> PairTexts:
    templates = {"prompt": source.prompt or "", "chosen": source.chosen or "", "rejected": source.rejected or ""}
    for key, template in templates.items():
        if holds_messages(document, template):
            raise BadRecord(document.place, f"'{key}' holds messages. Set chat: true on the source.")
    prompt, chosen, rejected = (document.fill(template) or "" for template in templates.values())
    return PairTexts(prompt, chosen, rejected, [[0, len(prompt), len(prompt), len(prompt + chosen)]])


def last_reply(conversation: Conversation) -> str:
    last = conversation.messages[-1:]
    is_reply = last and last[0]["role"] == "assistant" and not is_blank(last[0])
    return as_plain_text(Conversation(last))[0] if is_reply else ""


def chat_pair(document: Document, source: Source) -> PairTexts:
    chosen, rejected = conversations_of(document, source)
    context = replace(chosen, messages=chosen.messages[:-1])
    is_asked = any(message["role"] == "user" and message["content"].strip() for message in context.messages)
    prompt = f"{as_plain_text(context)[0]}\n\n" if is_asked else ""
    have_one_prompt = (context.messages, context.tools) == (rejected.messages[:-1], rejected.tools)
    return PairTexts(prompt, last_reply(chosen), last_reply(rejected), as_plain_text(chosen)[1], have_one_prompt)


def pair_texts(document: Document, source: Source) -> PairTexts:
    try:
        return chat_pair(document, source) if source.is_chat else plain_pair(document, source)
    except RecursionError:
        raise BadRecord(document.place, "its messages are nested too deeply.") from None


@dataclass(frozen=True)
class PairReader:
    """The step before a source's own, which gives each pair the text that is filtered, compared and searched.

    The text has the prompt twice, so that a search for a question with its answer finds either response.
    """

    source: Source

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_document(self.read, items)

    def read(self, document: Document) -> DocumentOrDrop:
        pair = pair_texts(document, self.source)
        text = pair.prompt + pair.chosen + BETWEEN_HALVES + pair.prompt + pair.rejected
        # A template's checks of encoding and length apply to this text too.
        if fill("{pair}", {"pair": text}, document.place) not in (text, None):
            raise BadRecord(document.place, "its messages are not valid Unicode.")
        document = document.with_text(text)
        if blank := [key for key in ("prompt", "chosen", "rejected") if not getattr(pair, key)]:
            return document.dropped("empty", f"'{blank[0]}' is null or blank, or lacks its message")
        if not pair.have_one_prompt:
            return document.dropped("different_prompts", "its two conversations differ before the last reply")
        of_rejected = [*pair.exchanges[-1][:2], len(text) - len(pair.rejected), len(text)]
        return document.with_notes(**{EXCHANGES: [*pair.exchanges, of_rejected], PROMPT_END: len(pair.prompt)})


def encode_plain_pair(document: Document, source: Source, tokenizer: Tokenizer) -> tuple[list[np.ndarray], int]:
    """Tokenizes the prompt with each response as one text. Both responses start where either joins the prompt."""
    pair = plain_pair(document, source)
    texts = [pair.prompt + pair.chosen, pair.prompt + pair.rejected]
    halves = tokenizer.encode_corpus(list(map(tokenizer.without_framing, texts)))
    alone = [replace(document, text=text, ids=ids) for text, ids in zip(texts, halves, strict=True)]
    return halves, min(count_prompt_tokens(alone, source.prompt, tokenizer))


def encode_chat_pair(document: Document, source: Source, tokenizer: Tokenizer) -> tuple[list[np.ndarray], int]:
    """Renders each conversation up to the end token of its last reply, and finds where those replies start."""
    try:
        chats = [
            chat_format(tokenizer).encode(each.messages, each.tools) for each in conversations_of(document, source)
        ]
    except BadChat as error:
        raise BadRecord(document.place, error.evidence) from None
    chosen, rejected = (ids[: spans[-1][1]] for ids, spans in chats)
    return [chosen, rejected], min(shared_length(chosen, rejected), *(spans[-1][0] for _, spans in chats))


def tokenized_pair(document: Document, source: Source, tokenizer: Tokenizer) -> DocumentOrDrop:
    """Returns the document with the ids of both halves, or drops it if DPO could not learn from it as it is."""
    if document.text != PairReader(source).read(document).text:
        raise MidtrainError(
            f"{document.place}: a step changed its text, and a pair is made of its fields. Take that step out."
        )
    halves, prompt_length = (encode_chat_pair if source.is_chat else encode_plain_pair)(document, source, tokenizer)
    chosen, rejected = halves
    if not prompt_length:
        return document.dropped("empty", "the tokenizer gives its prompt no token of its own")
    # The token that ends a response is no content.
    if min(map(len, halves)) <= prompt_length + 1:
        return document.dropped("empty", "the tokenizer makes no token of a response")
    if np.array_equal(chosen, rejected):
        return document.dropped("same_responses", "chosen and rejected have the same tokens")
    if source.max_length and (length := max(map(len, halves))) > source.max_length:
        evidence = f"its prompt and its longer response have {length:,} tokens, and max_length is {source.max_length:,}"
        return document.dropped("too_long", evidence)
    notes = document.notes | {"prompt_tokens": prompt_length, REJECTED_START: len(chosen)}
    return replace(document, ids=np.concatenate(halves), notes=notes)


def tokenized_pairs(
    items: Iterable[DocumentOrDrop], source: Source, tokenizer: Tokenizer
) -> Iterator[list[DocumentOrDrop]]:
    """Returns the items in batches, each pair with its ids and the notes that divide them."""
    return in_batches(each_document(lambda document: tokenized_pair(document, source, tokenizer), items))
