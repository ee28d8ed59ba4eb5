"""Transitional, until its users import experiment_checks.py."""

from recipes.expand.experiment_checks import check_experiment, check_sft
from recipes.schema.experiments import Sft
from recipes.schema.recipe import Recipe

__all__ = ["check_experiment", "check_sft", "sft_anchor"]


def sft_anchor(recipe: Recipe, design: Sft) -> list[str]:
    return design.anchor_sources(recipe)
