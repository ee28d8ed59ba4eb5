"""Checks that refuse, before anything runs, an experiment that could end in no decision."""

from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import Experiment
from recipes.expand.targets import targets_of
from recipes.schema.fit_mix import FitMix
from recipes.schema.recipe import Recipe
from recipes.schema.stages import ExperimentStage


def check_experiment(recipe: Recipe, experiment: Experiment) -> None:
    """Raises MidtrainError if the design conflicts with the recipe, or if an arm has no target that can be measured."""
    design = experiment.settings.design
    designs = {name: stage.design for name, stage in recipe.stages.items() if isinstance(stage, ExperimentStage)}
    with error_context(f"stages.{experiment.name}"):
        design.check(recipe, designs)
        if isinstance(design, FitMix) and design.merges and experiment.settings.judge_after:
            raise MidtrainError(
                "judge_after trains on from each mix's model, and method: merge keeps none. Use method: train."
            )
        for arm in experiment.tested_arms:
            targets_of(recipe, experiment, arm)
