"""From a source's finished parts, and what was found against them, to its shards and manifest."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash

from data_prep.blocks import Run, save_blocks
from data_prep.findings import read_findings
from data_prep.holdout import choose_held_out
from data_prep.indexed import Shard, ShardWriter, beside
from data_prep.parts import (
    NAMES,
    ORIGIN,
    PROMPTS,
    TOKENS,
    AdoptedPart,
    Part,
    columns_of,
    names_of,
    notes_of,
    summary_of,
)
from data_prep.registry import Tally
from data_prep.tasks import Map
from data_prep.tokenizer import refuse_unknown
from recipes.errors import MidtrainError
from recipes.storage import Json, write_json


@dataclass(frozen=True)
class Split:
    """Divides one part between training, the held-out set and the dropped documents."""

    part: Part
    copies_within: tuple[Path, ...]
    other_findings: tuple[Path, ...]
    fingerprint: str
    folder: Path = Path()
    held_out: np.ndarray | None = None

    def sides(self, findings: Sequence[Path]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """By document: hash, length, how often it is trained on, and whether it is held out."""
        hashes, lengths, copies = columns_of(self.part)
        copies[list(read_findings(findings))] = 0
        held = np.isin(hashes, [] if self.held_out is None else self.held_out) & (copies > 0)
        return hashes, lengths, np.where(held, 0, copies), held

    @property
    def findings(self) -> tuple[Path, ...]:
        return (*self.copies_within, *self.other_findings)

    def run(self) -> tuple[list[Path], list[Path], Tally]:
        """The training shards, one for each round of copies; the held-out shard; and the part's figures."""
        _, lengths, copies, held = self.sides(self.findings)
        findings, name = read_findings(self.findings), self.part.output.name
        self._write_drops(names_of(self.part, findings), findings)
        if isinstance(self.part, AdoptedPart):
            source, train = self.part.prefix, [self.part.prefix]
        else:
            source, rounds = self.part.output / TOKENS, range(copies.max(initial=0))
            train = [self._copy(source, copies > n, f"train-{name}" + f"-copy{n}" * (n > 0)) for n in rounds]
        heldout = [self._copy(source, held, f"heldout-{name}")] if held.any() else []
        kept = (copies > 0) | held
        return train, heldout, Tally.of(lengths[kept], notes_of(self.part, kept), findings.values())

    def _write_drops(self, names: dict[int, Json], findings: dict[int, Json]) -> None:
        early, path = self.part.output / "dropped.jsonl", self.folder / "dropped" / f"{self.part.output.name}.jsonl"
        if early.is_file() and early.stat().st_size:
            shutil.copyfile(early, path)
        if findings:
            with path.open("a") as file:
                for number, finding in sorted(findings.items()):
                    print(
                        json.dumps({"id": names[number]["id"], "place": names[number]["place"], **finding}), file=file
                    )

    def _copy(self, source: Path, wanted: np.ndarray, label: str) -> Path:
        prefix, shard = self.folder / label, Shard.open(source)
        write_json(beside(prefix, ORIGIN), {"tokenizer": self.fingerprint})
        with beside(prefix, NAMES).open("w") as names:
            names.writelines(compress(self.part.names(), wanted.tolist()))
        if prompts := [name["prompt_tokens"] for name in notes_of(self.part, wanted) if "prompt_tokens" in name]:
            np.array(prompts, "<i4").tofile(beside(prefix, PROMPTS))
        with closing(ShardWriter(prefix, shard.dtype)) as writer:
            writer.copy(shard, wanted)
        return prefix


def training_runs(splits: Sequence[Split], rounds: int) -> Iterator[Run]:
    """As the training shards hold them: further copies of documents come after all first ones, and so far apart."""
    first = 0
    for number in range(rounds):
        for split in splits:
            hashes, lengths, copies, _ = split.sides(split.findings)
            originals, wanted = first + np.arange(len(hashes)), copies > number
            if isinstance(split.part, AdoptedPart):
                yield Run(hashes, lengths * wanted, originals)
            else:
                yield Run(hashes[wanted], lengths[wanted], originals[wanted])
            first += len(hashes)


def held_out_hashes(splits: Sequence[Split], holdout: int | None) -> np.ndarray:
    """Before benchmarks and other sources have their say, so that adding one cannot move trained text into it."""

    def distinct() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for hashes, lengths, copies, _ in (split.sides(split.copies_within) for split in splits):
            yield hashes[copies > 0], lengths[copies > 0]

    return choose_held_out(distinct(), sum(int(lengths.sum()) for _, lengths in distinct()), holdout)


def own_hash(splits: Sequence[Split], held_out: np.ndarray) -> str:
    """Of the source as its own definition makes it, before benchmarks and other sources take anything away."""
    state = xxhash.xxh3_64(held_out.tobytes())
    for hashes, _, copies, _ in (split.sides(split.copies_within) for split in splits):
        state.update(np.column_stack([hashes, copies.astype(np.uint64)]).tobytes())
    return state.hexdigest()


def why_empty(dropped: Counter[str], folder: Path) -> str:
    if not dropped:
        return "its files hold no documents."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    with next(path for path in sorted(folder.glob("dropped/*")) if path.stat().st_size).open() as lines:
        first = json.loads(lines.readline())
    return f"no document is left; dropped: {reasons}. The first, {first['place']}: {first['evidence']}"


def assemble(splits: Sequence[Split], folder: Path, holdout: int | None, map_tasks: Map) -> Json:
    """Write the shards into `folder`, and return the manifest, with prefixes relative to it."""
    held_out = held_out_hashes(splits, holdout)
    splits = [replace(split, folder=folder, held_out=held_out) for split in splits]
    (folder / "dropped").mkdir()
    results, summaries = map_tasks(Split.run, splits, "writing shards"), [summary_of(split.part) for split in splits]
    unknown = sum(summary["unknown"] for summary in summaries)
    refuse_unknown(unknown, sum(summary["tokens"] for summary in summaries))
    tally = sum((found for _, _, found in results), Tally())
    dropped = sum((Counter(summary["dropped"]) for summary in summaries), tally.dropped)
    rounds = max((len(train) for train, _, _ in results), default=0)
    blocks = save_blocks(lambda: training_runs(splits, rounds), folder / "blocks.npz")
    if not blocks["train_tokens"]:
        raise MidtrainError(why_empty(dropped, folder))
    train = [Shard.open(own[number]) for number in range(rounds) for own, _, _ in results if number < len(own)]
    heldout = [Shard.open(prefix) for _, own, _ in results for prefix in own]
    heldout_tokens = sum(shard.tokens for shard in heldout)
    return {
        "documents_in": tally.documents + dropped.total(),
        "documents_kept": tally.documents,
        "dropped": dict(dropped),
        "documents_without_eod": sum(summary["without_eod"] for summary in summaries),
        "tokens": blocks["train_tokens"] + heldout_tokens,
        "heldout_tokens": heldout_tokens,
        "has_prompts": any(beside(shard.prefix, PROMPTS).is_file() for shard in train),
        "unknown_tokens": unknown,
        **blocks,
        "own_hash": own_hash(splits, held_out),
        "tokenizer": splits[0].fingerprint,
        **tally.summary(),
        "train_documents": [shard.documents for shard in train],
        "train": [relative(shard.prefix, folder) for shard in train],
        "heldout": [relative(shard.prefix, folder) for shard in heldout],
    }


def relative(prefix: Path, folder: Path) -> str:
    return os.fspath(prefix.relative_to(folder) if prefix.is_relative_to(folder) else prefix)
