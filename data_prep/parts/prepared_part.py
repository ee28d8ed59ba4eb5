"""The parts of a `prepared` source: the shards of another workdir's build, which are read where they are.

Each training shard, together with the shards of its upsampled copies, is one part, and so is each held-out shard. They
are searched like any other parts, and training skips what is found. Nothing is written into the other workdir.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.parts.part import (
    PROMPT_SPANS,
    Part,
    PartColumns,
    PretokenizedPart,
    columns_of,
    document_hash,
    save_summary,
)
from data_prep.read.inputs import InputFile
from data_prep.shards.dataset import TokenizedDataset, load_arrays, shard_prefix, sums_prefix
from data_prep.shards.indexed_dataset import PROMPTS, Ints, OpenFiles, Shard, beside, token_type
from data_prep.shards.manifest import MANIFEST, Manifest
from data_prep.tokenization.tokenizer import TokenizerFile, shared_tokenizer
from midtrain_common.errors import Damaged, NotFound
from midtrain_common.files import digest, new_folder
from recipes.schema.sources import Source
from recipes.schema.steps.transforms import Fim

COPY_NUMBERS = "copy_numbers.npz"
"""In a part: for each shard of upsampled copies, which of the part's documents its rows are."""


class ListedShard(NamedTuple):
    """A shard that the other build lists."""

    prefix: Path
    sums_prefix: Path | None
    first_document: int
    """The number of its first row among the other build's training documents."""

    def open(self) -> Shard:
        return Shard.open(self.prefix, self.sums_prefix)


class InPlaceShard(NamedTuple):
    """A training shard that is read in place."""

    prefix: Path
    numbers: Ints
    """Which of the part's documents each row is, [rows]."""
    sums_prefix: Path | None


@dataclass(frozen=True)
class PreparedPart(PretokenizedPart):
    """One part of a `prepared` source, and the task that verifies and hashes it.

    A document that the other build holds but skips has 0 copies and no text.
    """

    build: Path
    """The other workdir's build."""
    shards: tuple[ListedShard, ...]
    """The shard at `prefix`, then that of its documents' second copies, and so on."""
    is_held_out: bool

    def do(self) -> None:
        tokenizer = shared_tokenizer(self.tokenizer)
        first, *further = self.shards
        hashes, lengths, last_tokens = self._read(first)
        copy_numbers = [self._rows_among(hashes, shard) for shard in further]
        copies = np.bincount(np.concatenate([np.arange(len(hashes)), *copy_numbers]), minlength=len(hashes))
        if not self.is_held_out:
            start = first.first_document
            copies[TokenizedDataset(self.build).skipped_among(start, start + len(copies)) - start] = 0
        with new_folder(self.output) as tmp_dir:
            np.savez(tmp_dir / COPY_NUMBERS, *copy_numbers)
            if (spans := first.open().prompt_spans()) is not None:
                np.save(tmp_dir / PROMPT_SPANS, spans * (copies > 0)[:, None])
            save_summary(
                tmp_dir,
                PartColumns(hashes, lengths, copies.astype(np.int32)),
                dropped={},
                without_eod=0 if self.is_held_out else int(np.sum((last_tokens != tokenizer.eod) & (copies > 0))),
                unknown=0,
                shard=str(self.prefix),
            )

    def _read(self, listed: ListedShard) -> tuple[np.ndarray, Ints, Ints]:
        """Returns the hash, the length and the last token of each of a shard's documents."""
        shard = listed.open()
        dtype = token_type(shared_tokenizer(self.tokenizer).size)
        prompt_lengths = np.zeros(shard.documents, np.int32)
        if shard.documents and beside(shard.prefix, PROMPTS).is_file():
            prompt_lengths = shard.prompt_lengths(OpenFiles(), 0, shard.documents).astype(np.int32)
        hashes = np.empty(shard.documents, np.uint64)
        lengths = np.empty(shard.documents, np.int32)
        last_tokens = np.empty(shard.documents, np.int64)
        for row, (tokens, prompt_length) in enumerate(zip(shard.each_document(), prompt_lengths.tolist(), strict=True)):
            hashes[row] = document_hash(tokens.astype(dtype, copy=False).tobytes(), prompt_length)
            lengths[row] = len(tokens)
            last_tokens[row] = tokens[-1] if len(tokens) else -1
        return hashes, lengths, last_tokens

    def _rows_among(self, hashes: np.ndarray, copy: ListedShard) -> Ints:
        """Returns the number of each row of a shard of copies. They are some of the part's documents, in order."""
        documents = enumerate(hashes.tolist())
        numbers = []
        for copy_hash in self._read(copy)[0].tolist():
            number = next((number for number, own_hash in documents if own_hash == copy_hash), None)
            if number is None:
                raise Damaged(f"{copy.prefix} does not hold copies of the documents of {self.prefix}.")
            numbers.append(number)
        return np.array(numbers, np.int64)

    def in_place_shards(self) -> list[InPlaceShard]:
        """Returns the training shard of the documents' first copies, then that of their second copies, and so on."""
        if self.is_held_out:
            return []
        numbers = [np.arange(len(columns_of(self).hashes)), *load_arrays(self.output / COPY_NUMBERS).values()]
        return [
            InPlaceShard(shard.prefix, rows, shard.sums_prefix)
            for shard, rows in zip(self.shards, numbers, strict=True)
        ]

    def names(self) -> Iterator[str]:
        """Yields each document's id, place and notes as the other workdir has them, as a line of JSON."""
        if not self.shards[0].open().has_names:
            return super().names()
        return (line.decode().rstrip("\n") + "\n" for line in self.shards[0].open().name_lines())


