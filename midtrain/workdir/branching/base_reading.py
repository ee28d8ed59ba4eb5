"""Going on with unread data from a base that midtrain made, by replaying the reads that its record lists.

The order of a source is a function of its documents and a few numbers. So a build of the same documents, in any
workdir, gives back exactly which tokens were read.
"""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from data_prep.loader.sampler import SamplerState, SourceSampler
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.manifest import Manifest
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.record import CheckpointRecord, Read, Reading, inherited_reading
from midtrain.workdir.layout import STAGE_RECORD
from midtrain.workdir.stage_record import load_record
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import digest
from recipes.expand.runs import TrainRun


def latest(reads: list[Read]) -> list[str]:
    """The digests of those reads that none of the others went on from."""
    continued = {key for read in reads for key in read["after"]}
    return [key for key in map(digest, reads) if key not in continued]


def replayed(reads: list[Read], shards: Path) -> SamplerState:
    """What those reads, which are all of the documents in `shards`, have read together."""
    dataset = TokenizedDataset(shards)
    states: dict[str, SamplerState] = {}
    for read in reads:
        before = SamplerState.merged([states[key] for key in read["after"]]) if read["after"] else None
        left_out = [(start, end) for start, end in read["left_out"]]
        sampler = SourceSampler(
            dataset, read["seq_len"], read["packing"], read["seed"], before, read["released_order"], left_out
        )
        states[digest(read)] = sampler.progress(read["sequences"])
    return SamplerState.merged([states[key] for key in latest(reads)])


def reads_of_source(reading: Reading, manifest: Manifest) -> list[Read]:
    """The reads of the source that a build is of, under any name, and of whichever of its builds."""
    same_documents = (read for read in reading["earlier"] if read["content_hash"] == manifest.content_hash)
    own_hashes = {manifest.own_hash, *(read["own_hash"] for read in same_documents)}
    return [read for read in reading["earlier"] if read["own_hash"] in own_hashes]


def with_later_rewinds(base: Checkpoint) -> CheckpointRecord:
    """The base's record, with what its stage has left out since, if it still lies among that stage's checkpoints."""
    record = base.record
    path = base.path.resolve().parent.parent / STAGE_RECORD
    if "reading" not in record or "step" not in record or not os.access(path, os.R_OK):
        return record
    stage = None
    # Damage in the other workdir must not cost what the checkpoint itself records.
    with suppress_unless_passing(MidtrainError):
        stage = load_record(path)
    if not stage or stage.identity not in record["ancestors"]:
        return record
    left_out = stage.left_out()
    own: list[Read] = [
        {**read, "left_out": [list(places) for places in left_out.get(read["name"], ())]}
        for read in record["reading"]["own"]
    ]
    return record | {"reading": {**record["reading"], "own": own}}


class BaseReading:
    """What the bases of a workspace had read when they were made. Answers are cached, since arms share them."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.bases_of = cache(self._bases_of)
        self._of_bases = cache(self._read_records)
        self._states: dict[tuple[str, Path], SamplerState] = {}

    def _bases_of(self, name: str) -> tuple[str, ...]:
        """The bases that the named model descends from."""
        if not (run := self.workspace.runs.by_name.get(name)):
            return (name,)
        return tuple(dict.fromkeys(base for origin in run.origins for base in self.bases_of(origin.name)))

    def _read_records(self, bases: tuple[str, ...]) -> Reading:
        records = []
        for name in bases:
            # A base that is out of reach is reported elsewhere, and no run starts without it.
            with suppress_unless_passing(MidtrainError):
                records.append(with_later_rewinds(self.workspace.base_named(name)))
        return inherited_reading(records)

    def inherited_by(self, name: str) -> Reading:
        """The reading of the bases that the named run descends from."""
        return self._of_bases(self.bases_of(name))

    def taken_over(self, run: TrainRun, shards: Mapping[str, Path]) -> dict[str, list[Read]]:
        """By source, the reads that a run on those shards would go on from, if it started now."""
        reading = self.inherited_by(run.name)
        if run.probe or not reading["earlier"]:
            return {}
        taken = {}
        for name, folder in shards.items():
            manifest = Manifest.read(folder)
            reads = reads_of_source(reading, manifest)
            if reads and all(read["content_hash"] == manifest.content_hash for read in reads):
                taken[name] = reads
        return taken

    def state(self, reads: list[Read], shards: Path) -> SamplerState:
        key = (digest(reads), shards)
        if key not in self._states:
            self._states[key] = replayed(reads, shards)
        return self._states[key]
