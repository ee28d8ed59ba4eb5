"""What `--amend` makes of a started run's record: another mix, length or learning rate for the steps still to come."""

from dataclasses import replace

from data_prep.loader.data_loader import DataLoaderConfig
from midtrain.workdir.stage_record import Amendment, StageRecord
from midtrain.workdir.steering.schedule import next_piece
from recipes.expand.runs import Run, TrainRun
from recipes.schema.mix import MixPoint
from recipes.schema.stages import Branch, TrainStage
from recipes.schema.training import Schedule

COURSE_KEYS = ("tokens", "lr")
"""The keys of a definition that an amendment can change."""


def can_change_course(run: Run) -> bool:
    """Whether the run's length and learning rate can be amended. Arms and probes are compared at equal cost."""
    return isinstance(run, TrainRun) and not run.is_arm and not run.probe


def with_schedule(settings: TrainStage, schedule: Schedule, length: int) -> TrainStage:
    """The settings with a length in steps and learning rates other than those that the recipe states."""
    return Branch.like(settings, followed=schedule, tokens=length * settings.batch_tokens)


def steered(config: DataLoaderConfig, record: StageRecord, rewinds: int | None = None) -> DataLoaderConfig:
    """A loader's config with what the record's amendments have changed, and its first `rewinds` rewinds or all."""
    settings = config.settings
    if any(amendment.piece for amendment in record.amendments):
        settings = with_schedule(settings, record.schedule, settings.steps)
    left_out = record.left_out(rewinds)
    return replace(config, settings=settings, mixes=record.mixes, mix_lengths=record.mix_lengths, left_out=left_out)


def before_step(record: StageRecord, step: int) -> StageRecord:
    """The record without the amendments that apply only after `step`."""
    return replace(
        record,
        amendments=[amendment for amendment in record.amendments if amendment.step < step],
        mixes={start: mix for start, mix in record.mixes.items() if start < step},
    )


def with_new_course(record: StageRecord, settings: TrainStage, step: int) -> StageRecord:
    """The record with the recipe's length and learning rate after `step`, unless it has them. The mix is left out."""
    if record.stated_schedule == settings.schedule:
        return record
    return with_amendment(before_step(record, step), settings, step, has_new_mix=False)


def amended(record: StageRecord, settings: TrainStage, mix: list[MixPoint], step: int) -> StageRecord:
    """The record of a run that has taken `step` steps, and goes on with these settings and this mix by source."""
    past = before_step(record, step)
    # The points of a moving mix are shares of the length. A constant one goes on, and so keeps its batches.
    is_rescaled = len(mix) > 1 and settings.steps != past.length
    has_new_mix = mix != past.mix or is_rescaled
    if has_new_mix:
        past = replace(past, mixes=past.mixes | {step: mix})
    return with_amendment(past, settings, step, has_new_mix)


def with_amendment(past: StageRecord, settings: TrainStage, step: int, has_new_mix: bool) -> StageRecord:
    stated = settings.schedule
    piece = next_piece(past.schedule, stated, step) if stated != past.stated_schedule else None
    if not (piece or has_new_mix):
        return past
    return replace(past, amendments=[*past.amendments, Amendment(step, settings.steps, stated, piece)])
