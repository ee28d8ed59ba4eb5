"""What has been done to a run on its way, for `status` and the report. Nothing here writes."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

from data_prep.loader.mixture import ramps
from midtrain.workdir.stage_record import Rewind, StageRecord, read_stage_record
from midtrain.workdir.workspace import Workspace
from recipes.schema.units import short_count


@dataclass(frozen=True)
class Change:
    """An amendment or a rewind."""

    kind: Literal["amendment", "rewind"]
    step: int
    """The last step that it left as it was."""
    description: str
    last_abandoned_step: int | None = None
    """Of a rewind: where the abandoned curve ends."""
    folder: Path | None = None
    """Of a rewind: the folder that holds the abandoned `metrics.jsonl` and `evals.jsonl`, each from its first row."""


def history(workspace: Workspace, name: str) -> list[Change]:
    """The named run's amendments and rewinds, by step. An amendment builds on a rewind to its step, so it is later."""
    if not (record := read_stage_record(workspace, name)):
        return []
    changes = [
        Change("rewind", rewind.step, rewind_in_words(rewind), rewind.last_step, workspace.layout.rewind(name, number))
        for number, rewind in enumerate(record.rewinds, 1)
    ]
    steps = {amendment.step for amendment in record.amendments} | record.mixes.keys()
    changes += [Change("amendment", step, amendment_in_words(record, step)) for step in steps if step]
    return sorted(changes, key=lambda change: change.step)


def amendment_in_words(record: StageRecord, step: int) -> str:
    """What changed after that step, such as `tokens 1B to 2B, the learning rate`."""
    changed = []
    old_length = record.length_at(step - 1)
    new_length = record.length_at(step)
    if new_length != old_length:
        old_tokens, new_tokens = (short_count(length * record.batch_tokens) for length in (old_length, new_length))
        changed.append(f"tokens {old_tokens} to {new_tokens}")
    if step < new_length and changes_rate(record, step):
        changed.append("the learning rate")
    if step in record.mixes:
        changed.append("the mix")
    return ", ".join(changed)


def changes_rate(record: StageRecord, step: int) -> bool:
    """Whether the amendment after that step gives other learning rates. Lengthening a constant rate does not."""
    before = replace(record, amendments=[each for each in record.amendments if each.step < step]).schedule
    after = replace(record, amendments=[each for each in record.amendments if each.step <= step]).schedule
    old_length = record.length_at(step - 1)
    coming_steps = range(step + 1, record.length_at(step) + 1)
    return any(not math.isclose(after.at(coming), before.at(min(coming, old_length))) for coming in coming_steps)


def steps_in_words(ranges: list[tuple[int, int]]) -> str:
    """Ranges of steps, each with its last, as `step 7` or `steps 3-5, 7`."""
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
    return f"step {listed}" if listed.isdigit() else f"steps {listed}"


def rewind_in_words(rewind: Rewind) -> str:
    skipped = f", without the data of {steps_in_words(rewind.skipped_steps)}" if rewind.skipped_steps else ""
    return f"from step {rewind.last_step} back to step {rewind.step}{skipped}"


def planned_shares(record: StageRecord) -> list[tuple[float, dict[str, float]]]:
    """The corners of the run's mix, amendments included: a number of steps taken, and each source's share there."""
    names = sorted({name for points in record.mixes.values() for point in points for name in point.weights})
    corners = []
    for start, end in pairwise([*sorted(record.mixes), record.length]):
        # Only a constant mix outlasts the length that it was stated for.
        for ramp in ramps(record.mixes[start], names, max(record.length_at(start), end)):
            first_step = max(ramp.start, start)
            last_step = min(ramp.end, end)
            if first_step < last_step:
                corners += [(step, ramp.after(step).first.tolist()) for step in (first_step, last_step)]
    return [(step, dict(zip(names, shares, strict=True))) for step, shares in corners]


def shares_around(record: StageRecord, step: int) -> tuple[dict[str, float], dict[str, float]]:
    """Each source's share at that step under the mix that ends there, and under the one that begins."""
    corners = [shares for corner, shares in planned_shares(record) if corner == step] or [{}]
    return corners[0], corners[-1]
