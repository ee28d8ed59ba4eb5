"""A started run's first mix and its amended ones, joined into one mix of its whole length."""

from dataclasses import replace
from itertools import pairwise

from midtrain.workdir.stage_record import StageRecord
from recipes.schema.mix import MixPoint, point_at


def whole_mix(record: StageRecord) -> list[MixPoint]:
    """The mix that would give the run's sources as it reads them. Where that jumps, two points have one place."""
    if len(record.mixes) == 1 and record.length == record.first_length:
        return record.mix
    points = []
    for start, end in pairwise([*sorted(record.mixes), record.length]):
        if start >= end:
            continue
        # Each mix's points are shares of the length that the run had then. Here they count steps.
        mix = [replace(point, at=point.at * record.length_at(start)) for point in record.mixes[start]]
        part = [point_at(mix, start), *(point for point in mix if start < point.at < end)]
        last_weights = part[-1].weights if part[-1].hold else point_at(mix, end).weights
        if last_weights == part[-1].weights:
            part[-1] = replace(part[-1], hold=True)
        else:
            part.append(MixPoint(end, last_weights, hold=True))
        points += [replace(point, at=point.at / record.length) for point in part]
    return points
