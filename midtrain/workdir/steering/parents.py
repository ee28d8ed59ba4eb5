"""Keeps a started stage at the checkpoint that it began from, when its parent is lengthened or shortened.

`main`, `main@50%`, a soup's `last` and a sweep's branches all depend on the parent's length. They are resolved against
the parent as it was when the stage began.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache, cached_property

from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.workdir.branching.whole_mix import whole_mix
from midtrain.workdir.layout import Layout
from midtrain.workdir.stage_record import ParentRecord, StageRecord, started_record
from midtrain.workdir.steering.amendments import amended, can_change_course, with_new_course, with_schedule
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import suppress_unless_passing
from recipes.expand.runs import TrainRun
from recipes.schema.mix import MixPoint
from recipes.schema.recipe import Recipe
from recipes.schema.stages import SweepStage


class ParentsAtStart:
    """Gives `RunGraph` a stage's parent with the length, the learning rates and the mix that count for that stage."""

    def __init__(self, recipe: Recipe, layout: Layout, restarted: Collection[str] = (), amends: bool = False) -> None:
        """The stages in `restarted` count as not started. `amends` says that the command has `--amend`."""
        self.amends = amends
        self.recipe = recipe
        self.layout = layout
        self.restarted = restarted
        self._stage_of = cache(recipe.stage_of)
        self._record = cache(self._read_record)
        # Read once like the record, so that answers hold while the same command amends the parent and trains it on.
        self._saved_step = cache(lambda name: max(saved_steps(layout.stage(name)), default=0))

    def __call__(self, stage: str, parent: TrainRun) -> TrainRun:
        found = self._with_course(stage, parent)
        if isinstance(self.recipe.stages[stage], SweepStage) and (record := self._record(parent.name)):
            mix = tuple(self._whole_mix(stage, parent, record))
            return replace(found, settings=found.settings.model_copy(update={"mix": mix}))
        return found

    def _whole_mix(self, stage: str, parent: TrainRun, record: StageRecord) -> list[MixPoint]:
        """What a started parent reads from its first step to its last, which a sweep takes for its anchor."""
        if course := self._course_at_start(stage, parent, record):
            # Without one of its own, the sweep began before any amendment but those of the first release.
            listed = {amendment.step for amendment in record.amendments}
            return course.mix or record.mixes[max(record.mixes.keys() - listed, default=0)]
        step = self._saved_step(parent.name)
        record = self._brought_forward(parent, record)
        is_rewritten = record.is_mix_rewritten(parent)
        if (is_rewritten or record.length != parent.last_step) and step <= parent.last_step:
            record = amended(record, parent.settings, list(parent.settings.mix) if is_rewritten else record.mix, step)
        return whole_mix(record)

    def _with_course(self, stage: str, parent: TrainRun) -> TrainRun:
        if not can_change_course(parent) or not (record := self._record(parent.name)):
            return parent
        if not (course := self._course_at_start(stage, parent, record)):
            step = self._saved_step(parent.name)
            record = self._brought_forward(parent, record)
            # A run that has passed the recipe's length is refused elsewhere.
            record = with_new_course(record, parent.settings, step) if step <= parent.last_step else record
            course = ParentRecord(record.length, record.schedule)
        if course.schedule == parent.settings.schedule:
            return parent
        return replace(parent, settings=with_schedule(parent.settings, course.schedule, course.length))

    def _brought_forward(self, parent: TrainRun, record: StageRecord) -> StageRecord:
        """The record as `--amend` will leave it, if the parent has been rewound to before an amendment."""
        step = self._saved_step(parent.name)
        if self.amends and record.is_amended_after(step) and step <= parent.last_step:
            return amended(record, parent.settings, record.mix, step)
        return record

    def _course_at_start(self, stage: str, parent: TrainRun, parent_record: StageRecord) -> ParentRecord | None:
        """The parent as a started run of the stage found it. A seed that has not started goes by the others."""
        names = self._runs_by_stage.get(stage, ())
        for record in filter(None, map(self._record, names)):
            if parent.name in record.origin_names:
                return record.parent(parent.name, parent_record)
        for record in filter(None, map(self._record, names)):
            for name in record.origin_names:
                if self._stage_of(name) == parent.stage and (sibling := self._record(name)):
                    return record.parent(name, sibling)
        return None

    @cached_property
    def _runs_by_stage(self) -> dict[str | None, list[str]]:
        names = defaultdict(list)
        for path in self.layout.stage_records():
            names[self._stage_of(path.parent.name)].append(path.parent.name)
        return names

    def _read_record(self, name: str) -> StageRecord | None:
        # A damaged record is reported by the checks of its own run.
        with suppress_unless_passing(MidtrainError):
            return None if self._stage_of(name) in self.restarted else started_record(self.layout, name)
        return None