def other_build(source: Source) -> Path:
    """Returns the folder of the build that a `prepared` source reads."""
    if not source.prepared_build or not (source.prepared_build / MANIFEST).is_file():
        folder = Path(source.prepared or "")
        if not folder.exists() and (folder.parent / MANIFEST).is_file():
            raise NotFound(
                f"{folder.parent} has no build {folder.name}. `midtrain clean` in that workdir may have deleted it."
            )
        raise NotFound(f"{source.prepared} holds no prepared source. Name a folder such as runs/other/data/web.")
    return source.prepared_build


def prepared_inputs(source: Source) -> list[InputFile]:
    """Returns the one input that stands for a `prepared` source: the other build's manifest."""
    build = other_build(source)
    manifest = Manifest.read(build)
    return [InputFile(str(build / MANIFEST), 0, digest([manifest.content_hash, manifest.own_hash, manifest.train]))]


def prepared_parts(build: Path, folder: Path, tokenizer: TokenizerFile) -> list[PreparedPart]:
    """Returns the parts of another workdir's build, with their outputs in `folder`.

    The held-out ones come first, so that dedup keeps them.
    """
    dataset = TokenizedDataset(build)
    manifest = dataset.manifest
    decoding = (manifest.tokenizer, manifest.fim_tokens)

    def listed(prefix: str, first_document: int = 0) -> ListedShard:
        return ListedShard(
            shard_prefix(build, prefix), sums_prefix(build, prefix) if manifest.has_checksums else None, first_document
        )

    def part(shards: Sequence[ListedShard], is_held_out: bool) -> PreparedPart:
        # Only the build says which documents it skips, in a shard that it reads in place itself.
        skips = manifest.content_hash if dataset.num_skipped else None
        key = digest([[str(shard.prefix) for shard in shards], is_held_out, skips, *decoding])
        return PreparedPart(
            folder / key, tokenizer, shards[0].prefix, build, tuple(shards), is_held_out, fim_tokens=manifest.fim_tokens
        )

    # In reverse, since a shard is listed again where all of its documents have a further copy.
    first_documents = dict(reversed(list(zip(manifest.train, dataset.shard_starts, strict=False))))
    by_part = [[listed(prefix, first_documents[prefix]) for prefix in shards] for shards in dataset.shards_by_part()]
    held_out = [part([listed(prefix)], is_held_out=True) for prefix in manifest.heldout]
    return held_out + [part(shards, is_held_out=False) for shards in by_part]


def held_out_hashes(parts: Sequence[Part]) -> np.ndarray:
    """Returns the sorted hashes of the documents that the other build holds out."""
    hashes = [columns_of(part).hashes for part in parts if isinstance(part, PreparedPart) and part.is_held_out]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))


def inherit(manifest: Manifest, source: Source) -> Manifest:
    """Returns a build's manifest with what passes from a source to its readers.

    That is its `fim` sentinels, and for a `prepared` source the counts of what the other workdir dropped.
    """
    if not source.prepared:
        fim_tokens = next((step.tokens for step in source.steps if isinstance(step, Fim)), None)
        return manifest.model_copy(update={"fim_tokens": fim_tokens, "shape": source.shape})
    build = other_build(source)
    other = Manifest.read(build)
    return manifest.model_copy(
        update={
            "prepared_from": str(build),
            "documents_in": manifest.documents_in + sum(other.dropped.values()),
            "dropped": dict(Counter(other.dropped) + Counter(manifest.dropped)),
            "benchmark_overlap": dict(Counter(other.benchmark_overlap) + Counter(manifest.benchmark_overlap)),
            "benchmarks": other.benchmarks | manifest.benchmarks,
            "unknown_tokens": other.unknown_tokens,
            "fim_tokens": other.fim_tokens,
        }
    )
