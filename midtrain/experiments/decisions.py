"""The list of all decisions that a recipe calls for."""

from collections.abc import Callable
from typing import Any

from midtrain.experiments.base import Decision
from midtrain.experiments.guards import GuardsDecision
from midtrain.experiments.probes import ProbeDecision
from midtrain.experiments.proposal import ProposalDecision
from midtrain.experiments.verdicts import VerdictsDecision
from midtrain.experiments.word_salad import SaladSources
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.workspace import Workspace
from recipes.schema.experiments import VerdictDesign
from recipes.schema.fit_mix import FitMix

DECISION_TYPES: dict[type, Callable[[Workspace, str, Any, SaladSources], Decision]] = {
    VerdictDesign: VerdictsDecision,
    FitMix: ProposalDecision,
}
"""The decision of each kind of experiment. A subclass of a design has that design's decision, unless it is listed."""


def experiment_decision(workspace: Workspace, name: str, salad_sources: SaladSources) -> Decision:
    """Returns the decision of the experiment of that name."""
    design = workspace.runs.experiments[name].settings.design
    design_type = next(parent for parent in type(design).__mro__ if parent in DECISION_TYPES)
    return DECISION_TYPES[design_type](workspace, name, design, salad_sources)


def all_decisions(workspace: Workspace) -> list[Decision]:
    """Returns the guards of each run, the decision of each experiment, and each probe. It reads only the recipe.

    None reads another's file, so they can be written in any order.
    """
    salad_sources = SaladSources(workspace)
    decisions: list[Decision] = [GuardsDecision(workspace, name) for name in workspace.runs.by_name]
    decisions += [experiment_decision(workspace, name, salad_sources) for name in workspace.runs.experiments]
    decisions += [ProbeDecision(workspace, name, stage.design) for name, stage in workspace.recipe.probes.items()]
    return decisions


def waiting_experiments(scores: ScoreStore) -> dict[str, str]:
    """Returns, for each experiment that cannot be decided yet, a sentence on the score that it waits for."""
    workspace = scores.workspace
    salad_sources = SaladSources(workspace)
    decisions = [experiment_decision(workspace, name, salad_sources) for name in workspace.runs.experiments]
    reasons = {decision.name: decision.waiting_for(scores) for decision in decisions}
    return {name: reason for name, reason in reasons.items() if reason}
