"""From a source's finished parts, and what was found against them, to its shards and manifest."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from data_prep.build.blocks import content_hash, save_blocks
from data_prep.build.matches import MATCHES, matches_in_source
from data_prep.build.splits import Split, kept_positions, own_hash, training_runs
from data_prep.build.stats import SourceStats
from data_prep.parts.part import ORIGIN, TOKENS, PretokenizedPart, names_of, notes_of, refuse_damaged, summary_of
from data_prep.read.tasks import Map
from data_prep.shards.dataset import sums_prefix
from data_prep.shards.indexed_dataset import NAMES, PROMPTS, Shard, ShardWriter, beside
from data_prep.shards.manifest import BLOCKS, KEPT
from data_prep.tokenization.tokenizer import refuse_unknown
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, write_arrays, write_json


@dataclass(frozen=True)
class WriteShardsTask:
    """The task that writes one part's shards and dropped documents."""

    split: Split
    fingerprint: str
    folder: Path

    def run(self) -> tuple[list[Path], list[Path], SourceStats]:
        """The training shards, one for each round of copies; the held-out shard; and the part's figures."""
        part, findings = self.split.part, self.split.findings()
        refuse_damaged(part)
        _, lengths, copies, held = self.split.sides()
        self._write_drops(names_of(part, findings), findings)
        if isinstance(part, PretokenizedPart):
            source, train = part.prefix, [part.prefix]
            Shard.open(source, sums_prefix(self.folder, str(source))).write_checksums()
        else:
            source, rounds = part.output / TOKENS, range(copies.max(initial=0))
            train = [
                self._copy(source, copies > n, f"train-{part.output.name}" + f"-copy{n}" * (n > 0)) for n in rounds
            ]
        heldout = [self._copy(source, held, f"heldout-{part.output.name}")] if held.any() else []
        kept = (copies > 0) | held
        return train, heldout, SourceStats.of(lengths[kept], notes_of(part, kept), findings.values())

    def _write_drops(self, names: dict[int, Json], findings: dict[int, Json]) -> None:
        output = self.split.part.output
        early, path = output / "dropped.jsonl", self.folder / "dropped" / f"{output.name}.jsonl"
        if early.is_file() and early.stat().st_size:
            shutil.copyfile(early, path)
        if findings:
            with path.open("a") as file:
                for number, finding in sorted(findings.items()):
                    row = {"id": names[number]["id"], "place": names[number]["place"], **finding}
                    print(json.dumps(row), file=file)

    def _copy(self, source: Path, wanted: np.ndarray, label: str) -> Path:
        prefix, shard, part = self.folder / label, Shard.open(source), self.split.part
        write_json(beside(prefix, ORIGIN), {"tokenizer": self.fingerprint})
        with beside(prefix, NAMES).open("w") as names:
            names.writelines(compress(part.names(), wanted.tolist()))
        if prompts := [name["prompt_tokens"] for name in notes_of(part, wanted) if "prompt_tokens" in name]:
            np.array(prompts, "<i4").tofile(beside(prefix, PROMPTS))
        with closing(ShardWriter(prefix, shard.dtype)) as writer:
            writer.copy(shard, wanted)
        Shard.open(prefix, prefix).write_checksums()
        return prefix


def why_empty(dropped: Counter[str], folder: Path) -> str:
    if not dropped:
        return "its files hold no documents."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    with next(path for path in sorted(folder.glob("dropped/*")) if path.stat().st_size).open() as lines:
        first = json.loads(lines.readline())
    return f"no document is left; dropped: {reasons}. The first, {first['place']}: {first['evidence']}"


def all_dropped(splits: Sequence[Split], tally: SourceStats) -> Counter[str]:
    """By reason: what steps dropped, and what was found later."""
    return sum((Counter(summary_of(split.part)["dropped"]) for split in splits), tally.dropped)


def outcome(splits: Sequence[Split]) -> Json:
    """The fields of the manifest that tell two builds of a source apart, without writing one."""
    tally = SourceStats.of(np.empty(0), (), (finding for split in splits for finding in split.findings().values()))
    return {
        "own_hash": own_hash(splits),
        "content_hash": content_hash(training_runs(splits)),
        "dropped": dict(all_dropped(splits, tally)),
        "benchmark_overlap": dict(tally.overlap),
    }


def assemble(splits: Sequence[Split], folder: Path, fingerprint: str, map_tasks: Map) -> Json:
    """Write the shards into `folder`, and return the manifest, with prefixes relative to it."""
    (folder / "dropped").mkdir()
    results = map_tasks(
        WriteShardsTask.run, [WriteShardsTask(one, fingerprint, folder) for one in splits], "writing shards"
    )
    summaries = [summary_of(split.part) for split in splits]
    unknown = sum(summary["unknown"] for summary in summaries)
    refuse_unknown(unknown, sum(summary["tokens"] for summary in summaries))
    tally = sum((found for _, _, found in results), SourceStats())
    dropped = all_dropped(splits, tally)
    blocks = save_blocks(lambda: training_runs(splits), folder / BLOCKS)
    if not blocks["train_tokens"]:
        raise MidtrainError(why_empty(dropped, folder))
    write_arrays(folder / KEPT, **vars(kept_positions(splits)))
    matches_in_source(splits).save(folder / MATCHES)
    rounds = max(len(train) for train, _, _ in results)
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
        "has_checksums": True,
        "unknown_tokens": unknown,
        **blocks,
        "own_hash": own_hash(splits),
        "tokenizer": fingerprint,
        **tally.summary(),
        "train_documents": [shard.documents for shard in train],
        "train": [relative(shard.prefix, folder) for shard in train],
        "heldout": [relative(shard.prefix, folder) for shard in heldout],
    }


def relative(prefix: Path, folder: Path) -> str:
    return os.fspath(prefix.relative_to(folder) if prefix.is_relative_to(folder) else prefix)
