"""Checks that refuse, before anything runs, an experiment or an SFT probe that could end in no decision."""

from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import Experiment
from recipes.schema.recipe import Recipe
from recipes.schema.stages import ExperimentStage, SftStage


def check_experiment(recipe: Recipe, experiment: Experiment) -> None:
    """Raises MidtrainError if the design conflicts with the recipe, or if an arm has no target that can be measured."""
    design = experiment.settings.design
    designs = {name: stage.design for name, stage in recipe.stages.items() if isinstance(stage, ExperimentStage)}
    with error_context(f"stages.{experiment.name}"):
        design.check(recipe, designs)
        for arm in experiment.arms[1:]:
            design.targets_for(arm, recipe)


def check_sft(recipe: Recipe, name: str, stage: SftStage) -> None:
    """Raises MidtrainError if an SFT probe has no anchor, or is to mask the prompts of a source that has none."""
    if not stage.sft.anchor_sources(recipe):
        raise MidtrainError(f"stages.{name}.sft: no source is an anchor. Name one under 'anchor'.")
    for source in recipe.members(list(stage.sft.data)):
        if stage.mask_prompts and not recipe.sources[source].has_prompts:
            raise MidtrainError(
                f"stages.{name}.sft: source '{source}' has no 'prompt' to mask. Give it one, or set mask_prompts: "
                "false on this stage to train on all of its text."
            )
