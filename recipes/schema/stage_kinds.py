"""The list of all kinds of entry under `stages`."""

from recipes.schema.dpo import DpoStage
from recipes.schema.published import PublishedStage
from recipes.schema.rlvr import RlvrStage
from recipes.schema.stages import ExperimentStage, PickStage, SftStage, SoupStage, SweepStage, TrainStage

Stage = (
    TrainStage | SoupStage | PickStage | ExperimentStage | SweepStage | PublishedStage | SftStage | DpoStage | RlvrStage
)
STAGE_KINDS: tuple[type[Stage], ...] = (
    SoupStage,
    PickStage,
    SweepStage,
    PublishedStage,
    SftStage,
    RlvrStage,
    DpoStage,
    ExperimentStage,
    TrainStage,
)
"""A stage is of the first kind whose selecting key it has."""
