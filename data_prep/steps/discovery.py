"""Finding the `Transform` of a step's config among the modules of this package, so that no table lists them."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from types import MappingProxyType

import data_prep.steps
from data_prep.steps.base import Transform
from recipes.schema.base import SourceStep


def defined_transforms() -> Iterator[type[Transform]]:
    """Imports every module of the package, and yields the Transform classes that set a `config_type`."""
    for module_info in pkgutil.walk_packages(data_prep.steps.__path__, f"{data_prep.steps.__name__}."):
        # These load numba, which a command that only plans has no need of.
        if module_info.name.endswith("_kernels"):
            continue
        module = importlib.import_module(module_info.name)
        for value in vars(module).values():
            is_defined_here = isinstance(value, type) and value.__module__ == module.__name__
            if is_defined_here and issubclass(value, Transform) and "config_type" in vars(value):
                yield value


@functools.cache
def transform_types() -> Mapping[type[SourceStep], type[Transform]]:
    """Each config class's Transform. The step modules are imported at the first call, so only if a source has steps."""
    by_config: dict[type[SourceStep], type[Transform]] = {}
    for transform_type in defined_transforms():
        first = by_config.setdefault(transform_type.config_type, transform_type)
        if first is not transform_type:
            raise TypeError(f"{first} and {transform_type} have the same config_type")
    return MappingProxyType(by_config)


def transform_for(config: SourceStep) -> Transform:
    """A new Transform for the config."""
    if type(config) not in transform_types():
        raise TypeError(f"no Transform under data_prep/steps has the config_type {type(config).__name__}")
    return transform_types()[type(config)](config)
