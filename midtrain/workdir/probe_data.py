"""The check that all runs of a probe read the same batches, and are measured on the same held-out items.

A started run keeps its shards. If a source then loses documents, as to a new benchmark, a later run of the probe would
read another order of the rest, and still stand in one table with it.
"""

from collections.abc import Iterator

from data_prep.shards.manifest import Manifest
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import StageRecord
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import TrainRun


def data_differences(lineage: Lineage, run: TrainRun, started: StageRecord) -> Iterator[str]:
    """Yields a line for each source that the run would read otherwise than the run with the record `started`."""
    present = lineage.recipe_shards(run)
    for name in sorted(present.keys() | {name for point in started.mix for name in point.weights}):
        if name not in present or name not in started.shards:
            yield f"sources.{name}: only one of them reads it"
            continue
        then = Manifest.read(lineage.workspace.root / started.shards[name])
        now = Manifest.read(present[name])
        if then.content_hash != now.content_hash:
            yield f"sources.{name}: {sum(then.train_documents):,} training documents, now {sum(now.train_documents):,}"
        elif not then.has_same_documents(now):
            yield f"sources.{name}: {then.heldout_tokens:,} held-out tokens, now {now.heldout_tokens:,}"


def refuse_other_data(lineage: Lineage, run: TrainRun) -> None:
    """Refuses to start a probe's run on other data than a run of that probe has started on."""
    if lineage.record(run.name):
        return
    for other in lineage.workspace.runs.probe_runs(run.stage):
        record = lineage.record(other.name)
        # The first release's workdirs must redo nothing, and their order of documents differs in any case.
        if not record or record.released_order:
            continue
        if differences := list(data_differences(lineage, run, record)):
            raise MidtrainError(
                f"stages.{run.stage}: '{run.name}' would get other data than '{other.name}' got, so the two could not "
                "be compared:\n  " + "\n  ".join(differences) + "\n"
                f"A benchmark or a source that was added since can cause that. Use --restart {run.stage} to give all "
                "of its models the present data."
            )
        return
