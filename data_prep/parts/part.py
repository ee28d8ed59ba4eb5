"""Parts: the documents of one input split after the source's steps.

A part is a folder that appears whole or not at all. Its documents are numbered from 0, in the order of the input.
Data workers write parts, and dedup, decontamination, holding out and assembly read them through the functions here.

A document's *name* is a line of JSON with its id, its *place* in the input ("URL, line 7") and its *notes*, which are
what source steps found out about it, such as a score.
"""

import json
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Buffer, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
import xxhash

from data_prep.parts.prompts import NO_PROMPT, labelled_prompt
from data_prep.parts.step_drops import STEP_DROPS as STEP_DROPS
from data_prep.parts.step_drops import read_step_drops
from data_prep.parts.texts import RELEASED_TEXTS, TEXTS, TextBatch, TextIndex, released_texts
from data_prep.shards import checksums
from data_prep.shards.dataset import load_arrays
from data_prep.shards.indexed_dataset import (
    NAMES,
    ORIGIN,
    OpenFiles,
    Shard,
    beside,
    token_type,
)
from data_prep.steps.tokens import BATCH_CHARACTERS
from data_prep.tokenization.fim_order import TextOrderDecoder
from data_prep.tokenization.tokenizer import TokenizerFile, shared_tokenizer
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.files import Json, file_digest, new_folder, read_json, write_json

# The files of a part.
SUMMARY = "summary.json"
COLUMNS = "documents.npz"
TOKENS = "tokens"
"""The prefix of the shard that holds all of its documents."""
MOVABLE_FILES = (f"{TOKENS}.bin", f"{TOKENS}.idx")
PROMPT_SPANS = "prompt_spans.npy"
"""Where each document's prompt starts and ends in its text, [documents, 2]. It is absent if none has a prompt."""

MIN_DOCUMENTS_TO_TELL_EOD = 8
"""If this many documents of an `indexed` shard all end in one token, that is taken for its end-of-document token.
Fewer may do so by chance."""


class PartSummary(TypedDict):
    """A part's `summary.json`."""

    documents: int
    tokens: int
    files: NotRequired[dict[str, str]]
    """A digest of each file but this one and `COLUMNS`, which has zip checksums. The first release recorded none."""
    dropped: dict[str, int]
    """The number of documents in `STEP_DROPS`, by reason."""
    without_eod: int
    """The number of documents that do not end in the end-of-document token."""
    unknown: int
    """The number of tokens that are the tokenizer's unknown token."""
    text_bytes: NotRequired[int]
    """The size of the documents' texts as UTF-8. The first release and `indexed` sources record none."""
    has_notes: NotRequired[bool]
    """Whether any document has notes. The first release did not record it."""
    infills: NotRequired[list[int]]
    """The counts `anywhere` and `opening` of its `InfillCounter`, unless they are 0."""
    sentinels: NotRequired[list[str]]
    """The markers of those infills."""


class PartColumns(NamedTuple):
    """A part's `documents.npz`. Each column has shape [documents]."""

    hashes: np.ndarray
    """Each document's `document_hash`."""
    lengths: np.ndarray
    """In tokens."""
    copies: np.ndarray
    """How often an epoch holds the document. It is over 1 after upsampling, and 0 if it is skipped in place."""


def document_hash(tokens: Buffer, prompt_length: int = 0) -> int:
    """Returns the hash by which documents are held out and builds are compared. The prompt's length is its seed."""
    return xxhash.xxh3_64_intdigest(tokens, prompt_length)


@dataclass(frozen=True)
class TokenizedPart:
    """A finished part of a source with `files`. It holds its documents' text and tokens."""

    IS_READ_IN_PLACE: ClassVar[bool] = False
    """Whether training reads the part's own shard, and not a copy without the dropped documents."""
    output: Path
    """The part's folder."""
    tokenizer: TokenizerFile

    @property
    def prefix(self) -> Path:
        return self.output / TOKENS

    def texts(self) -> Iterator[str]:
        if not has_text_index(self):
            return released_texts(self.output)
        return (text for batch in utf8_batches(self) for text in batch.texts())

    def names(self) -> Iterator[str]:
        """Yields each document's id, place and notes, as a line of JSON."""
        if has_text_index(self):
            for _, block in name_blocks(self):
                yield from block.decode().splitlines(keepends=True)
        else:
            with beside(self.prefix, NAMES).open() as lines:
                yield from lines


