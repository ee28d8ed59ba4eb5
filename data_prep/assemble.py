"""From a source's finished parts to its shards and manifest."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash

from data_prep.holdout import choose_held_out
from data_prep.indexed import Shard, ShardWriter, beside
from data_prep.parts import NAMES, ORIGIN, TOKENS, AdoptedPart, Part, hashes_and_lengths
from data_prep.tasks import Map
from recipes.errors import MidtrainError
from recipes.storage import Json, read_json, write_json

BLOCKS = 1 << 16


@dataclass(frozen=True)
class Split:
    """Divides one part between training and the held-out set."""

    part: Part
    folder: Path
    held_out: np.ndarray
    fingerprint: str

    def run(self) -> dict[str, Path]:
        held = np.isin(hashes_and_lengths(self.part)[0], self.held_out)
        prefixes = {}
        if isinstance(self.part, AdoptedPart):
            source, prefixes["train"] = self.part.prefix, self.part.prefix
        else:
            source = self.part.output / TOKENS
            if not held.all():
                prefixes["train"] = self._copy(source, ~held, "train")
            if (drops := self.part.output / "dropped.jsonl").stat().st_size:
                shutil.copyfile(drops, self.folder / "dropped" / f"{self.part.output.name}.jsonl")
        if held.any():
            prefixes["heldout"] = self._copy(source, held, "heldout")
        return prefixes

    def _copy(self, source: Path, wanted: np.ndarray, side: str) -> Path:
        prefix = self.folder / f"{side}-{self.part.output.name}"
        write_json(beside(prefix, ORIGIN), {"tokenizer": self.fingerprint})
        if beside(source, NAMES).is_file():
            with beside(source, NAMES).open() as names, beside(prefix, NAMES).open("w") as kept:
                kept.writelines(compress(names, wanted))
        shard = Shard.open(source)
        with closing(ShardWriter(prefix, shard.dtype)) as writer:
            for tokens in compress(shard.each_document(), wanted):
                writer.add(tokens)
        return prefix


def run_split(split: Split) -> dict[str, Path]:
    return split.run()


def training_documents(parts: Sequence[Part], held_out: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Hashes and lengths, as the training shards hold them. What an adopted shard must not give has no length."""
    for part in parts:
        hashes, lengths = hashes_and_lengths(part)
        held = np.isin(hashes, held_out)
        yield (hashes, np.where(held, 0, lengths)) if isinstance(part, AdoptedPart) else (hashes[~held], lengths[~held])


def save_blocks(parts: Sequence[Part], held_out: np.ndarray, path: Path) -> Json:
    """Cut the training documents into runs of about equal size, wherever the shards happen to end."""
    total = sum(int(lengths.sum()) for _, lengths in training_documents(parts, held_out))
    block_tokens = total // BLOCKS + 1
    content, firsts, offsets, skipped = xxhash.xxh3_64(), [], [], []
    documents = tokens = 0
    last_block = -1
    for hashes, lengths in training_documents(parts, held_out):
        content.update(hashes[lengths > 0].tobytes())
        starts = tokens + np.cumsum(lengths) - lengths
        real = np.flatnonzero(lengths)
        blocks = starts[real] // block_tokens
        opens = real[np.diff(blocks, prepend=last_block) > 0]
        firsts.append(documents + opens)
        offsets.append(starts[opens])
        skipped.append(documents + np.flatnonzero(lengths == 0))
        last_block = int(blocks[-1]) if len(blocks) else last_block
        documents, tokens = documents + len(lengths), tokens + int(lengths.sum())
    np.savez(
        path,
        first_document=np.concatenate([*firsts, [documents]]),
        tokens=np.diff(np.concatenate([*offsets, [tokens]])),
        skipped=np.concatenate(skipped),
    )
    return {"train_tokens": total, "content_hash": content.hexdigest()}


def assemble(parts: Sequence[Part], folder: Path, holdout: int | None, fingerprint: str, map_tasks: Map) -> Json:
    """Write the shards into `folder`, and return the manifest, with prefixes relative to it."""
    summaries = [read_json(part.output / "summary.json") for part in parts]
    kept, tokens = (sum(summary[key] for summary in summaries) for key in ("documents", "tokens"))
    dropped = sum((Counter(summary["dropped"]) for summary in summaries), Counter[str]())
    if not tokens:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        raise MidtrainError(f"no document is left; dropped: {reasons}." if dropped else "its files hold no documents.")
    held_out = choose_held_out(map(hashes_and_lengths, parts), tokens, holdout)
    (folder / "dropped").mkdir()
    splits = map_tasks(run_split, [Split(part, folder, held_out, fingerprint) for part in parts], "writing shards")
    shards = {side: [Shard.open(split[side]) for split in splits if side in split] for side in ("train", "heldout")}
    return {
        "documents_in": kept + dropped.total(),
        "documents_kept": kept,
        "dropped": dict(dropped),
        "documents_without_eod": sum(summary["without_eod"] for summary in summaries),
        "tokens": tokens,
        "heldout_tokens": sum(shard.tokens for shard in shards["heldout"]),
        "heldout_hash": xxhash.xxh3_64_hexdigest(held_out.tobytes()),
        **save_blocks(parts, held_out, folder / "blocks.npz"),
        "tokenizer": fingerprint,
        "train_documents": [shard.documents for shard in shards["train"]],
        **{side: [relative(shard.prefix, folder) for shard in found] for side, found in shards.items()},
    }


def relative(prefix: Path, folder: Path) -> str:
    return os.fspath(prefix.relative_to(folder) if prefix.is_relative_to(folder) else prefix)
