"""The learning rate of a run whose length or `lr` was amended on the way. Steps count from 1."""

import math

from recipes.schema.schedule_pieces import AmendedSchedule, SchedulePiece
from recipes.schema.training import Schedule

RAMP_SHARE = 0.1
"""The share of the remaining steps over which the rate rises to a higher curve, if the stage has no warmup."""


def next_piece(old: Schedule, new: Schedule, step: int) -> SchedulePiece:
    """How a run that has taken `step` steps of `old` goes on, now that the recipe states `new`.

    It joins the curve of `new`. A rise to that curve is spread over a warmup. A drop is made only as far as `peak` was
    lowered: where the curve has decayed further than the run has, the decay starts from the run's own rate.
    """
    steps_left = new.steps - step
    if not (step and steps_left):
        return SchedulePiece(after=step, curve=new)
    rate = old.at(step)
    if step < new.warmup_steps:
        return SchedulePiece(after=step, curve=new, start_rate=min(rate, new.peak), ramp_steps=new.warmup_steps - step)
    curve = new
    rate_under_new_peak = rate * new.peak / old.peak if old.peak else 0.0
    if is_above(rate_under_new_peak, new.at(step)):
        curve = new.model_copy(update={"peak": rate_under_new_peak, "warmup_steps": 0, "decay_after": step})
    if not is_above(curve.at(step), rate):
        return SchedulePiece(after=step, curve=curve)
    ramp_steps = min(new.warmup_steps or math.ceil(RAMP_SHARE * steps_left), math.ceil(steps_left / 2))
    return SchedulePiece(after=step, curve=curve, start_rate=rate, ramp_steps=ramp_steps)


def is_above(rate: float, other: float) -> bool:
    """Whether a rate is higher than another by more than rounding."""
    return rate > other and not math.isclose(rate, other)


def rates_in_words(schedule: Schedule, step: int) -> str:
    """A sentence on the rate at that step, at the next, at its highest from there on and at the last.

    After a rewind, later amendments may warm it up again. Then it names each dip, and the highest rate after that.
    """
    coming_steps = range(step + 1, schedule.steps - schedule.taken + 1)
    pieces = schedule.pieces if isinstance(schedule, AmendedSchedule) else []
    dips = [piece.after - schedule.taken for piece in pieces if piece.ramp_steps]
    starts = [coming_steps[0], *(dip for dip in dips if dip in coming_steps)]
    highest = (max(range(start, coming_steps.stop), key=schedule.at) for start in starts)
    named_steps = sorted({*starts, *highest, coming_steps[-1]})
    *on_the_way, at_the_end = (f"{schedule.at(named):.3g} at step {named}" for named in named_steps)
    before = f"was {schedule.at(step):.3g} at step {step}, and " if step else ""
    coming = f"{', '.join(on_the_way)} and {at_the_end}" if on_the_way else at_the_end
    return f"The learning rate {before}will be {coming}, the last."