@dataclass(frozen=True)
class PretokenizedPart:
    """One shard of an `indexed` source, and the task that checks and hashes it. Its tokens are not copied."""

    IS_READ_IN_PLACE: ClassVar[bool] = True
    output: Path
    tokenizer: TokenizerFile
    prefix: Path
    """The path of the user's shard, without `.bin` or `.idx`, or of the one that an `IndexArrayTask` has made."""
    fim_tokens: tuple[str, str, str] | None = field(default=None, kw_only=True)
    """The fill-in-the-middle sentinels that the shard was made with, if they are known."""

    def do(self) -> None:
        tokenizer = shared_tokenizer(self.tokenizer)
        origin = beside(self.prefix, ORIGIN)
        if origin.is_file() and (fingerprint := read_json(origin)["tokenizer"]) != tokenizer.fingerprint:
            raise MidtrainError(
                f"{self.prefix} was made with another tokenizer (fingerprint {fingerprint}, not "
                f"{tokenizer.fingerprint}). Give its text under 'files' instead."
            )
        hashes = array("Q")
        lengths = array("i")
        last_tokens = Counter[int]()
        dtype = token_type(tokenizer.size)
        has_checksums = beside(self.prefix, checksums.SUFFIX).is_file()
        shard = Shard.open(self.prefix, self.prefix if has_checksums else None)
        for number, tokens in enumerate(shard.each_document()):
            if len(tokens) and not 0 <= tokens.min() <= tokens.max() < tokenizer.size:
                raise MidtrainError(
                    f"{self.prefix}, document {number}: its ids run from {tokens.min()} to {tokens.max()}, and the "
                    f"tokenizer has {tokenizer.size:,}. It was made with another tokenizer."
                )
            hashes.append(document_hash(tokens.astype(dtype).tobytes()))
            lengths.append(len(tokens))
            last_tokens.update(tokens[-1:].tolist())
        all_end_alike = len(last_tokens) == 1 and last_tokens.total() >= MIN_DOCUMENTS_TO_TELL_EOD
        if all_end_alike and tokenizer.eod not in last_tokens:
            raise MidtrainError(
                f"{self.prefix}: every document ends in id {min(last_tokens)}, and this tokenizer ends one with "
                f"{tokenizer.eod}. It was made with another tokenizer, or another end-of-document token."
            )
        columns = PartColumns(np.array(hashes, np.uint64), np.array(lengths), np.ones(len(hashes), np.int32))
        with new_folder(self.output) as tmp_dir:
            without_eod = last_tokens.total() - last_tokens[tokenizer.eod]
            save_summary(tmp_dir, columns, dropped={}, without_eod=without_eod, unknown=0, has_notes=False)

    def texts(self) -> Iterator[str]:
        """Yields each document decoded in the order of its text, without its BOS and end-of-document tokens."""
        # Skipped text must not count as text that the source has, nor win against a copy that is trained on.
        documents = zip(Shard.open(self.prefix).each_document(), self._copies(), strict=False)
        return self._decoded(tokens if copies else tokens[:0] for tokens, copies in documents)

    def _copies(self) -> Iterable[int]:
        return columns_of(self).copies.tolist() if (self.output / COLUMNS).is_file() else repeat(1)

    def texts_at(self, numbers: Sequence[int]) -> Iterator[str]:
        """Yields the `texts` of these documents, and reads no others. One that no epoch holds has no text."""
        shard = Shard.open(self.prefix)
        copies = columns_of(self).copies if (self.output / COLUMNS).is_file() else None
        with closing(OpenFiles()) as files:

            def tokens_of(number: int) -> np.ndarray:
                start, end = shard.document_offsets(files, number, number + 1).tolist()
                return shard.read(files, start, end - start if copies is None or copies[number] else 0)

            yield from self._decoded(map(tokens_of, numbers))

    def _decoded(self, documents: Iterable[np.ndarray]) -> Iterator[str]:
        return map(TextOrderDecoder(shared_tokenizer(self.tokenizer), self.fim_tokens).decode, documents)

    def names(self) -> Iterator[str]:
        """Yields each document's id and place, as a line of JSON."""
        shard = Shard.open(self.prefix)
        for row in range(shard.documents):
            yield json.dumps(shard.default_name(row)) + "\n"


