"""What a lineage has read: the `reading` in its checkpoints' records, and notes on going on from a base's."""

from collections.abc import Iterator
from functools import cache

from data_prep.loader.data_loader import DataLoader
from data_prep.shards.manifest import Manifest
from megatron_ext.checkpoint.record import Read, Reading
from midtrain.workdir.branching.base_reading import latest, reads_of_source
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished
from midtrain_common.files import digest
from recipes.expand.runs import CheckpointRef, Run, TrainRun

LatestReads = dict[str, list[str]]
"""By a source's `own_hash`, the digests of the reads that a descendant goes on from."""


def own_reads(lineage: Lineage, model: CheckpointRef, rewinds: int | None, before: LatestReads) -> list[Read]:
    """What the model's own run has read up to it, going on from `before`. `rewinds` is as in `Lineage.progress`."""
    if not (run := lineage.workspace.runs.training.get(model.name)):
        return []
    config = lineage.loader_config(run, rewinds)
    taken_over = lineage.base_reads(run)
    reads = []
    for name, sequences in DataLoader(config).counts(model.step or run.last_step).items():
        manifest = Manifest.read(config.shards[name])
        after = [] if run.probe else [*before.get(manifest.own_hash, []), *latest(taken_over.get(name, []))]
        reads.append(
            Read(
                name=name,
                own_hash=manifest.own_hash,
                content_hash=manifest.content_hash,
                after=after,
                seq_len=run.settings.seq_len,
                packing=run.settings.packing,
                seed=run.seed,
                released_order=config.released_order,
                left_out=[list(places) for places in config.left_out.get(name, ())],
                sequences=sequences,
            )
        )
    return reads


def reading_of(lineage: Lineage, run: Run) -> Reading:
    """The `reading` of the run's final model. It follows the origins as `Lineage.progress` does."""
    of_bases = lineage.base_reading.inherited_by(run.name)
    earlier = {digest(read): read for read in of_bases["earlier"]}

    def inherited(child: Run) -> LatestReads:
        if isinstance(child, TrainRun):
            # The base's record may have been replaced since the run took these over.
            earlier.update({digest(read): read for reads in lineage.base_reads(child).values() for read in reads})
        merged: LatestReads = {}
        for model, rewinds in lineage.reads_on_from(child):
            for source, keys in latest_reads(model, rewinds).items():
                merged[source] = list(dict.fromkeys([*merged.get(source, []), *keys]))
        return merged

    @cache
    def latest_reads(model: CheckpointRef, rewinds: int | None) -> LatestReads:
        if model.name not in lineage.runs:
            return {}
        before = inherited(lineage.runs[model.name])
        reads = own_reads(lineage, model, rewinds, before)
        earlier.update({digest(read): read for read in reads})
        return before | {read["own_hash"]: [digest(read)] for read in reads}

    own = own_reads(lineage, CheckpointRef(run.name), None, inherited(run))
    return Reading(own=own, earlier=list(earlier.values()), unknown=of_bases["unknown"])


def notes_on_base_reading(lineage: Lineage, run: TrainRun) -> Iterator[str]:
    """Says of each source that a base has read whether the run goes on from there. The data must be prepared."""
    workspace = lineage.workspace
    reading = lineage.base_reading.inherited_by(run.name)
    if run.probe or not (reading["earlier"] or reading["unknown"]) or is_finished(workspace, run):
        return
    subject = f"'{run.stage}'"
    bases = " and ".join(f"'{name}'" for name in lineage.base_reading.bases_of(run.name))
    if reading["unknown"]:
        yield (
            f"{bases} has read {', '.join(reading['unknown'])} before midtrain recorded which documents, so {subject} "
            "may read the same ones again. A stage in the base's own workdir would not."
        )
    runs = workspace.runs
    ancestors = [runs.training[each.name] for each in runs.needed_for([run.name]) if each.name in runs.training]
    taken = {read["own_hash"] for each in ancestors for reads in lineage.base_reads(each).values() for read in reads}
    going_on = lineage.base_reads(run)
    if going_on and run.parent.name in runs.bases:
        yield f"{subject} goes on with what {bases} has not read of {', '.join(going_on)}."
    shards = lineage.loader_config(run).shards
    could_go_on = lineage.base_reading.taken_over(run, shards)
    for name, folder in shards.items():
        manifest = Manifest.read(folder)
        is_known = reads_of_source(reading, manifest) or any(read["name"] == name for read in reading["earlier"])
        if is_known and name not in going_on and manifest.own_hash not in taken:
            cause = "that was built with other documents, as for other files, steps, benchmarks or held-out text"
            if name in could_go_on:
                cause = "the stage started before that was recorded, and keeps its batches"
            yield f"{subject} begins '{name}' anew, and may read again what {bases} has read of it: {cause}."
