"""A sweep's branches from a published run: each starts from a base, and each start has a control of its own."""

from bisect import bisect_left
from dataclasses import replace

from midtrain_common.errors import MidtrainError
from recipes.schema.experiments import CONTROL, Arm
from recipes.schema.mix import rest_of
from recipes.schema.published import PublishedBranch, PublishedStage
from recipes.schema.schedule_pieces import AmendedSchedule, SchedulePiece
from recipes.schema.stages import TrainStage
from recipes.schema.sweep import start_label
from recipes.schema.training import Schedule

Branches = list[tuple[Arm, TrainStage]]


def rest_of_schedule(run: PublishedStage, taken: int) -> Schedule:
    """The run's schedule after `taken` steps, with its `min_lr`. The rewarmup joins it linearly from zero."""
    curve = run.schedule
    floor = curve.model_copy(update={"peak": run.min_lr, "final": run.min_lr, "warmup_steps": 0})
    decay_steps = range(curve.decay_after + 1, curve.steps + 1)
    last_on_curve = curve.decay_after + bisect_left(decay_steps, True, key=lambda step: curve.at(step) < run.min_lr)
    ramp_steps = run.steps_in(run.rewarmup)
    joined = curve if taken + ramp_steps <= last_on_curve else floor
    pieces = [
        SchedulePiece(after=0, curve=curve),
        SchedulePiece(after=taken, curve=joined, ramp_steps=ramp_steps),
        SchedulePiece(after=max(last_on_curve, taken + ramp_steps), curve=floor),
    ]
    return AmendedSchedule(**dict(curve) | {"final": max(curve.final, run.min_lr), "taken": taken}, pieces=pieces)


def from_published(branches: Branches, name: str, run: PublishedStage) -> Branches:
    """Turns the branches that a sweep would take from a training stage into those from the published run `name`.

    A training stage's checkpoints lie on the way of one control. A published run's do not, since it read other
    batches and kept its moments. So every start gets a control, and these come first.
    """
    base_by_point = {point: base for base, point in run.published.items()}
    rewarmup_steps = run.steps_in(run.rewarmup)
    controls: dict[str, tuple[Arm, TrainStage]] = {}
    tested = []
    for arm, branch in branches[1:]:
        if not arm.start or arm.start not in base_by_point:
            raise MidtrainError(f"'{name}' has no checkpoint at {arm.start}. It has {', '.join(base_by_point)}.")
        if rewarmup_steps > branch.steps:
            raise MidtrainError(
                f"at {arm.start}, '{name}' has {branch.steps} steps left, and its rewarmup takes {rewarmup_steps}."
            )
        from_base = PublishedBranch.like(
            branch,
            parent=base_by_point[arm.start],
            optimizer=run.optimizer,
            followed=rest_of_schedule(run, branch.schedule.taken),
        )
        control = Arm(f"{CONTROL}-{start_label(arm.start)}", run.mix, start=arm.start)
        tested.append((replace(arm, control=control.label), from_base))
        anchor = rest_of(run.mix, branch.schedule.taken / run.steps)
        controls[arm.start] = (control, from_base.model_copy(update={"mix": anchor}))
    return [*controls.values(), *tested]
