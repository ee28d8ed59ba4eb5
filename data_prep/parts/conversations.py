"""Making the documents of a source of conversations. `data_prep/shards/turns.py` says how their masks are stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from data_prep.read.documents import EXCHANGES, Document, DocumentOrDrop, each_document, fill
from data_prep.read.formats.rows import BadRecord
from data_prep.shards.turns import TRAINED_SPANS, TURNS_CUT
from data_prep.steps.tokens import in_batches
from data_prep.steps.transforms.conversation import Conversation, read_conversation
from data_prep.steps.transforms.structured import as_text
from data_prep.tokenization.chat_format import BadChat, EncodedChat, chat_format, replies
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.sources import Source

CONVERSATION_REVISION = 2
"""Raise it when the same records come to give other documents."""


def conversation_settings(source: Source) -> list[object]:
    """Returns what decides a source's conversations besides its templates, its steps and the tokenizer."""
    return [source.messages and source.messages.model_dump(), source.max_length, CONVERSATION_REVISION]


def conversation_of(document: Document, source: Source) -> Conversation:
    """Returns a record's `messages`, or else its `prompt` and `text` as a user's message and the reply."""
    if source.messages:
        try:
            return read_conversation(document, source.messages.field, source.messages.ignore)
        except RecursionError:
            raise BadRecord(document.place, "its messages are nested too deeply.") from None
    contents = {"user": document.fill(source.prompt), "assistant": document.fill(source.text)}
    return Conversation([{"role": role, "content": content or ""} for role, content in contents.items()])


def trained_replies(conversation: Conversation) -> list[int]:
    return [index for index in replies(conversation.messages) if index not in conversation.untrained]


def is_blank(message: Json) -> bool:
    return not (message["content"].strip() or message.get("tool_calls"))


def as_plain_text(conversation: Conversation) -> tuple[str, list[list[int]]]:
    """Returns all that a conversation says, without roles, and the note `EXCHANGES` of that text."""
    text = f"{as_text(conversation.tools)}\n\n" if conversation.tools else ""
    exchanges = []
    question: list[int] = []
    for message in conversation.messages:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = "\n".join(f"{function['name']}({as_text(function['arguments'])})" for function in functions)
        for piece in filter(str.strip, (message.get("reasoning_content", ""), message["content"], calls)):
            span = [len(text), len(text) + len(piece)]
            text += f"{piece}\n\n"
            if message["role"] == "user":
                question = span
            elif message["role"] == "assistant":
                exchanges.append((question or [0, 0]) + span)
    return text.removesuffix("\n\n"), exchanges


@dataclass(frozen=True)
class ConversationReader:
    """The step before a source's own, which gives each conversation the text that is filtered and searched."""

    source: Source

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_document(self.read, items)

    def read(self, document: Document) -> DocumentOrDrop:
        conversation = conversation_of(document, self.source)
        text, exchanges = as_plain_text(conversation)
        # A template's checks of encoding and length apply to this text too.
        if (fill("{chat}", {"chat": text}, document.place) or "") != text:
            raise BadRecord(document.place, "its messages are not valid Unicode.")
        document = document.with_text(text).with_notes(**{EXCHANGES: exchanges})
        if not (trained := trained_replies(conversation)):
            return document.dropped("no_reply", "the assistant has no turn to train on")
        if any(is_blank(conversation.messages[index]) for index in trained):
            return document.dropped("blank_reply", "a reply has no text and no tool call")
        return document


def encode_what_fits(conversation: Conversation, max_length: int | None, tokenizer: Tokenizer) -> EncodedChat:
    """Encodes a conversation, or else its longest start that ends with a reply and fits, or else its shortest."""
    chat = chat_format(tokenizer)
    messages = conversation.messages
    whole = encoded = chat.encode(messages, conversation.tools)
    ends = dict(zip(replies(messages), (end for _, end in whole.spans), strict=True))
    first, *later = trained_replies(conversation)
    for last in reversed([first, *(index for index in later if ends[index] <= (max_length or 0))]):
        if not max_length or len(encoded.ids) <= max_length:
            break
        # It is rendered again, since a template may write the last turn otherwise than an earlier one.
        encoded = chat.encode(messages[: last + 1], conversation.tools)
    return encoded


def tokenized_conversation(document: Document, source: Source, tokenizer: Tokenizer) -> DocumentOrDrop:
    conversation = conversation_of(document, source)
    if document.text != as_plain_text(conversation)[0]:
        raise MidtrainError(
            f"{document.place}: a step changed its text, and a conversation is made of its fields. Take that step out."
        )
    try:
        ids, all_spans = encode_what_fits(conversation, source.max_length, tokenizer)
    except BadChat as error:
        raise BadRecord(document.place, error.evidence) from None
    if source.max_length and len(ids) > source.max_length:
        evidence = f"up to its first reply it has {len(ids):,} tokens, and max_length is {source.max_length:,}"
        return document.dropped("too_long", evidence)
    trained = trained_replies(conversation)
    spans = [span for index, span in zip(replies(conversation.messages), all_spans, strict=False) if index in trained]
    notes = {"prompt_tokens": spans[0][0], TRAINED_SPANS: spans}
    cut = {TURNS_CUT: len(trained) - len(spans)} if len(spans) < len(trained) else {}
    return replace(document, ids=ids, notes=document.notes | notes | cut)


def tokenized_conversations(
    items: Iterable[DocumentOrDrop], source: Source, tokenizer: Tokenizer
) -> Iterator[list[DocumentOrDrop]]:
    """Returns the items in batches, each conversation with its ids and the notes that say which are trained on."""
    return in_batches(each_document(partial(tokenized_conversation, source=source, tokenizer=tokenizer), items))
