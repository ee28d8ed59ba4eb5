"""Finds every kind of measurement, by importing the modules of this folder."""

import importlib
import pkgutil
from itertools import combinations

import evals.measures
from evals.measures.base import Measure
from recipes.schema.evals import Capability
from recipes.schema.measures import MeasureConfig


def measure_kinds() -> list[type[Measure]]:
    """Returns each `Measure` subclass that names a `config_type`, in the order of `Capability`'s fields."""
    kinds: list[type[Measure]] = []
    for module_info in pkgutil.iter_modules(evals.measures.__path__, "evals.measures."):
        for member in vars(importlib.import_module(module_info.name)).values():
            is_measure = isinstance(member, type) and issubclass(member, Measure)
            if is_measure and member.__module__ == module_info.name and "config_type" in vars(member):
                kinds.append(member)
    refuse_duplicates(kinds)
    field_order = {key: index for index, key in enumerate(Capability.model_fields)}
    return sorted(kinds, key=lambda kind: field_order.get(kind.section, len(field_order)))


def refuse_duplicates(kinds: list[type[Measure]]) -> None:
    """Raises TypeError if one kind would score another's configs, or overwrite its entry in `evals.json`."""
    for first, second in combinations(kinds, 2):
        if first.config_type is second.config_type:
            raise TypeError(f"{first} and {second} have the same config_type.")
        if first.section == second.section:
            raise TypeError(f"{first} and {second} have the same section, '{first.section}'.")


def configs_by_kind(capability: Capability) -> dict[type[Measure], list[MeasureConfig]]:
    """Returns the capability's configs, under the `Measure` subclass that scores them."""
    kind_of = {kind.config_type: kind for kind in measure_kinds()}
    grouped: dict[type[Measure], list[MeasureConfig]] = {}
    for config in capability.measure_configs:
        if type(config) not in kind_of:
            raise TypeError(f"No Measure in evals/measures has config_type = {type(config).__name__}.")
        grouped.setdefault(kind_of[type(config)], []).append(config)
    return grouped