Part = TokenizedPart | PretokenizedPart


def save_summary(folder: Path, columns: PartColumns, **counts: Any) -> None:
    """Writes a part's last two files: its columns, and its summary with a digest of each file written before.

    `counts` are the keys of `PartSummary` that do not follow from the columns and the files.
    """
    digests = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
    np.savez(folder / COLUMNS, allow_pickle=False, **columns._asdict())
    totals = {"documents": len(columns.hashes), "tokens": int(columns.lengths.sum())}
    write_json(folder / SUMMARY, {**totals, "files": digests, **counts})


def summary_of(part: Part) -> PartSummary:
    try:
        return cast(PartSummary, read_json(part.output / SUMMARY))
    except Damaged:
        raise damaged_part(part, part.output / SUMMARY) from None


def columns_of(part: Part) -> PartColumns:
    try:
        saved = load_arrays(part.output / COLUMNS)
    except Damaged:
        raise damaged_part(part, part.output / COLUMNS) from None
    return PartColumns(saved["hashes"], saved["lengths"].astype(np.int64), saved["copies"].astype(np.int64))


def prompt_spans_of(part: Part) -> np.ndarray | None:
    """Returns the part's `PROMPT_SPANS`, if it has any."""
    if not (path := part.output / PROMPT_SPANS).is_file():
        return None
    if (digests := summary_of(part).get("files")) and file_digest(path) != digests.get(PROMPT_SPANS):
        raise damaged_part(part, path)
    return np.load(path)


def has_released_parts(cache: Path) -> bool:
    """Returns whether the first release wrote parts into this folder of parts."""
    return any("files" not in read_json(path) for path in cache.glob(f"[0-9]*/{SUMMARY}"))


def has_text_index(part: Part) -> bool:
    """Returns whether the part can be read from the middle. The first release's and `indexed` ones cannot."""
    return isinstance(part, TokenizedPart) and not (part.output / RELEASED_TEXTS).is_file()


@contextmanager
def reading_by_index(part: Part) -> Iterator[TextIndex]:
    """Gives the part's index of blocks, and explains any damage that reading by it meets."""
    try:
        yield TextIndex(part.output, summary_of(part)["documents"])
    except (ValueError, FileNotFoundError):
        raise damaged_part(part, part.output / TEXTS) from None


def name_blocks(part: Part, numbers: Sequence[int] | None = None) -> Iterator[tuple[int, bytes]]:
    """`TextIndex.name_blocks`, of a part that has an index."""
    with reading_by_index(part) as index:
        yield from index.name_blocks(numbers)


def name_bytes(part: Part) -> bytes:
    """Returns the lines of all of the part's names."""
    if has_text_index(part):
        return b"".join(block for _, block in name_blocks(part))
    return "".join(part.names()).encode()


def utf8_batches(part: Part, numbers: Sequence[int] | None = None) -> Iterator[TextBatch]:
    """Yields the part's texts in order. Given `numbers`, it may leave out batches that hold none of those documents."""
    if has_text_index(part):
        with reading_by_index(part) as index:
            yield from index.batches(numbers)
        return
    first = 0
    for texts in in_text_batches(islice(part.texts(), None if numbers is None else max(numbers, default=-1) + 1)):
        yield TextBatch.of(texts, first)
        first += len(texts)


