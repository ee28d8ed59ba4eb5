"""The supported model families. Each is one module here, named by its `model_type`, that defines FAMILY."""

import importlib
import pkgutil

from megatron_ext.config.families.family import Family
from midtrain_common.errors import MidtrainError


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "family")


def family_of(model_type: object) -> Family:
    if model_type not in model_types():
        raise MidtrainError(f"model_type {model_type!r} is not supported. Supported: {', '.join(model_types())}.")
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY
