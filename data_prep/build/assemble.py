"""Writing a build: from a source's selected documents to its shards, its lists of drops and its manifest."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.build.matches import matches_in_source
from data_prep.build.selection import PartSelection, kept_positions, own_hash, training_shards
from data_prep.build.stats import SourceStats, distribution
from data_prep.parts.drop_list import Drop
from data_prep.parts.part import STEP_DROPS, names_of, notes_of, refuse_damaged, summary_of
from data_prep.read.tasks import Map
from data_prep.shards.blocks import save_blocks, training_hash
from data_prep.shards.dataset import sums_prefix
from data_prep.shards.indexed_dataset import NAMES, ORIGIN, PROMPTS, Shard, ShardWriter, beside
from data_prep.shards.manifest import BLOCKS, DROPPED, KEPT, MATCHES, Manifest
from data_prep.tokenization.tokenizer import refuse_unknown
from midtrain_common.errors import MidtrainError
from midtrain_common.files import write_arrays, write_json


class WrittenShards(NamedTuple):
    """The shards of one part, as prefixes."""

    train: list[Path]
    """The shard of its documents' first copies, then that of their second copies, and so on."""
    heldout: list[Path]
    """One shard, or none."""
    stats: SourceStats


@dataclass(frozen=True)
class WriteShardsTask:
    """Writes one part's shards and its list of dropped documents into a build's folder."""

    selection: PartSelection
    tokenizer_fingerprint: str
    folder: Path

    def run(self) -> WrittenShards:
        part = self.selection.part
        refuse_damaged(part)
        drops = self.selection.drops()
        _, lengths, train_copies, is_held_out = self.selection.columns()
        self._write_dropped(drops)
        train = []
        if part.IS_READ_IN_PLACE:
            Shard.open(part.prefix, sums_prefix(self.folder, str(part.prefix))).write_checksums()
            train.append(part.prefix)
        else:
            for copy in range(train_copies.max(initial=0)):
                name = f"train-{part.output.name}-copy{copy}" if copy else f"train-{part.output.name}"
                train.append(self._write_shard(name, train_copies > copy))
        heldout = [self._write_shard(f"heldout-{part.output.name}", is_held_out)] if is_held_out.any() else []
        is_kept = (train_copies > 0) | is_held_out
        stats = SourceStats()
        stats.add_kept(lengths[is_kept], notes_of(part, is_kept))
        stats.add_drops(drops.values())
        return WrittenShards(train, heldout, stats)

    def _write_dropped(self, drops: dict[int, Drop]) -> None:
        """Lists what the source's steps dropped, and then `drops`. A part with neither has no list."""
        part = self.selection.part
        path = self.folder / DROPPED / f"{part.output.name}.jsonl"
        step_drops = part.output / STEP_DROPS
        if step_drops.is_file() and step_drops.stat().st_size:
            shutil.copyfile(step_drops, path)
        if drops:
            names = names_of(part, drops)
            with path.open("a") as file:
                for number in sorted(drops):
                    row = {"id": names[number]["id"], "place": names[number]["place"], **drops[number]}
                    print(json.dumps(row), file=file)

    def _write_shard(self, name: str, mask: np.ndarray) -> Path:
        """Copies the documents that `mask` [documents] selects into a new shard, and returns its prefix."""
        part = self.selection.part
        prefix = self.folder / name
        write_json(beside(prefix, ORIGIN), {"tokenizer": self.tokenizer_fingerprint})
        with beside(prefix, NAMES).open("w") as names:
            names.writelines(compress(part.names(), mask.tolist()))
        if prompt_lengths := [notes["prompt_tokens"] for notes in notes_of(part, mask) if "prompt_tokens" in notes]:
            np.array(prompt_lengths, "<i4").tofile(beside(prefix, PROMPTS))
        all_documents = Shard.open(part.prefix)
        with closing(ShardWriter(prefix, all_documents.dtype)) as writer:
            writer.copy(all_documents, mask)
        Shard.open(prefix, prefix).write_checksums()
        return prefix