def texts_of(part: Part, numbers: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Yields the number and text of the documents with these numbers, each once and in the part's order."""
    wanted = sorted(set(map(int, numbers)))
    if isinstance(part, PretokenizedPart):
        yield from zip(wanted, part.texts_at(wanted), strict=False)
        return
    for batch in utf8_batches(part, wanted) if wanted else ():
        for number in wanted[bisect_left(wanted, batch.first) : bisect_left(wanted, batch.first + batch.size)]:
            yield number, batch.text(number - batch.first)


def each_name(part: Part, numbers: Iterable[int]) -> Iterator[tuple[int, Json]]:
    """Yields the number and name of the documents with these numbers, each once and in the part's order."""
    wanted = set(map(int, numbers))
    if type(part) is PretokenizedPart:
        shard = Shard.open(part.prefix)
        return ((number, shard.default_name(number)) for number in sorted(wanted))
    lines: Iterable[tuple[int, str | bytes]]
    if wanted and has_text_index(part):
        blocks = name_blocks(part, list(wanted))
        lines = chain.from_iterable(enumerate(block.splitlines(), first) for first, block in blocks)
    else:
        lines = enumerate(islice(part.names(), max(wanted, default=-1) + 1))
    return ((number, json.loads(line)) for number, line in lines if number in wanted)


def names_of(part: Part, numbers: Iterable[int]) -> dict[int, Json]:
    """Returns the id, place and notes of the documents with these numbers."""
    return dict(each_name(part, numbers))


def step_drops(part: Part) -> Iterator[Json]:
    """Yields the `id`, `place`, `reason`, `evidence` and `text` of each document that the reader or a step dropped.

    The text is None unless the document is among the part's first with that reason.
    """
    return read_step_drops(part.output)


def damaged_part(part: Part, path: Path) -> Damaged:
    # The first release's parts are numbered, and one of them cannot be made again alone.
    is_released = part.output.name.isdecimal() and len(part.output.name) == 5
    return Damaged(f"{path} is damaged. Delete {part.output.parent if is_released else part.output} and run again.")


def refuse_damaged(part: Part) -> None:
    """Verifies a part's files, so that damage to them is not copied into shards under new checksums."""
    digests = summary_of(part).get("files")
    for name, expected in (digests or {}).items():
        path = part.output / name
        # The tokens may have moved to the shards, and `PartTokens` verifies them wherever they lie.
        if name not in MOVABLE_FILES and (not path.is_file() or file_digest(path) != expected):
            raise damaged_part(part, path)
    if digests is None and not part.IS_READ_IN_PLACE:
        # The first release's parts have no digests of their files, but they have a hash of each document.
        prompt_lengths = (json.loads(line).get("prompt_tokens", 0) for line in part.names())
        documents = zip(Shard.open(part.prefix).each_document(), prompt_lengths, strict=False)
        hashes = [document_hash(tokens.tobytes(), prompt_length) for tokens, prompt_length in documents]
        if hashes != columns_of(part).hashes.tolist():
            raise damaged_part(part, beside(part.prefix, ".bin"))


class PromptedText(NamedTuple):
    """A document's text, with the characters at which its prompt starts and ends. They are equal if it has none."""

    id: str
    text: str
    prompt_start: int
    prompt_end: int

    @property
    def prompt(self) -> str:
        return self.text[self.prompt_start : self.prompt_end]


def prompted_texts(part: Part, mask: np.ndarray | None = None) -> Iterator[PromptedText]:
    """Yields the documents that `mask` [documents] selects, or else all, each with its prompt's span.

    Where the part records no prompt, the text before a label such as `Answer:` is taken for it.
    """
    numbers = range(summary_of(part)["documents"]) if mask is None else np.flatnonzero(mask).tolist()
    spans = prompt_spans_of(part)
    for (number, name), (_, text) in zip(each_name(part, numbers), texts_of(part, numbers), strict=True):
        span = NO_PROMPT if spans is None else tuple(spans[number].tolist())
        if span == NO_PROMPT and name.get("prompt_tokens") and not has_text_index(part):
            span = (0, prompt_characters(part, number, name["prompt_tokens"]))
        if span == NO_PROMPT:
            span = labelled_prompt(text)
        yield PromptedText(name["id"], text, *span)


def prompt_characters(part: Part, number: int, prompt_length: int) -> int:
    """Returns the length of a document's prompt in characters. The first release's parts know it in tokens only."""
    tokenizer = shared_tokenizer(part.tokenizer)
    shard = Shard.open(part.prefix)
    files = OpenFiles()
    tokens = shard.read(files, int(shard.document_offsets(files, number, number + 1)[0]), prompt_length)
    return len(tokenizer.codec.decode(tokens[len(tokenizer.opening) :].tolist()))


def in_text_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yields the texts in lists of about `BATCH_CHARACTERS`.

    Each text counts as 100 characters longer than it is, so that short texts do not make a list too long.
    """
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + 100
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
