"""What each experiment is judged on, and refusing one that could end in no decision."""

from midtrain_common.errors import MidtrainError, error_context, suggest
from recipes.expand.arms import Arm
from recipes.expand.runs import Experiment
from recipes.schema.experiments import FitMix, Microanneal, Sft, Sweep
from recipes.schema.recipe import Recipe
from recipes.schema.stages import ExperimentStage, SftStage


def own_sources(recipe: Recipe, experiment: Experiment, arm: Arm) -> frozenset[str]:
    """Those whose held-out text has no say on this arm: any source helps on itself, even a useless one."""
    is_candidate = isinstance(experiment.settings.design, Microanneal) and "data" in arm.facts
    return frozenset(recipe.members([arm.facts["data"]]) if is_candidate else ())


def targets_of(recipe: Recipe, experiment: Experiment, arm: Arm) -> list[str]:
    design = experiment.settings.design
    if given := [*getattr(design, "objective", ()), *getattr(design, "targets", ())]:
        return given
    if isinstance(design, Microanneal | Sweep) and (data := arm.facts.get("data")):
        bucket = recipe.sources[data].bucket if data in recipe.sources else None
        if (own := [name for name in (bucket, data) if name in recipe.evals]) or isinstance(design, Microanneal):
            return own[:1]
    return [name for name, capability in recipe.evals.items() if not capability.guard]


def check_targets(recipe: Recipe, experiment: Experiment, arm: Arm) -> None:
    design = experiment.settings.design
    key = "objective" if isinstance(design, FitMix) or getattr(design, "objective", None) else "targets"
    if not (targets := targets_of(recipe, experiment, arm)):
        raise MidtrainError(
            f"nothing says what '{arm.label}' should improve. Add an entry under evals, named like its bucket and "
            f"without a guard, or name one under '{key}'."
        )
    for name in targets:
        if name not in recipe.evals:
            raise MidtrainError(f"{key}: there is no capability '{name}' under evals. {suggest(name, recipe.evals)}")
        readings = recipe.evals[name].readings(own_sources(recipe, experiment, arm))
        if not readings:
            raise MidtrainError(
                f"evals.{name} holds only the held-out text of '{arm.label}' itself, on which even useless data "
                "wins. Add a benchmark's files or a task."
            )
        if key == "objective" and (by := getattr(design, "by", "")) not in readings:
            raise MidtrainError(f"it goes by '{by}', and evals.{name} has none. Change 'by' or 'objective'.")


def check_experiment(recipe: Recipe, experiment: Experiment) -> None:
    design = experiment.settings.design
    with error_context(f"stages.{experiment.name}"):
        if isinstance(design, Microanneal | FitMix):
            recipe.refuse_overlap(list(design.anchor), design.candidates)
        if isinstance(design, FitMix):
            for number, name in enumerate(design.candidates):
                recipe.refuse_overlap(design.candidates[:number], [name], "another candidate")
            screen = recipe.stages.get(design.screened_by or "")
            if design.screened_by and not (isinstance(screen, ExperimentStage) and screen.microanneal):
                raise MidtrainError(f"screened_by: there is no microanneal '{design.screened_by}'.")
        for arm in experiment.arms[1:]:
            check_targets(recipe, experiment, arm)


def sft_anchor(recipe: Recipe, design: Sft) -> list[str]:
    anchors = [name for name, source in recipe.sources.items() if source.role_as(name) == "anchor"]
    return recipe.members(design.anchor) or anchors


def check_sft(recipe: Recipe, name: str, stage: SftStage) -> None:
    if not sft_anchor(recipe, stage.sft):
        raise MidtrainError(f"stages.{name}.sft: no source is an anchor. Name one under 'anchor'.")
    bare = [source for source in recipe.members(list(stage.sft.data)) if not recipe.sources[source].prompt]
    if bare and stage.mask_prompts:
        raise MidtrainError(
            f"stages.{name}.sft: source '{bare[0]}' has no 'prompt' to mask. Give it one, or set mask_prompts: false "
            "on this stage to train on all of its text."
        )
