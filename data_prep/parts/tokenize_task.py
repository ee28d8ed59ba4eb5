"""The task that makes a part of a source with `files`."""

import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, repeat
from json.encoder import encode_basestring_ascii as as_json_string
from operator import attrgetter
from pathlib import Path

import numpy as np

from data_prep.parts.conversations import tokenized_conversations
from data_prep.parts.pairs import tokenized_pairs
from data_prep.parts.part import PROMPT_SPANS, TOKENS, PartColumns, document_hash, save_summary
from data_prep.parts.pipeline import Pipeline
from data_prep.parts.prompts import PromptFinder, has_blank_response
from data_prep.parts.step_drops import drop_writer
from data_prep.parts.texts import TextWriter, text_writer
from data_prep.read.documents import Document, DocumentOrDrop, Dropped
from data_prep.shards.indexed_dataset import (
    ShardWriter,
    token_type,
)
from data_prep.shards.turns import hash_seed
from data_prep.steps.tokens import count_prompt_tokens, in_batches, tokenized_batches
from data_prep.tokenization.fim_order import in_text_order
from data_prep.tokenization.infill_markers import InfillCounter
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, shared_tokenizer
from midtrain_common.files import new_folder
from recipes.schema.sources import Source


def name_line(document: Document) -> str:
    """Returns a document's name. It is ASCII."""
    if document.notes:
        return json.dumps({"id": document.id, "place": document.place, **document.notes}) + "\n"
    # The same line, in a tenth of the time.
    return f'{{"id": {as_json_string(document.id)}, "place": {as_json_string(document.place)}}}\n'


class PartWriter:
    """Writes a part's tokenized documents a batch at a time, and gathers its columns."""

    def __init__(self, shard: ShardWriter, texts: TextWriter, source: Source, tokenizer: Tokenizer) -> None:
        self._shard = shard
        self._texts = texts
        self._tokenizer = tokenizer
        self._has_prompts = source.has_prompts
        self._prompt_finder = PromptFinder(source)
        self._hashes = array("Q")
        self._copies = array("i")
        self.prompt_spans = array("i")
        self.unknown_tokens = 0
        self.has_notes = False
        self.infills = InfillCounter(tokenizer)

    def add(self, documents: list[Document]) -> None:
        ids = [document.tokens for document in documents]
        tokens = np.concatenate(ids, dtype=self._shard.dtype, casting="unsafe")
        lengths = list(map(len, ids))
        self._shard.data_file.write(tokens.data)
        self._shard.lengths.extend(lengths)
        self.unknown_tokens += self._tokenizer.count_unknown(tokens)
        token_view = tokens.data
        stored = [token_view[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
        seeds = [hash_seed(document.notes) for document in documents] if self._has_prompts else repeat(0)
        self._hashes.extend(map(document_hash, stored, seeds))
        self._copies.extend([document.copies for document in documents])
        self.infills.add(document.text for document in documents)
        if special_tokens := self._tokenizer.file.special_tokens:
            # The tokens stay as they are, and the text that is compared and searched has its original order.
            documents = [document.with_text(in_text_order(document.text, special_tokens)) for document in documents]
        if self._prompt_finder.may_find:
            self.prompt_spans.extend(chain.from_iterable(map(self._prompt_finder.span, documents)))
        self.has_notes = self.has_notes or any(map(attrgetter("notes"), documents))
        self._texts.add([document.text for document in documents], "".join(map(name_line, documents)).encode())

    def columns(self) -> PartColumns:
        return PartColumns(np.array(self._hashes, np.uint64), np.array(self._shard.lengths), np.array(self._copies))


@dataclass(frozen=True)
class TokenizeTask:
    """The task that runs one pipeline of source steps, tokenizes its documents, and writes a `TokenizedPart`."""

    output: Path
    tokenizer: TokenizerFile
    pipeline: Pipeline
    source: Source

    def do(self) -> None:
        tokenizer = shared_tokenizer(self.tokenizer)
        with new_folder(self.output) as tmp_dir:
            with (
                closing(ShardWriter(tmp_dir / TOKENS, token_type(tokenizer.size))) as shard,
                drop_writer(tmp_dir) as drops,
                text_writer(tmp_dir) as texts,
            ):
                writer = PartWriter(shard, texts, self.source, tokenizer)
                for batch in self._batches(tokenizer):
                    documents = []
                    for item in batch:
                        if isinstance(item, Dropped):
                            drops.add(item)
                        else:
                            documents.append(item)
                    for block in filter(None, in_batches(documents)):
                        writer.add(block)
            if any(writer.prompt_spans):
                np.save(tmp_dir / PROMPT_SPANS, np.reshape(writer.prompt_spans, (-1, 2)))
            save_summary(
                tmp_dir,
                writer.columns(),
                dropped=drops.counts,
                without_eod=0,
                unknown=writer.unknown_tokens,
                text_bytes=texts.text_bytes,
                has_notes=writer.has_notes,
                **writer.infills.summary(),
            )

    def _batches(self, tokenizer: Tokenizer) -> Iterator[Iterable[DocumentOrDrop]]:
        """Returns the pipeline's items in batches. Each document has its ids, and the notes that its shape needs."""
        items = self.pipeline.items(tokenizer)
        if self.source.shape == "chats":
            return tokenized_conversations(items, self.source, tokenizer)
        if self.source.shape == "pairs":
            return tokenized_pairs(items, self.source, tokenizer)
        if self.source.shape == "problems":
            # Imported here, since it brings the verifiers with it.
            from data_prep.parts.problems import as_problems

            return in_batches(as_problems(items, self.source, tokenizer))
        batches = tokenized_batches(items, tokenizer)
        return (self._with_prompt_lengths(batch, tokenizer) for batch in batches) if self.source.prompt else batches

    def _with_prompt_lengths(self, batch: list[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        """Yields each document with a note of its prompt's length, or drops it if it has no response to train on."""
        documents = [item for item in batch if isinstance(item, Document)]
        prompt_lengths = iter(count_prompt_tokens(documents, self.source.prompt, tokenizer))
        for item in batch:
            if isinstance(item, Dropped):
                yield item
                continue
            prompt_length = next(prompt_lengths)
            only_eod_follows = prompt_length >= len(item.tokens) - 1
            if only_eod_follows or has_blank_response(item, self.source):
                yield item.dropped("empty", f"{self.source.text!r} gives no response after the prompt")
            else:
                yield item.with_notes(prompt_tokens=prompt_length)
