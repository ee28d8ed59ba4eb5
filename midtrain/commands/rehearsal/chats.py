"""A rehearsal's conversations, whose first exchange must fit the miniature's sequences in its small vocabulary."""

from collections.abc import Iterable, Iterator
from functools import partial

from data_prep.parts.conversations import conversation_of, trained_replies
from data_prep.read.documents import Document, documents_of, each_document
from data_prep.read.inputs import InputFile
from data_prep.read.readers import read_records
from midtrain_common.files import Json
from recipes.schema.sources import Source

MESSAGE_BYTES = 48


def exchange(question: str, answer: str) -> list[Json]:
    """Returns the ends of a question and of its answer as messages. Many records start with the same words."""
    return [
        {"role": role, "content": text.encode(errors="replace")[-MESSAGE_BYTES:].decode(errors="ignore")}
        for role, text in {"user": question, "assistant": answer}.items()
    ]


def as_conversation(row: Json) -> Json:
    """Returns a generated record as a conversation."""
    return {"id": row["id"], "messages": exchange(row["text"], f"{row['text'][:30]} {row['answer']}")}


def with_short_messages(document: Document, source: Source) -> Document:
    conversation = conversation_of(document, source)
    messages = conversation.messages
    replies = (index for index in trained_replies(conversation) if messages[index]["content"].strip())
    short = [each for index in replies for each in exchange(messages[index - 1]["content"], messages[index]["content"])]
    return document.with_notes(messages=short or exchange(str(messages[:1]), str(messages[-1:])))


def shortened_conversations(files: Iterable[InputFile], source: Source) -> Iterator[Json]:
    """Yields a source's conversations, with only the replies that have text and the message before each."""
    documents = documents_of((record for file in files for record in read_records(file)), None)
    for document in each_document(partial(with_short_messages, source=source), documents):
        if isinstance(document, Document):
            yield {"id": document.id, "messages": document.notes["messages"]}
