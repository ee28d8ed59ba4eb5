"""A stage that describes a training run of someone else's, so that sweeps can branch from its checkpoints."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, model_validator

from midtrain_common.errors import MidtrainError, suggest
from recipes.schema.base import Name
from recipes.schema.experiments import check_distinct, step_number
from recipes.schema.mix import Mix
from recipes.schema.slurm import SlurmKeys
from recipes.schema.stages import BaseStage, Branch
from recipes.schema.sweep import Start
from recipes.schema.training import StageConfig
from recipes.schema.units import StageSpan

if TYPE_CHECKING:
    from recipes.schema.recipe import Recipe

STEP_IN_PATH = re.compile(r"(?<![a-zA-Z])step-?([0-9]{1,18})[^/]*/?$")
"""Finds the step in a revision or a folder's name, such as `step40000` or `stage1-step40000-tokens168B`."""


class PublishedStage(StageConfig, BaseStage):
    """A run that was trained elsewhere, with its whole length and schedule. It trains nothing itself."""

    SELECTING_KEYS = ("published",)

    published: Annotated[dict[Name, Start], Field(min_length=1)]
    """Makes the stage a published run: the `bases` that are its checkpoints, each with its point along the run, such
    as `step-40000` or `28%`. A sweep's `starts` are among these points."""
    mix: Mix
    """The mix that stands for the run's data, written like a training stage's. It is the branches' anchor."""
    rewarmup: StageSpan
    """The length of the linear rise from zero to the run's schedule with which every branch begins. Give one, such as
    `100 steps`, for checkpoints without Adam's moments, and 0 for those with them."""
    min_lr: NonNegativeFloat = 0.0
    """A floor at which the run's learning rate stays once its decay has reached it. Pythia's cosine aims at zero, and
    is cut off in this way. Megatron's `--min-lr`, at which the cosine aims, is `lr.final`."""
    slurm: SlurmKeys = {}
    """Slurm settings for the branches' jobs, merged over the recipe's `slurm`."""

    @property
    def data_names(self) -> dict[str, list[str]]:
        return {"mix": [name for point in self.mix for name in point.weights]}

    @property
    def slurm_overrides(self) -> dict[str, Any]:
        return self.slurm

    @property
    def pretraining_seq_len(self) -> int | None:
        return self.seq_len

    @model_validator(mode="after")
    def describes_one_run(self) -> Self:
        check_distinct(list(self.published.values()))
        if self.lr.warmup is None:
            raise ValueError("lr.warmup must be stated, as the published run had it. Write 0 for none")
        if self.min_lr > self.lr.peak:
            raise ValueError(f"min_lr ({self.min_lr:g}) must not be above lr.peak ({self.lr.peak:g})")
        return self

    def check_bases(self, recipe: "Recipe") -> None:
        """Raises MidtrainError for a checkpoint that is no base, or whose path names another step than the recipe."""
        bases = recipe.all_bases
        for name, point in self.published.items():
            if name not in bases:
                raise MidtrainError(f"there is no '{name}' under bases. {suggest(name, bases)}")
            in_path = STEP_IN_PATH.search(bases[name].path or "")
            if in_path and step_number(point) not in (None, int(in_path[1])):
                raise MidtrainError(
                    f"'{name}' is listed at {point}, and its path names step {int(in_path[1])}. Correct one. If its "
                    "run had another batch size than this stage, write the points as percentages."
                )


class PublishedBranch(Branch):
    """The rest of a published run, from one of its checkpoints. No workdir holds that run's mix: the recipe does."""
