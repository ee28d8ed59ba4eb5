"""The list of all kinds of entry under `stages`."""

from recipes.schema.stages import ExperimentStage, PickStage, SftStage, SoupStage, SweepStage, TrainStage

Stage = TrainStage | SoupStage | PickStage | ExperimentStage | SweepStage | SftStage
STAGE_KINDS: tuple[type[Stage], ...] = (
    SoupStage,
    PickStage,
    SweepStage,
    SftStage,
    ExperimentStage,
    TrainStage,
)
"""A stage is of the first kind whose selecting key it has."""
