"""Transitional, until run_graph.py calls the designs' own methods."""

from recipes.schema.experiments import Arm, ExperimentDesign, Sweep

__all__ = ["Arm", "arms_of", "sweep_arms"]
sweep_arms = Sweep.arms


def arms_of(design: ExperimentDesign) -> list[Arm]:
    return design.arms()