@dataclass(frozen=True)
class Outcome:
    """The fields of a manifest that tell two builds of a source apart. They are known without writing a build."""

    own_hash: str
    content_hash: str
    dropped: dict[str, int]
    benchmark_overlap: dict[str, int]

    @staticmethod
    def of(selections: Sequence[PartSelection]) -> "Outcome":
        stats = SourceStats()
        for selection in selections:
            stats.add_drops(selection.drops().values())
        return Outcome(
            own_hash(selections),
            training_hash(training_shards(selections)),
            dict(with_step_drops(stats.dropped, selections)),
            dict(stats.benchmark_overlap),
        )

    def describes(self, manifest: Manifest) -> bool:
        return self == Outcome(manifest.own_hash, manifest.content_hash, manifest.dropped, manifest.benchmark_overlap)


def with_step_drops(dropped: Counter[str], selections: Sequence[PartSelection]) -> Counter[str]:
    """Returns counts of dropped documents by reason, with those added that the source's steps dropped."""
    return sum((Counter(summary_of(selection.part)["dropped"]) for selection in selections), dropped)


def why_empty(dropped: Counter[str], folder: Path) -> str:
    """Returns the end of the error for a source with no training document."""
    if not dropped:
        return "its files hold no documents."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    with min((folder / DROPPED).iterdir()).open() as lines:
        first = json.loads(lines.readline())
    return f"no document is left; dropped: {reasons}. The first, {first['place']}: {first['evidence']}"


def assemble(selections: Sequence[PartSelection], folder: Path, tokenizer_fingerprint: str, map_tasks: Map) -> Manifest:
    """Writes a build's data into `folder`. Returns its manifest, without `benchmarks`, `definition` and `made_from`."""
    summaries = [summary_of(selection.part) for selection in selections]
    unknown_tokens = sum(summary["unknown"] for summary in summaries)
    refuse_unknown(unknown_tokens, sum(summary["tokens"] for summary in summaries))

    (folder / DROPPED).mkdir()
    tasks = [WriteShardsTask(selection, tokenizer_fingerprint, folder) for selection in selections]
    written: list[WrittenShards] = map_tasks(WriteShardsTask.run, tasks, "writing shards")
    stats = SourceStats()
    for shards in written:
        stats.add(shards.stats)
    dropped = with_step_drops(stats.dropped, selections)
    train_tokens = save_blocks(lambda: training_shards(selections), folder / BLOCKS)
    if not train_tokens:
        raise MidtrainError(why_empty(dropped, folder))
    write_arrays(folder / KEPT, **vars(kept_positions(selections)))
    matches_in_source(selections).save(folder / MATCHES)

    max_copies = max(len(shards.train) for shards in written)
    train = [
        Shard.open(shards.train[copy]) for copy in range(max_copies) for shards in written if copy < len(shards.train)
    ]
    heldout = [Shard.open(prefix) for shards in written for prefix in shards.heldout]
    heldout_tokens = sum(shard.tokens for shard in heldout)
    return Manifest(
        documents_in=stats.lengths.total() + dropped.total(),
        documents_kept=stats.lengths.total(),
        dropped=dict(dropped),
        documents_without_eod=sum(summary["without_eod"] for summary in summaries),
        tokens=train_tokens + heldout_tokens,
        heldout_tokens=heldout_tokens,
        has_prompts=any(beside(shard.prefix, PROMPTS).is_file() for shard in train),
        has_checksums=True,
        unknown_tokens=unknown_tokens,
        train_tokens=train_tokens,
        content_hash=training_hash(training_shards(selections)),
        own_hash=own_hash(selections),
        tokenizer=tokenizer_fingerprint,
        length=distribution(stats.lengths),
        quality=distribution(stats.qualities),
        languages=by_frequency(stats.languages),
        tiers=by_frequency(stats.tiers),
        edits=dict(stats.edits),
        benchmark_overlap=dict(stats.benchmark_overlap),
        train_documents=[shard.documents for shard in train],
        train=[listed_prefix(shard, folder) for shard in train],
        heldout=[listed_prefix(shard, folder) for shard in heldout],
        benchmarks={},
    )


def by_frequency(counts: Counter) -> dict[str, int]:
    """Returns counts by label, the commonest first. A `python` step may give labels that are numbers."""
    return {label if isinstance(label, str) else json.dumps(label): count for label, count in counts.most_common()}


def listed_prefix(shard: Shard, folder: Path) -> str:
    """Returns a shard's prefix as the manifest in `folder` lists it."""
    return str(shard.prefix.relative_to(folder) if shard.prefix.is_relative_to(folder) else shard.prefix)
