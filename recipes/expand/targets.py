"""What an experiment's arms are judged on: capabilities under `evals`, and what its last probe measures."""

from dataclasses import dataclass

from recipes.expand.runs import Experiment
from recipes.schema.experiments import Arm, Integration, Target, VerdictDesign
from recipes.schema.recipe import Recipe


@dataclass(frozen=True)
class ProbeTarget(Target):
    """One of a probe's `TARGETS`. Its name is the probe's, and it weighs no capability."""


def targets_of(recipe: Recipe, experiment: Experiment, arm: Arm) -> list[Target]:
    """Returns what the arm should improve. After a probe with measures of its own, it needs no capability."""
    design = experiment.settings.design
    probe = experiment.settings.judge_after
    metrics = recipe.probes[probe].design.TARGETS if probe else ()
    if not (probe and metrics and isinstance(design, VerdictDesign)):
        return design.targets_for(arm, recipe)
    of_probe: list[Target] = [ProbeTarget(probe, metric, {}) for metric in metrics]
    has_objective = isinstance(design, Integration) and design.objective
    if not (design.targets or has_objective or design.default_capabilities(arm, recipe)):
        return of_probe
    return [*of_probe, *design.targets_for(arm, recipe)]
