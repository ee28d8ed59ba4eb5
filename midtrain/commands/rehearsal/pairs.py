"""A rehearsal's preference pairs, which must fit the miniature's sequences in its small vocabulary."""

from collections.abc import Iterable, Iterator

from data_prep.parts.pairs import PairReader, pair_texts
from data_prep.read.documents import Document, documents_of, each_document
from data_prep.read.inputs import InputFile
from data_prep.read.readers import read_records
from midtrain.commands.rehearsal.chats import exchange
from midtrain_common.files import Json
from recipes.schema.sources import Source

PAIR_TEMPLATES = {"prompt": "{prompt}\n", "chosen": "{chosen}", "rejected": "{rejected}"}


def short_pair(name: str, prompt: str, chosen: str, rejected: str) -> Json:
    """Returns a record with the end of each text."""
    (question, better), (_, worse) = exchange(prompt.strip(), chosen), exchange(prompt, rejected)
    return {"id": name, "prompt": question["content"], "chosen": better["content"], "rejected": worse["content"]}


def as_pair(row: Json) -> Json:
    """Returns a generated record as a pair."""
    return short_pair(row["id"], row["text"], f"{row['text'][:30]} {row['answer']}", f"No {row['answer']}.")


def shortened_pairs(files: Iterable[InputFile], source: Source) -> Iterator[Json]:
    documents = documents_of((record for file in files for record in read_records(file)), None)
    for document in each_document(PairReader(source).read, documents):
        if isinstance(document, Document):
            pair = pair_texts(document, source)
            yield short_pair(document.id, pair.prompt, pair.chosen, pair.rejected)
