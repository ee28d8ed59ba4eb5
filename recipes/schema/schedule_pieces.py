"""A learning-rate schedule in pieces, as an amendment or a branch's rewarmup makes it. Steps count from 1."""

from recipes.schema.base import ConfigModel
from recipes.schema.training import Schedule


class SchedulePiece(ConfigModel):
    """The rate after some step: a linear ramp from the rate of that step, and then a curve."""

    after: int
    curve: Schedule
    start_rate: float = 0.0
    ramp_steps: int = 0

    def at(self, step: int) -> float:
        ramp_end = self.after + self.ramp_steps
        if step >= ramp_end:
            return self.curve.at(step)
        return self.start_rate + (self.curve.at(ramp_end) - self.start_rate) * (step - self.after) / self.ramp_steps


class AmendedSchedule(Schedule):
    """A schedule in pieces. The fields of `Schedule` hold the newest one that the recipe stated."""

    pieces: list[SchedulePiece]

    def at(self, step: int) -> float:
        step += self.taken
        return next(piece for piece in reversed(self.pieces) if piece.after < step).at(step)
