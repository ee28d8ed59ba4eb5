"""Taking a run back to a checkpoint. It goes by `stage.json` alone, so the recipe may have been edited since.

A rewind is entered in the record before any file moves, and marked as complete after the last. In between, the run is
refused, so a kill cannot make it resume from an abandoned checkpoint.
"""

from collections.abc import Sequence
from dataclasses import replace

from data_prep.loader.mixture import Mixture
from data_prep.loader.sampler import places_of
from data_prep.shards.spans import Spans
from megatron_ext.checkpoint.record import find_missing
from megatron_ext.checkpoint.stage_folder import checkpoint_path, last_metrics, saved_steps
from midtrain.workdir.layout import STAGE_RECORD, Layout
from midtrain.workdir.stage_record import Rewind, StageRecord, load_record, save_record, started_record
from midtrain.workdir.steering.moving_aside import move_abandoned_work
from midtrain_common.errors import MidtrainError


def steps_taken(layout: Layout, name: str, record: StageRecord) -> int:
    """The optimizer steps that the named run has taken, whether or not they were saved."""
    if layout.export(name).is_dir():
        return record.length
    metrics = last_metrics(layout.stage(name))
    return max(metrics["step"] if metrics else 0, *saved_steps(layout.stage(name)), 0)


def plan_rewind(layout: Layout, name: str, record: StageRecord, step: int, skipped: Sequence[range]) -> Rewind | None:
    """The rewind to that step, without the batches of the `skipped` steps. None if it would change nothing."""
    refuse_unusable_step(layout, name, step)
    last_step = steps_taken(layout, name, record)
    numbered = record_as_last_trained(layout, name, record, last_step)
    for steps in skipped:
        if steps.start <= step or steps[-1] > numbered.length:
            raise MidtrainError(
                f"--skip-steps: they must come after step {step}, which the run goes back to, and no later than its "
                f"last, {numbered.length}."
            )
    skipped_steps = Spans.of([steps.start for steps in skipped], [steps.stop for steps in skipped]).ranges()
    rewind = Rewind(
        step=step,
        last_step=last_step,
        skipped_steps=[(start, stop - 1) for start, stop in skipped_steps],
        left_out=sequences_of(numbered, skipped_steps),
        descendants=abandoned_descendants(layout, name, record, step),
        is_complete=False,
    )
    leaves_out_more = replace(record, rewinds=[*record.rewinds, rewind]).left_out() != record.left_out()
    return rewind if last_step > step or leaves_out_more else None


def refuse_unusable_step(layout: Layout, name: str, step: int) -> None:
    stage = layout.stage(name)
    kept = saved_steps(stage)
    if step and step not in kept:
        choices = f"It keeps steps {', '.join(map(str, kept))}, and" if kept else "It keeps none, but"
        raise MidtrainError(f"--step: '{name}' has no checkpoint of step {step}. {choices} 0 goes back to its start.")
    if step and (missing := find_missing(checkpoint_path(stage, step))):
        raise MidtrainError(f"--step: the checkpoint of step {step} is damaged: {missing} Take an earlier one.")


def record_as_last_trained(layout: Layout, name: str, record: StageRecord, last_step: int) -> StageRecord:
    """The record that the run took its newest steps under, abandoned or not. It numbers the curve that the user saw.

    So a rewind that is given twice, as after a kill, leaves out the same batches both times.
    """
    numbered = record
    for number, rewind in reversed(list(enumerate(record.rewinds, 1))):
        if last_step > rewind.step:
            break
        numbered = load_record(layout.rewind(name, number) / STAGE_RECORD)
        last_step = rewind.last_step
    return numbered


def sequences_of(record: StageRecord, step_ranges: Sequence[tuple[int, int]]) -> dict[str, list[tuple[int, int]]]:
    """The places in each source's order of the sequences in half-open ranges of steps."""
    batch_size = record.batch_tokens // record.definition["seq_len"]
    mixture = Mixture.of_steps(record.mixes, record.length, record.mix_lengths, batch_size)
    left_out = record.left_out()
    places = dict.fromkeys(mixture.sources, Spans.of())
    for start, stop in step_ranges:
        before = mixture.counts((start - 1) * batch_size)
        after = mixture.counts((stop - 1) * batch_size)
        for source in places:
            places[source] |= places_of(before[source], after[source], left_out.get(source, ()))
    return {source: ranges for source, spans in places.items() if (ranges := spans.ranges())}


def abandoned_descendants(layout: Layout, name: str, record: StageRecord, step: int) -> list[str]:
    """The runs that descend from the named run's checkpoints after that step, whichever recipe began them."""
    records = {path.parent.name: load_record(path) for path in layout.stage_records()}
    found = {
        other
        for other, other_record in records.items()
        if any(origin_step > step for origin_step in other_record.origin_steps(name, record).values())
    }
    while further := {other for other in records.keys() - found if records[other].origin_names & found}:
        found |= further
    return sorted(found)


def unfinished_descendants(layout: Layout, name: str) -> list[str]:
    """The training runs that descend from the named one, have begun, and have steps left."""
    descendants = abandoned_descendants(layout, name, load_record(layout.stage_record(name)), step=0)
    records = {other: started_record(layout, other) for other in descendants}
    return [other for other, record in records.items() if record and steps_taken(layout, other, record) < record.length]


def begin_rewind(layout: Layout, name: str, record: StageRecord, rewind: Rewind) -> StageRecord:
    """Enters the rewind in the run's record, which it returns. `complete_rewind` must follow."""
    save_record(layout.rewind(name, len(record.rewinds) + 1) / STAGE_RECORD, record)
    record = replace(record, rewinds=[*record.rewinds, rewind])
    save_record(layout.stage_record(name), record)
    return record


def complete_rewind(layout: Layout, name: str, record: StageRecord) -> StageRecord:
    """Moves aside what the record's last rewind abandons, and returns the record that the run goes on with."""
    *earlier, rewind = record.rewinds
    move_abandoned_work(layout, name, len(record.rewinds), rewind)
    record = replace(record, rewinds=[*earlier, replace(rewind, is_complete=True)])
    save_record(layout.stage_record(name), record)
    return record
