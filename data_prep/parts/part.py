"""The pure task of preparation: some input becomes one part, a folder that appears whole or not at all."""

import io
import json
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import xxhash

from data_prep.parts.pipeline import Pipeline
from data_prep.parts.prompts import NO_PROMPT, PromptFinder, labelled_prompt
from data_prep.read.documents import Dropped
from data_prep.shards import checksums
from data_prep.shards.indexed_dataset import NAMES, OpenFiles, Shard, ShardWriter, beside, token_type
from data_prep.steps.tokens import BATCH_CHARACTERS, prompt_tokens, tokenized
from data_prep.tokenization.tokenizer import TokenizerFile, shared_tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, file_digest, new_folder, read_json, write_json

TOKENS = "tokens"
PROMPT_SPANS = "prompt_spans.npy"
"""Where each document's prompt starts and ends, in characters, if any has one."""
ORIGIN = ".midtrain.json"
# With fewer documents, a shared last token may be chance.
ENDINGS_THAT_TELL = 8


def content_hash(tokens: bytes, prompt_length: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(tokens, prompt_length)


@dataclass(frozen=True)
class TextPart:
    output: Path
    tokenizer: TokenizerFile
    pipeline: Pipeline | None
    """None once the part is there."""
    prompt: str | None = None
    prompt_finder: PromptFinder | None = None

    def do(self) -> None:
        assert self.pipeline and self.prompt_finder
        tokenizer = shared_tokenizer(self.tokenizer)
        hashes, copies, dropped, unknown = array("Q"), array("i"), Counter[str](), 0
        prompt_spans = array("i")
        with new_folder(self.output) as draft:
            with (
                closing(ShardWriter(draft / TOKENS, token_type(tokenizer.size))) as shard,
                beside(draft / TOKENS, NAMES).open("w") as names,
                (draft / "dropped.jsonl").open("w") as drops,
                pyarrow.output_stream(draft / "texts.zst", buffer_size=1 << 20) as texts,
            ):
                for item in tokenized(self.pipeline.items(tokenizer), tokenizer):
                    if isinstance(item, Dropped):
                        dropped[item.reason] += 1
                        print(json.dumps(asdict(item)), file=drops)
                        continue
                    given = prompt_tokens(item, item.tokens, self.prompt, tokenizer)
                    item = item.noting(prompt_tokens=given) if self.prompt else item
                    hashes.append(content_hash(shard.add(item.tokens), given))
                    copies.append(item.copies)
                    prompt_spans.extend(self.prompt_finder.span(item))
                    unknown += tokenizer.count_unknown(item.tokens)
                    print(json.dumps({"id": item.id, "place": item.place, **item.notes}), file=names)
                    texts.write(len(text := item.text.encode()).to_bytes(8) + text)
            if any(prompt_spans):
                np.save(draft / PROMPT_SPANS, np.reshape(prompt_spans, (-1, 2)))
            save_summary(draft, hashes, shard.lengths, copies, dropped=dropped, without_eod=0, unknown=unknown)

    def texts(self) -> Iterator[str]:
        with io.BufferedReader(pyarrow.input_stream(self.output / "texts.zst"), 1 << 20) as file:
            while size := file.read(8):
                yield file.read(int.from_bytes(size)).decode()

    def names(self) -> Iterator[str]:
        """Each document's id, place and notes, as a line of JSON."""
        with beside(self.output / TOKENS, NAMES).open() as lines:
            yield from lines


@dataclass(frozen=True)
class PretokenizedPart:
    """An existing shard: checked and hashed, but not copied."""

    output: Path
    tokenizer: TokenizerFile
    prefix: Path

    def do(self) -> None:
        tokenizer = shared_tokenizer(self.tokenizer)
        origin = beside(self.prefix, ORIGIN)
        if origin.is_file() and (made_with := read_json(origin)["tokenizer"]) != tokenizer.fingerprint:
            raise MidtrainError(
                f"{self.prefix} was made with another tokenizer (fingerprint {made_with}, not "
                f"{tokenizer.fingerprint}). Give its text under 'files' instead."
            )
        hashes, lengths, endings = array("Q"), array("i"), Counter[int]()
        dtype = token_type(tokenizer.size)
        has_checksums = beside(self.prefix, ".bin" + checksums.SUFFIX).is_file()
        shard = Shard.open(self.prefix, self.prefix if has_checksums else None)
        for number, tokens in enumerate(shard.each_document()):
            if len(tokens) and not 0 <= tokens.min() <= tokens.max() < tokenizer.size:
                raise MidtrainError(
                    f"{self.prefix}, document {number}: its ids run from {tokens.min()} to {tokens.max()}, and the "
                    f"tokenizer has {tokenizer.size:,}. It was made with another tokenizer."
                )
            hashes.append(content_hash(tokens.astype(dtype).tobytes()))
            lengths.append(len(tokens))
            endings.update(tokens[-1:].tolist())
        if len(endings) == 1 and endings.total() >= ENDINGS_THAT_TELL and tokenizer.eod not in endings:
            raise MidtrainError(
                f"{self.prefix}: every document ends in id {min(endings)}, and this tokenizer ends one with "
                f"{tokenizer.eod}. It was made with another tokenizer, or another end-of-document token."
            )
        with new_folder(self.output) as draft:
            unended = endings.total() - endings[tokenizer.eod]
            save_summary(
                draft, hashes, lengths, array("i", [1] * len(hashes)), dropped={}, without_eod=unended, unknown=0
            )

    def texts(self) -> Iterator[str]:
        tokenizer = shared_tokenizer(self.tokenizer)
        framing = {*tokenizer.opening, tokenizer.eod}
        for tokens in Shard.open(self.prefix).each_document():
            yield tokenizer.codec.decode([token for token in tokens.tolist() if token not in framing])

    def names(self) -> Iterator[str]:
        for row in range(Shard.open(self.prefix).documents):
            yield json.dumps({"id": f"{self.prefix}:{row}", "place": f"{self.prefix}, document {row}"}) + "\n"


Part = TextPart | PretokenizedPart


def names_of(part: Part, numbers: Collection[int]) -> dict[int, Json]:
    lines = islice(part.names(), max(numbers, default=-1) + 1)
    return {number: json.loads(line) for number, line in enumerate(lines) if number in numbers}


def notes_of(part: Part, wanted: np.ndarray) -> Iterator[Json]:
    """Of those documents that have any. An id and a place alone have two keys."""
    return (json.loads(line) for line in compress(part.names(), wanted.tolist()) if line.count('": ') > 2)


def save_summary(folder: Path, hashes: array, lengths: array, copies: array, **summary: Any) -> None:
    columns = {"hashes": np.array(hashes, np.uint64), "lengths": np.array(lengths), "copies": np.array(copies)}
    np.savez(folder / "documents.npz", allow_pickle=False, **columns)
    digests = {path.name: file_digest(path) for path in sorted(folder.iterdir()) if path.suffix != ".npz"}
    write_json(folder / "summary.json", {"documents": len(hashes), "tokens": sum(lengths), "files": digests, **summary})


def refuse_damaged(part: Part) -> None:
    """So that damage to the cache is not copied into shards, under new checksums."""
    if path := next(damaged_files(part), None):
        raise checksums.Damaged(f"{path} is damaged. Delete {part.output.parent} and run again.")


def damaged_files(part: Part) -> Iterator[Path]:
    digests = summary_of(part).get("files", {})
    for name, expected in digests.items():
        if not (path := part.output / name).is_file() or file_digest(path) != expected:
            yield path
    if not digests and isinstance(part, TextPart):
        # The first release's parts have no checksums, but they have a hash of each document.
        prompts = (json.loads(line).get("prompt_tokens", 0) for line in part.names())
        documents = zip(Shard.open(part.output / TOKENS).each_document(), prompts, strict=False)
        if [content_hash(tokens.tobytes(), prompt) for tokens, prompt in documents] != columns_of(part)[0].tolist():
            yield beside(part.output / TOKENS, ".bin")


def summary_of(part: Part) -> Json:
    return read_json(part.output / "summary.json")


def columns_of(part: Part) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By document: its content's hash, its length, and how often an epoch holds it."""
    with np.load(part.output / "documents.npz") as saved:
        return saved["hashes"], saved["lengths"].astype(np.int64), saved["copies"].astype(np.int64)


def prompted_texts(part: Part, wanted: np.ndarray | None = None) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """Of the wanted documents, or of all: the id, the text, and where its prompt starts and ends."""
    wanted = np.ones(summary_of(part)["documents"], bool) if wanted is None else wanted
    spans = np.load(path) if (path := part.output / PROMPT_SPANS).is_file() else None
    documents = zip(range(np.flatnonzero(wanted).max(initial=-1) + 1), part.names(), part.texts(), strict=False)
    for number, line, text in compress(documents, wanted.tolist()):
        name, span = json.loads(line), NO_PROMPT if spans is None else tuple(spans[number].tolist())
        if span == NO_PROMPT and name.get("prompt_tokens"):
            span = 0, characters_of_prompt(part, number, name["prompt_tokens"])
        yield name["id"], text, labelled_prompt(text) if span == NO_PROMPT else span


def characters_of_prompt(part: Part, number: int, tokens: int) -> int:
    """The first release's parts know a prompt's length in tokens only."""
    tokenizer, shard, files = shared_tokenizer(part.tokenizer), Shard.open(part.output / TOKENS), OpenFiles()
    ids = shard.read(files, int(shard.edges(files, number, number + 1)[0]), tokens)
    return len(tokenizer.codec.decode(ids[len(tokenizer.opening) :].tolist()))


def in_text_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 100) >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield from [batch] if batch else ()


def text_batches(part: Part) -> Iterator[list[str]]:
    return in_text_batches(part.texts())
